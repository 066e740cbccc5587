"""The child process that decodes one video or camera. `ottad.stream.video` is its parent.

A process, because only a process can be killed when a read hangs, can crash without the daemon,
and has a stderr of its own, where FFmpeg prints both damage reports and passwords.
"""

import json
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import cv2

from ottad.config import uris
from ottad.stream import polling
from ottad.stream.geometry import Cutter
from ottad.stream.images import BadMediaError
from ottad.stream.opening import RELEASE_S, SLOW_START_S, Opening, Picture
from ottad.stream.splitter import Shot, Splitter
from ottad.types import InputSpec

LONGEST_BACKOFF_S = 4.0


class Capture:
    def __init__(self, job: dict[str, Any], parent: Connection) -> None:
        self.opening, self.parent = Opening(**job["opening"]), parent
        self.live = uris.is_live(self.opening.uri)
        self.gap_s = 1 / job["max_fps"] if job["max_fps"] else 0.0
        cutters = {region: Cutter(InputSpec(**each.pop("spec")), **each) for region, each in job["cutters"].items()}
        self.split = Splitter(cutters, overview=job["overview"], lazy=job["lazy"])
        self._sent: dict[str, Any] = {}
        self.index = job["first_index"]
        self.polled = False  # such pictures come at the right pace already

    def send(self, header: dict[str, Any], *images: Any) -> None:
        self.parent.send_bytes(b"".join([json.dumps(header).encode(), b"\n", *images]))

    def send_shot(self, shot: Shot, **stamps: float) -> None:
        """Pixels that the parent has already are left out, and have no shape."""
        images = [None if frame.pixels is self._sent.get(frame.region) else frame.pixels for frame in shot.frames]
        images.append(shot.overview)
        self._sent = {frame.region: frame.pixels for frame in shot.frames}
        views = [(frame.health, frame.scene) for frame in shot.frames]
        shapes = [None if image is None else image.shape for image in images]
        header = {"time_s": shot.time_s, "stamps": stamps, "views": views, "shapes": shapes}
        self.send(header, *(image for image in images if image is not None))

    def pictures(self) -> Iterator[Picture | None]:
        """A vendor's OpenCV has an FFmpeg of its own, so PyAV's is loaded only where it is needed."""
        if uris.is_device(self.opening.uri):
            from ottad.stream.devices import pictures_of_device

            yield from pictures_of_device(self.opening)
            return
        import av.logging

        from ottad.stream.decoding import Decoder

        av.logging.restore_default_callback()
        av.logging.set_libav_level(av.logging.ERROR)
        yield from (decoder := Decoder(self.opening))
        if decoder.was_snapshot:
            self.polled, self.split.hung_s = True, polling.HUNG_S
            yield from polling.poll(decoder.fetch, self.gap_s or polling.USUAL_GAP_S, self.opening.timeout_s)

    def play(self) -> None:
        """Send frames until there are no more. A camera that sends only what can't be shown is taken for lost."""
        due, shown_at = -math.inf, time.monotonic()
        self.polled = False
        for picture in self.pictures():
            at, arrived = time.time(), time.monotonic()
            now = picture.time_s if picture and not self.live else arrived
            wanted = picture is not None and (self.polled or now >= due - 1e-4)
            if picture and wanted and (pixels := picture.pixels()) is not None:
                due = (due if now - due < self.gap_s else now) + self.gap_s
                self.send_shot(self.split(pixels, now), index=self.index, captured_at=at, arrived=arrived)
                shown_at = arrived
            elif self.live:
                if arrived - shown_at > self.gap_s + self.opening.timeout_s + SLOW_START_S:
                    raise BadMediaError("nothing that it sends can be decoded")
                self.send({})
            self.index += picture is not None

    def play_forever(self) -> None:
        backoff_s = 0.25
        while True:
            first, reason = self.index, "the stream ended or fell silent"
            self.send({"opening": True})
            try:
                self.play()
            except BadMediaError as error:
                reason = str(error)
            self.send({"lost": reason})
            backoff_s = 0.25 if self.index - first > 100 else backoff_s
            time.sleep(backoff_s)
            backoff_s = min(2 * backoff_s, LONGEST_BACKOFF_S)


def _exit_with_parent() -> None:
    """The main thread has a moment to release its device."""
    os.read(0, 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(RELEASE_S)
    os._exit(0)


def main() -> None:
    """The job comes on stdin, so that no password shows among the process's arguments."""
    cv2.setNumThreads(1)
    capture = Capture(json.loads(sys.stdin.buffer.readline()), Connection(int(sys.argv[1]), readable=False))
    if uris.is_device(capture.opening.uri):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        capture.play_forever() if capture.live else capture.play()
    except BadMediaError as error:
        capture.send({"end": str(error)})
    else:
        capture.send({"end": None})


if __name__ == "__main__":
    main()
