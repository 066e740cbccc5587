"""Frames that show nothing, which must be neither learned from nor enhanced. What a person can read is never one."""

import zlib
from typing import Any

import cv2
import numpy as np

from ottad.types import FrameHealth, Pixels

# These are grey levels, of 255.
_BLACK = 12  # no part of the frame is brighter
_FAINT, _FAINT_DETAIL = 0.8, 0.3  # the spread of a frame that dark, and of its detail, unless a scene shows through
_FLAT = 0.1  # the spread of a frame of one colour
_SENSOR_NOISE = 6.0  # the most that is left of it behind a covered lens, once 4 by 4 pixels are averaged

_STILL_FRAMES = 2  # encoders repeat a frame once to fill a frame rate
_LEAST_CELLS = 64
_LASTING, _JOINED = 0.25, 0.5  # correlations: with the frame before, and between neighbouring pixels
_PATCH = 128


class HealthCheck:
    """One for each view: it remembers the previous frame."""

    def __init__(self) -> None:
        self._checksum: int | None = None
        self._repeats = 0
        self._fine: Any = None

    def __call__(self, pixels: Pixels, uncut: Pixels | None = None) -> FrameHealth:
        """`uncut` is the view as it was before it was resized."""
        checksum = zlib.crc32(pixels.data)  # not the pixels themselves, whose owner may refill them
        repeated, self._checksum = checksum == self._checksum, checksum
        health = self.of_a_scene(repeated=repeated)
        before, self._fine = self._fine, _quarter(_grey(pixels))
        fine, coarse = self._fine, _quarter(self._fine)
        # Averaging 16 tiles of pure noise divides their variance by 16. So it does a fine texture's.
        grainy = coarse.size >= _LEAST_CELLS and 16 * coarse.var() < 1.6 * fine.var()
        if fine.std() < _FLAT or (coarse.max() < _BLACK and coarse.std() < _FAINT and _featureless(fine, coarse)):
            return "black"
        if grainy and _is_static(fine, None if repeated else before, pixels if uncut is None else uncut):
            return "noise"
        return health

    def of_a_scene(self, *, repeated: bool) -> FrameHealth:
        """For a frame that is known to show one."""
        self._repeats = self._repeats + 1 if repeated else 0
        return "frozen" if self._repeats >= _STILL_FRAMES else "ok"


def _featureless(fine: Any, coarse: Any) -> bool:
    detail = coarse - cv2.blur(coarse, (7, 7))
    return bool(detail.var() < _FAINT_DETAIL**2 + (fine.var() - coarse.var()) / 10)


def _is_static(fine: Any, before: Any, uncut: Pixels) -> bool:
    """Bricks and gravel stay where they are, and span several of the camera's pixels. Static does neither."""
    if before is not None and _correlation(fine, before) > _LASTING:
        return False
    if before is not None and fine.std() < _SENSOR_NOISE:  # compression has smeared it
        return True
    top, left = (max(0, (side - _PATCH) // 2) for side in uncut.shape[:2])
    patch = _grey(np.ascontiguousarray(uncut[top : top + _PATCH, left : left + _PATCH]))
    return max(_correlation(patch[1:], patch[:-1]), _correlation(patch[:, 1:], patch[:, :-1])) < _JOINED


def _correlation(a: Any, b: Any) -> float:
    return float(((a - a.mean()) * (b - b.mean())).mean() / (a.std() * b.std() + 1e-9)) if a.size else 0.0


def _grey(pixels: Pixels) -> Any:
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)


def _quarter(grey: Any) -> Any:
    return cv2.resize(grey, (max(1, grey.shape[1] // 4), max(1, grey.shape[0] // 4)), interpolation=cv2.INTER_AREA)
