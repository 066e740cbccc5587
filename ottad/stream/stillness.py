"""A view that hasn't changed needs neither a cut nor a pass."""

import math
import time
from typing import Any

import cv2
import numpy as np

from ottad.types import Pixels

_CELLS = 16  # along each side, so that anything of 1% of the view fills most of a cell
_SAMPLES = (64, 128, 256)  # along each side, which noise is averaged over
_OF_SPREAD, _OF_BRIGHTNESS = 0.2, 0.04  # a change is over both shares of the view's own, so the same by day and night
_LEAST_CHANGES = np.array([0.75, 1.5, 1.5], np.float32)  # grey levels, of light and colour: compression moves them less
_OLD_FRAMES, _OLD_S, _OLDEST_S = 30, 3.0, 60.0


def cells_of(view: Pixels) -> Any:
    side = next((side for side in _SAMPLES if 4 * side**2 > view.size), _SAMPLES[-1])
    small = cv2.resize(view, (side, side))
    while len(small) > _SAMPLES[0]:
        small = cv2.resize(small, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    cells = cv2.resize(small.astype(np.float32), (_CELLS, _CELLS), interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(cells, cv2.COLOR_RGB2YCrCb)


class Stillness:
    """For one view. Frames are compared with the first of their `scene`, so a slow change adds up."""

    def __init__(self) -> None:
        self.scene = 0
        self.identical = False  # to the frame before, as far as its cells show
        self._first: Any = None
        self._last: Any = None
        self._limits = _LEAST_CHANGES
        self._frames, self._since_s = 0, -math.inf

    def unchanged(self, view: Pixels, time_s: float, *, may_last: bool = True) -> bool:
        """If not, a new scene starts, with a number that no other has had."""
        cells, age_s = cells_of(view), time_s - self._since_s
        self.identical = self._last is not None and cv2.norm(cells, self._last, cv2.NORM_INF) == 0
        self._last, self._frames = cells, self._frames + 1
        old = not 0 <= age_s < _OLDEST_S or (age_s >= _OLD_S and self._frames > _OLD_FRAMES)
        if may_last and not old and not (cv2.absdiff(cells, self._first) > self._limits).any():
            return True
        self.scene = max(time.monotonic_ns(), self.scene + 1)
        brightness, spread = (float(each[0, 0]) for each in cv2.meanStdDev(cells))
        self._limits = np.maximum(_LEAST_CHANGES, max(_OF_SPREAD * spread, _OF_BRIGHTNESS * brightness))
        self._first, self._frames, self._since_s = cells, 0, time_s
        return False
