"""One thread for each source, which feeds the inbox and reports the source's state."""

import logging
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Literal

from ottad.config import uris
from ottad.config.feeds import Feed
from ottad.config.schema import SourceConfig
from ottad.daemon.inbox import Inbox
from ottad.errors import UsageError
from ottad.stream import images
from ottad.stream.blindness import Blindness
from ottad.stream.images import BadMediaError
from ottad.stream.opening import Opening
from ottad.stream.splitter import Shot, Splitter, cutters_of
from ottad.stream.video import VideoProcess
from ottad.types import InputSpec, Pixels

State = Literal["starting", "running", "lost", "finished", "failed"]
Report = Callable[[str, str, str], None]
"""Takes an event's kind, reason and source."""

log = logging.getLogger(__name__)


def locate(source: SourceConfig, *, with_password: bool = True) -> Opening | list[Path]:
    """A video or camera, or the images to read. A missing file is a usage error."""
    if uris.is_live(source.uri):
        keys = (source.password_env, source.password_credential) if with_password else (None, None)
        uri = uris.with_password(source.uri, uris.read_password(f"sources.{source.name}", *keys))
        return Opening(uri, source.timeout_s, _certificate(source), source.size, source.fps, source.format)
    path, shown = Path(source.uri), uris.redact(source.uri)
    try:
        if path.is_dir():
            if files := images.files_under(path):
                return files
            raise UsageError(f"source `{source.name}`: {shown} has no images; give each video as a source of its own")
        path.stat()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "not a path")
        raise UsageError(
            f"source `{source.name}`: `uri` {shown}: {cause}. A URL starts with rtsp:// or http://"
        ) from None
    return [path] if path.suffix.lower() in images.SUFFIXES else Opening(source.uri)


def _certificate(source: SourceConfig) -> str | None:
    if source.certificate is None:
        return None
    try:
        ssl.create_default_context(cafile=source.certificate)
    except OSError as error:
        cause = "it has no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise UsageError(f"source `{source.name}`: `certificate` {source.certificate}: {cause}") from None
    return str(source.certificate)


class Reader(threading.Thread):
    """`feeds` are all those of one source, each with its model's input."""

    def __init__(self, feeds: list[tuple[Feed, InputSpec]], inbox: Inbox, report: Report, *, reuses: bool) -> None:
        self.feeds = [feed for feed, _ in feeds]
        self.source = source = self.feeds[0].source
        super().__init__(name=f"reader {source.name}", daemon=True)
        self.reuses = reuses
        self.live = uris.is_live(source.uri)
        self.state: State = "starting"
        self.trouble = ""  # why it is lost, or has failed
        self.video: VideoProcess | None = None
        self.overview: Pixels | None = None
        self._place = locate(source)
        self.blindness = Blindness()
        self.cutters = {region: cut for feed, spec in feeds for region, cut in cutters_of(feed, spec).items()}
        self._inbox, self._report = inbox, report
        self._stopping = threading.Event()
        self._next_index = 0

    def stop(self) -> None:
        """Returns at once, whatever the source is doing."""
        self._stopping.set()
        self._inbox.wake()
        if video := self.video:
            video.kill()

    def run(self) -> None:
        while not self._stopping.is_set():
            try:
                self._read_images(self._place) if isinstance(self._place, list) else self._read_video(self._place)
            except Exception as error:
                if self._stopping.is_set():
                    return
                reason = str(error) if isinstance(error, BadMediaError | OSError) else repr(error)
                if self.live:
                    self._lost(reason)
                    self._stopping.wait(1)
                    continue
                self._report("source_failed", f"{self.source.uri}: {reason}", self.source.name)
                self.state, self.trouble = "failed", reason
            else:
                self.state = "finished"
            for feed in self.feeds:
                self._inbox.end(feed.name, self._stopping)
            return

    def _read_video(self, opening: Opening) -> None:
        source = self.source
        self.video = VideoProcess(
            opening,
            self.cutters,
            source=source.name,
            max_fps=source.max_fps,
            first_index=self._next_index,
            overview=True,
            lazy=self.reuses,
        )
        with closing(self.video) as video:
            for item in video:
                if self._stopping.is_set():
                    return
                self._deliver(item) if isinstance(item, Shot) else self._lost(item)

    def _read_images(self, files: list[Path]) -> None:
        split, album = Splitter(self.cutters, overview=True, lazy=self.reuses), images.Album(files)
        for index, path in enumerate(files):
            if self._stopping.is_set():
                return
            try:
                shot = split(album.read(path))
            except BadMediaError as error:
                log.warning("source %s: skipping %s: %s", self.source.name, path, error)
                for feed in self.feeds:
                    self._inbox.skip(feed.name, "bad_image")
            else:
                now = {"captured_at": time.time(), "arrived": time.monotonic()}
                self._deliver(shot.stamped(source=self.source.name, index=index, **now))
        if self.state == "starting":
            raise BadMediaError("none of its images can be read")

    def _deliver(self, shot: Shot) -> None:
        if self.state == "lost":
            self._report("source_restored", "frames are arriving again", self.source.name)
        self.state, self._next_index = "running", shot.frames[0].index + 1
        if self.blindness.observe(shot):
            reason = self.blindness.reason
            self._report(
                "source_blind" if reason else "source_seeing", reason or "it shows a scene again", self.source.name
            )
        if shot.overview is not None:
            self.overview = shot.overview
        for feed in self.feeds:
            self._inbox.put(feed.name, [frame for frame in shot.frames if frame.region in feed.boxes], self._stopping)

    def _lost(self, reason: str) -> None:
        if self.state != "lost":
            self.state, self.trouble = "lost", reason
            self._report("source_lost", f"{uris.redact(self.source.uri)}: {reason}", self.source.name)
