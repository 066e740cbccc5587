"""One thread for each source, which feeds the inbox and reports the source's state."""

import logging
import threading
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any, Literal, Protocol

from ottad.bus import pushes
from ottad.config import uris
from ottad.config.feeds import Feed
from ottad.daemon.inbox import Inbox
from ottad.daemon.locating import locate
from ottad.errors import OttadError
from ottad.stream import images
from ottad.stream.blindness import Blindness
from ottad.stream.geometry import Cutter
from ottad.stream.images import BadMediaError
from ottad.stream.opening import Opening
from ottad.stream.splitter import Shot, Splitter, cutters_of
from ottad.stream.uploads import Uploads
from ottad.stream.video import VideoProcess
from ottad.types import Frame, InputSpec, Pixels

State = Literal["starting", "running", "lost", "finished", "failed"]
log = logging.getLogger(__name__)


class Report(Protocol):
    def __call__(self, kind: str, reason: str, source: str, *, tag: str | None = None) -> None: ...


def _cutters(feeds: list[tuple[Feed, InputSpec]]) -> dict[str, Cutter]:
    return {region: cut for feed, spec in feeds for region, cut in cutters_of(feed, spec).items()}


class Reader(threading.Thread):
    """`feeds` are all those of one source, each with its model's input."""

    def __init__(self, feeds: list[tuple[Feed, InputSpec]], inbox: Inbox, report: Report, *, reuses: bool) -> None:
        self.feeds = [feed for feed, _ in feeds]
        self.source = source = self.feeds[0].source
        super().__init__(name=f"reader {source.name}", daemon=True)
        self.reuses = reuses
        self.live = uris.is_live(source.uri) and not uris.is_push(source.uri)  # so its oldest frames may be dropped
        self.state: State = "starting"
        self.trouble = ""  # why it is lost, or has failed
        self.video: VideoProcess | None = None
        self.overview: Pixels | None = None
        self._place = locate(source)
        self.blindness = Blindness()
        self.cutters = _cutters(feeds)
        self._inbox, self._report = inbox, report
        self._stopping = threading.Event()
        self._next_index = 0
        ledger = self.feeds[0].config.state.dir / f"{source.name}.answered"
        self._uploads = Uploads(Path(source.uri), ledger) if source.watch else None
        self._views_answered: Counter[int] = Counter()

    def suits(self, feeds: list[tuple[Feed, InputSpec]], *, reuses: bool) -> bool:
        """Whether a new reader would give the same frames to the same feeds."""
        ours = [(feed.name, feed.source, feed.boxes) for feed in self.feeds]
        alike = ours == [(feed.name, feed.source, feed.boxes) for feed, _ in feeds] and self.cutters == _cutters(feeds)
        return alike and (self.reuses == reuses or not self.live)

    def answered(self, frames: list[Frame]) -> None:
        """An upload is done once all its views have been published."""
        for frame in frames:
            if self._uploads and frame.file:
                self._views_answered[frame.index] += 1
                if self._views_answered[frame.index] == len(self.cutters):
                    del self._views_answered[frame.index]
                    self._uploads.answered(frame.file)

    def stop(self) -> None:
        """Returns at once, whatever the source is doing."""
        self._stopping.set()
        self._inbox.wake()
        if video := self.video:
            video.kill()

    def run(self) -> None:
        while not self._stopping.is_set():
            try:
                self._read()
            except Exception as error:
                if self._stopping.is_set():
                    return
                reason = str(error) if isinstance(error, BadMediaError | OSError | OttadError) else repr(error)
                if uris.is_live(self.source.uri) or self._uploads:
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

    def _read(self) -> None:
        if self._uploads:
            self._read_uploads(self._uploads)
        elif uris.is_push(self.source.uri):
            self._read_pushes()
        elif isinstance(self._place, Opening):
            self._read_video(self._place)
        else:
            self._read_images(self._place)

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
        folder = Path(self.source.uri)
        for path in files:
            if self._stopping.is_set():
                return
            try:
                shot = split(album.read(path))
            except BadMediaError as error:
                self._skip_file(path, error)
            else:
                self._deliver_image(shot, file=path.name if path == folder else str(path.relative_to(folder)))
        if self.state == "starting":
            raise BadMediaError("none of its images can be read")

    def _read_uploads(self, uploads: Uploads) -> None:
        split = Splitter(self.cutters, overview=True, lazy=self.reuses)
        while True:
            for name, changed_at, pixels in uploads.ready():
                if self._stopping.is_set():
                    return
                if isinstance(pixels, BadMediaError):
                    self._skip_file(name, pixels)
                    uploads.answered(name)
                else:
                    self._deliver_image(split(pixels, changed_at), file=name, captured_at=min(changed_at, time.time()))
            self._running()
            if self._stopping.wait(uploads.pause_s):
                return

    def _read_pushes(self) -> None:
        """Each image is on its own: like crops are no still scene, and no hung camera."""
        for push in pushes.receive(self.source.uri, self.feeds[0].config.publish.curve, self._stopping):
            self._running()
            if push is None:
                continue
            try:
                if push.fault:
                    raise BadMediaError(push.fault)
                shot = Splitter(self.cutters, overview=True)(images.decode(push.image))
            except BadMediaError as error:
                self._skip()
                self._report("push_refused", str(error), self.source.name, tag=push.tag)
            else:
                self._deliver_image(shot, tag=push.tag, scene=None)

    def _skip_file(self, name: object, error: BadMediaError) -> None:
        log.warning("source %s: skipping %s: %s", self.source.name, name, error)
        self._skip()

    def _skip(self) -> None:
        self._next_index += 1
        for feed in self.feeds:
            self._inbox.skip(feed.name, "bad_image")

    def _deliver_image(self, shot: Shot, **stamps: Any) -> None:
        now = {"index": self._next_index, "captured_at": time.time(), "arrived": time.monotonic()}
        self._deliver(shot.stamped(source=self.source.name, **now | stamps))

    def _running(self) -> None:
        if self.state == "lost":
            self._report("source_restored", "frames are arriving again", self.source.name)
        self.state = "running"

    def _deliver(self, shot: Shot) -> None:
        self._running()
        self._next_index = shot.frames[0].index + 1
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
