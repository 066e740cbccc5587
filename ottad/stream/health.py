"""Frames that show nothing, which must be neither learned from nor enhanced."""

import zlib

import cv2
import numpy as np

from ottad.types import FrameHealth, Pixels

_BLACK = 12  # of 255: no part of the frame is brighter
_FAINT = 0.8  # of 255: the spread of a frame that dark, unless a scene shows through
_FLAT = 0.1  # of 255: the spread of a frame of one colour
_STILL_FRAMES = 2  # encoders repeat a frame once to fill a frame rate


class HealthCheck:
    """One for each view: it remembers the previous frame."""

    def __init__(self) -> None:
        self._previous: int | None = None
        self._repeats = 0

    def __call__(self, pixels: Pixels) -> FrameHealth:
        checksum = zlib.crc32(pixels.data)  # not the pixels themselves, whose owner may refill them
        self._previous, self._repeats = checksum, self._repeats + 1 if checksum == self._previous else 0
        grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
        fine = cv2.resize(grey, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
        coarse = cv2.resize(fine, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
        if (coarse.max() < _BLACK and coarse.std() < _FAINT) or fine.std() < _FLAT:
            return "black"
        # Averaging 16 tiles of pure noise divides their variance by 16. Any picture in them survives it.
        if coarse.size >= 64 and 16 * coarse.var() < 1.6 * fine.var():
            return "noise"
        return "frozen" if self._repeats >= _STILL_FRAMES else "ok"
