"""From a camera's frame to the model's input."""

from dataclasses import dataclass

import cv2
import numpy as np

from ottad.stream.resampling import Axis, resample
from ottad.types import UNSMOOTHED, InputSpec, Pixels
from ottad.views import ALL_OF_IT, Box

_LONGEST_STEP = 4  # along the long side of a strip, beyond which it too is shrunk first


@dataclass(frozen=True)
class Cutter:
    """Rotates, takes the region of interest, then resizes and crops as timm's own evaluation transform does."""

    spec: InputSpec
    rotate: int = 0
    roi: Box | None = None

    def __call__(self, pixels: Pixels) -> Pixels:
        return self.fit(self.view_of(pixels))

    def fit(self, pixels: Pixels) -> Pixels:
        if pixels.shape[:2] == (self.spec.height, self.spec.width):
            return np.ascontiguousarray(pixels)
        if (self.spec.interpolation, self.spec.crop_mode) == (UNSMOOTHED, "squash"):
            return np.asarray(cv2.resize(pixels, (self.spec.width, self.spec.height)))
        return self._resize(pixels)

    def view_of(self, pixels: Pixels) -> Pixels:
        if self.rotate:
            pixels = np.rot90(pixels, -self.rotate // 90)
        if self.roi:
            return pixels[_span(*self.roi[1::2], pixels.shape[0]), _span(*self.roi[::2], pixels.shape[1])]
        return pixels

    def kept(self, height: int, width: int) -> Box:
        """What the model sees of an upright picture of this size."""
        spec, (left, top, across, down) = self.spec, self.roi or ALL_OF_IT
        shares = np.array([spec.width / (width * across), spec.height / (height * down)])
        if np.allclose(shares, 1):
            return left, top, across, down
        shares /= {"squash": shares, "border": shares.min()}.get(spec.crop_mode, shares.max())
        wide, high = (np.minimum(shares * min(spec.crop_pct, 1), 1) * (across, down)).tolist()
        return left + (across - wide) / 2, top + (down - high) / 2, wide, high

    def _resize(self, pixels: Pixels) -> Pixels:
        """Only what the crop keeps is resized. Whole factors go through OpenCV, which is far faster at them."""
        spec, sides = self.spec, np.array(pixels.shape[:2])
        size = np.array([spec.height, spec.width])
        scaled = np.floor(size / min(spec.crop_pct, 1) + 1e-9)
        if spec.crop_mode == "border":
            padded = np.ceil(scaled * (sides / scaled).max()).astype(int)
            margin = (np.maximum(padded, sides) - sides + 1) // 2
            pixels = np.pad(pixels, [(margin[0],) * 2, (margin[1],) * 2, (0, 0)], constant_values=128)
            sides = np.array(pixels.shape[:2])
        if spec.crop_mode != "squash":
            scaled = np.floor(sides * (scaled / sides).max() + 1e-6)
        step = sides / scaled
        start = np.round((scaled - size) / 2) * step
        reach = 2 * np.maximum(step, 1)  # the filter reads this far outside the crop
        low = np.maximum(start - reach, 0).astype(int)
        high = np.minimum(np.ceil(start + size * step + reach), sides).astype(int)
        factors = np.maximum(max(1, int(step.min() / 1.5)), step // _LONGEST_STEP).astype(int)
        rows, columns = (high - low) // factors
        part = pixels[low[0] : low[0] + rows * factors[0], low[1] : low[1] + columns * factors[1]]
        if factors.max() > 1:
            part = np.asarray(cv2.resize(part, (columns, rows), interpolation=cv2.INTER_AREA))
        starts, ends = (start - low) / factors, np.minimum((start + size * step - low) / factors, (rows, columns))
        down, across = map(Axis, starts.tolist(), ends.tolist(), size.tolist())
        return resample(part, down, across, spec.interpolation)


def _span(start: float, size: float, side: int) -> slice:
    first = min(round(start * side), side - 1)
    return slice(first, max(round((start + size) * side), first + 1))
