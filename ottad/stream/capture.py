"""The child process that decodes one video or camera. `ottad.stream.video` is its parent.

A process, because only a process can be killed when a read hangs, can crash without the daemon,
and has a stderr of its own, where FFmpeg prints both damage reports and passwords.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ottad.config import uris
from ottad.stream.geometry import Cutter
from ottad.stream.images import BadMediaError, check_size, decode
from ottad.stream.splitter import Shot, Splitter
from ottad.types import InputSpec

LONGEST_BACKOFF_S = 4.0


class Capture:
    def __init__(self, job: dict[str, Any], parent: Connection) -> None:
        self.uri, self.parent = job["uri"], parent
        self.live = uris.is_live(self.uri)
        self.timeout_ms = int(job["timeout_s"] * 1000)
        self.gap_s = 1 / job["max_fps"] if job["max_fps"] else 0.0
        cutters = {region: Cutter(InputSpec(**each.pop("spec")), **each) for region, each in job["cutters"].items()}
        self.split = Splitter(cutters, overview=job["overview"])
        self.index = job["first_index"]

    def send(self, header: dict[str, Any], *images: Any) -> None:
        self.parent.send_bytes(b"".join([json.dumps(header).encode(), b"\n", *images]))

    def send_shot(self, shot: Shot, time_s: float, **stamps: float) -> None:
        images = [frame.pixels for frame in shot.frames] + ([] if shot.overview is None else [shot.overview])
        about = {"health": [frame.health for frame in shot.frames], "shapes": [image.shape for image in images]}
        self.send({"time_s": time_s, "stamps": stamps, **about}, *images)

    def open(self) -> cv2.VideoCapture:
        """The back end is always named: with CAP_ANY, OpenCV prints a failed URL."""
        if self.uri.startswith("gstreamer:"):
            if not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
                raise BadMediaError("this OpenCV was built without GStreamer")
            video = cv2.VideoCapture(self.uri.removeprefix("gstreamer:"), cv2.CAP_GSTREAMER)
        elif uris.is_device(self.uri):
            device: Any = int(self.uri) if self.uri.isdecimal() else os.path.realpath(self.uri)
            video = cv2.VideoCapture(device, cv2.CAP_V4L2 if sys.platform == "linux" else cv2.CAP_ANY)
        else:
            limits = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, self.timeout_ms, cv2.CAP_PROP_READ_TIMEOUT_MSEC, self.timeout_ms]
            limits = limits if self.live else []
            # Frame threads would add latency, and take cores from the model.
            video = cv2.VideoCapture(self.name(), cv2.CAP_FFMPEG, [*limits, cv2.CAP_PROP_N_THREADS, 1])
        if not video.isOpened():
            raise BadMediaError("no answer, or access refused" if self.live else "not a video, or a cut or damaged one")
        video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        check_size(int(video.get(cv2.CAP_PROP_FRAME_WIDTH)), int(video.get(cv2.CAP_PROP_FRAME_HEIGHT)))
        return video

    def name(self) -> str:
        """OpenCV crashes on a name that isn't UTF-8, so such a file goes by its descriptor."""
        return self.uri if self.uri.isprintable() else f"/dev/fd/{os.open(self.uri, os.O_RDONLY)}"

    def play(self, video: cv2.VideoCapture) -> Iterator[float]:
        """Send frames until there are no more, yielding each one's time in seconds."""
        due, fps = -1e18, _frame_rate(video)
        # FFmpeg's colour conversion is up to a grey level darker than a JPEG file's, which matters at night.
        undecoded = _is_motion_jpeg(video) and self.uri.startswith("http") and video.set(cv2.CAP_PROP_FORMAT, -1)
        while video.grab():
            at, arrived = time.time(), time.monotonic()
            now = arrived if self.live else video.get(cv2.CAP_PROP_POS_MSEC) / 1000 or self.index / fps
            if now >= due - 1e-4:
                due = (due if now - due < self.gap_s else now) + self.gap_s
                retrieved, data = video.retrieve()
                if not retrieved:
                    raise BadMediaError(f"frame {self.index} can't be decoded")
                if shot := self.cut_jpeg(data.tobytes()) if undecoded else self.split(np.asarray(data), bgr=True):
                    self.send_shot(shot, now, index=self.index, captured_at=at, arrived=arrived)
            elif self.live:
                self.send({})
            self.index += 1
            yield now

    def cut_jpeg(self, data: bytes) -> Shot | None:
        """A damaged picture is passed over. If nothing else comes, the parent takes the camera for lost."""
        try:
            return self.split(decode(data))
        except BadMediaError:
            return None

    def play_file(self) -> None:
        video = self.open()
        end_s = max(self.play(video), default=None)
        if end_s is None:
            raise BadMediaError("has no frames")
        # Other containers' cuts show in FFmpeg's log, and their frame counts are only estimates.
        with Path(self.uri).open("rb") as file:
            promised = video.get(cv2.CAP_PROP_FRAME_COUNT) if file.read(4) == b"RIFF" else 0
        if max(self.index, round(end_s * _frame_rate(video)) + 1) < promised:
            raise BadMediaError(f"cut: it ends after {self.index} of {promised:.0f} frames")

    def play_forever(self) -> None:
        backoff_s = 0.25
        while True:
            try:
                video = self.open()
                frames = sum(1 for _ in self.play(video))
                self.send({"lost": "the stream ended or fell silent"})
                video.release()
                backoff_s = 0.25 if frames > 100 else backoff_s
            except BadMediaError as error:
                self.send({"lost": str(error)})
            time.sleep(backoff_s)
            self.send({})
            backoff_s = min(2 * backoff_s, LONGEST_BACKOFF_S)


def _is_motion_jpeg(video: cv2.VideoCapture) -> bool:
    return int(video.get(cv2.CAP_PROP_FOURCC)).to_bytes(8, "little", signed=True).upper().startswith(b"MJP")


def _frame_rate(video: cv2.VideoCapture) -> float:
    fps = video.get(cv2.CAP_PROP_FPS)
    return fps if 0.01 <= fps <= 1000 else 25.0


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    """The job comes on stdin, so that no password shows among the process's arguments."""
    cv2.setNumThreads(1)
    capture = Capture(json.loads(sys.stdin.buffer.readline()), Connection(int(sys.argv[1]), readable=False))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        capture.play_forever() if capture.live else capture.play_file()
    except BadMediaError as error:
        capture.send({"end": str(error)})
    else:
        capture.send({"end": None})


if __name__ == "__main__":
    main()
