"""From a camera's picture to a frame for each view. The daemon, replay, calibration and the wrapper all use this."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from ottad.stream.geometry import Cutter
from ottad.stream.health import HealthCheck
from ottad.types import Frame, InputSpec, Pixels

if TYPE_CHECKING:  # the decoder's process starts faster without the config's libraries
    from ottad.config.feeds import Feed

_OVERVIEW_SIDE = 960
_OVERVIEW_EVERY_S = 0.5


@dataclass(frozen=True)
class Shot:
    """What one picture gives."""

    frames: list[Frame]
    overview: Pixels | None = None  # now and then, the whole picture, for the page to draw regions on
    time_s: float = 0.0  # in a video

    def stamped(self, **stamps: Any) -> "Shot":
        return replace(self, frames=[replace(frame, **stamps) for frame in self.frames])


def cutters_of(feed: "Feed", spec: InputSpec) -> dict[str, Cutter]:
    return {region: Cutter(spec, feed.source.rotate, box) for region, box in feed.boxes.items()}


class Splitter:
    """One for each stream, since a view's health depends on its earlier frames. `cutters` are by region."""

    def __init__(self, cutters: Mapping[str, Cutter], *, overview: bool = False) -> None:
        self.cutters = cutters
        self._views = [(region, cut, HealthCheck()) for region, cut in cutters.items()]
        self._overview_due = -math.inf if overview else math.inf

    def __call__(self, picture: Pixels, *, bgr: bool = False) -> Shot:
        """A decoder's colours are put in order after cutting, when there are far fewer of them."""
        frames = []
        for region, cut, check in self._views:
            pixels = _rgb(cut(picture), bgr)
            frames.append(Frame(pixels, region=region, health=check(pixels)))
        if time.monotonic() < self._overview_due:
            return Shot(frames)
        self._overview_due = time.monotonic() + _OVERVIEW_EVERY_S
        step = math.ceil(max(picture.shape[:2]) / _OVERVIEW_SIDE)
        small = np.rot90(picture[::step, ::step], -self._views[0][1].rotate // 90)
        return Shot(frames, _rgb(np.ascontiguousarray(small), bgr))


def _rgb(pixels: Pixels, bgr: bool) -> Pixels:
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), np.uint8) if bgr else pixels
