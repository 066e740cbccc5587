"""One thread for each source, which feeds the inbox and reports the source's state."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Literal

from ottad.config import uris
from ottad.config.schema import SourceConfig
from ottad.errors import UsageError
from ottad.stream import images
from ottad.stream.geometry import Cutter
from ottad.stream.health import HealthCheck
from ottad.stream.images import BadMediaError
from ottad.stream.inbox import Inbox
from ottad.stream.video import VideoProcess
from ottad.types import Frame, InputSpec

State = Literal["starting", "running", "lost", "finished", "failed"]
Report = Callable[[str, str, str], None]
"""Takes an event's kind, reason and source."""

log = logging.getLogger(__name__)


def locate(source: SourceConfig) -> str | list[Path]:
    """A video's or camera's URI, with its password, or the images to read. A missing file is a usage error."""
    if uris.is_live(source.uri):
        password = uris.read_password(f"sources.{source.name}", source.password_env, source.password_credential)
        return uris.with_password(source.uri, password)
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
    return [path] if path.suffix.lower() in images.SUFFIXES else source.uri


class Reader(threading.Thread):
    def __init__(self, source: SourceConfig, spec: InputSpec, inbox: Inbox, report: Report) -> None:
        super().__init__(name=f"reader {source.name}", daemon=True)
        self.source, self.live = source, uris.is_live(source.uri)
        self.state: State = "starting"
        self.video: VideoProcess | None = None
        self._place, self._cutter = locate(source), Cutter(spec, source.rotate, source.roi)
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
                self.state = "failed"
            else:
                self.state = "finished"
            self._inbox.end(self.source.name, self._stopping)
            return

    def _read_video(self, uri: str) -> None:
        source = self.source
        settings = {"max_fps": source.max_fps, "timeout_s": source.timeout_s, "first_index": self._next_index}
        self.video = VideoProcess(uri, self._cutter, source=source.name, **settings)  # type: ignore[arg-type]
        with closing(self.video) as video:
            for item in video:
                if self._stopping.is_set():
                    return
                self._deliver(item) if isinstance(item, Frame) else self._lost(item)

    def _read_images(self, files: list[Path]) -> None:
        check = HealthCheck()
        for index, path in enumerate(files):
            if self._stopping.is_set():
                return
            try:
                pixels = self._cutter(images.read_image(path))
            except BadMediaError as error:
                log.warning("source %s: skipping %s: %s", self.source.name, path, error)
                self._inbox.skip(self.source.name, "bad_image")
            else:
                self._deliver(Frame(pixels, self.source.name, index, time.time(), time.monotonic(), check(pixels)))
        if self.state == "starting":
            raise BadMediaError("none of its images can be read")

    def _deliver(self, frame: Frame) -> None:
        if self.state == "lost":
            self._report("source_restored", "frames are arriving again", self.source.name)
        self.state, self._next_index = "running", frame.index + 1
        self._inbox.put(frame, self._stopping)

    def _lost(self, reason: str) -> None:
        if self.state != "lost":
            self.state = "lost"
            self._report("source_lost", f"{uris.redact(self.source.uri)}: {reason}", self.source.name)
