"""Records that pass between the packages."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ottad.views import view_name

Pixels = NDArray[np.uint8]
"""One image: (height, width, 3), RGB."""

FEW_CLASSES = 32
"""A model with no more is taken to be fitted to its site."""

UNSMOOTHED = "unsmoothed"
"""An interpolation: bilinear with no antialiasing, as Keras resizes its training images."""

FrameHealth = Literal["ok", "black", "frozen", "hung", "noise", "invalid"]
"""`hung` is `frozen` for too long to be a still scene. Messages call both `frozen`."""
BLIND = {
    "black": "the frames show nothing",
    "noise": "the frames show only noise",
    "hung": "the camera repeats one picture",
    "invalid": "the model's output is not a number",
}
"""Why no answer can be relied on, by a frame's health."""
Light = Literal["good", "dark", "flat or noisy"]


@dataclass(frozen=True)
class Frame:
    """One view's image at the model's input size, and where it came from. Never a label."""

    pixels: Pixels
    source: str = ""
    index: int = 0
    captured_at: float = 0.0  # Unix seconds, for subscribers
    arrived: float = 0.0  # monotonic seconds, for deadlines
    health: FrameHealth = "ok"
    region: str = ""
    scene: int | None = None  # the same for as long as its view doesn't change
    file: str | None = None  # an image's name in its source's folder
    tag: str | None = None  # what it was pushed with

    @property
    def view(self) -> str:
        return view_name(self.source, self.region)


@dataclass(frozen=True)
class InputSpec:
    """How a model wants its images cut, as its config says."""

    height: int
    width: int
    crop_pct: float = 1.0
    crop_mode: str = "center"
    interpolation: str = "bicubic"
    crops_regions: bool = False  # only if the user asks for that

    def for_region(self) -> "InputSpec":
        """All of a region that someone drew is seen."""
        if self.crops_regions:
            return self
        return replace(self, crop_pct=1.0, crop_mode="border" if self.crop_mode == "border" else "squash")
