"""From a camera's picture to a frame for each view. The daemon, replay, calibration and the wrapper all use this."""

import math
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ottad.stream.geometry import Cutter
from ottad.stream.health import HealthCheck
from ottad.stream.stillness import Stillness
from ottad.types import Frame, InputSpec, Pixels
from ottad.views import WHOLE

if TYPE_CHECKING:  # the decoder's process starts faster without the config's libraries
    from ottad.config.feeds import Feed

UNHURRIED_FPS = 5.0
"""Taken for the rate of pictures that have no time."""
_HUNG_S = 10.0
_OVERVIEW_SIDE, _SMALL_OVERVIEW_SIDE = 960, 480
_OVERVIEW_EVERY_S = 0.5


@dataclass(frozen=True)
class Shot:
    """What one picture gives."""

    frames: list[Frame]
    overview: Pixels | None = None  # now and then, the whole picture, for the page to draw views on
    time_s: float = 0.0  # in a video, or on the monotonic clock

    def stamped(self, **stamps: Any) -> "Shot":
        return replace(self, frames=[replace(frame, **stamps) for frame in self.frames])


def cutters_of(feed: "Feed", spec: InputSpec) -> dict[str, Cutter]:
    boxes = feed.boxes.items()
    return {region: Cutter(spec.for_region() if box else spec, feed.source.rotate, box) for region, box in boxes}


class _View:
    def __init__(self, region: str, cut: Cutter, *, lazy: bool) -> None:
        self._region, self.cut, self._lazy = region, cut, lazy
        self._check, self._stillness = HealthCheck(), Stillness()
        self._last: Frame | None = None

    def frame_of(self, picture: Pixels, time_s: float) -> Frame:
        view, stillness, last = self.cut.view_of(picture), self._stillness, self._last
        readable = last is not None and last.health in ("ok", "frozen")
        if stillness.unchanged(_as_stored(view), time_s, may_last=readable) and self._lazy and last:
            pixels, health = last.pixels, self._check.of_a_scene(repeated=stillness.identical)
            if health == last.health:
                return last
        else:
            pixels = self.cut.fit(view)
            health = self._check(pixels, view)
        self._last = Frame(pixels, region=self._region, health=health, scene=stillness.scene)
        return self._last


def _as_stored(view: Pixels) -> Pixels:
    """Turned back, since OpenCV would copy all of a turned one."""
    if abs(view.strides[0]) < abs(view.strides[1]):
        view = view.swapaxes(0, 1)
    return view[:: -1 if view.strides[0] < 0 else 1, :: -1 if view.strides[1] < 0 else 1]


class Splitter:
    """One for each stream, since a view's health depends on its earlier frames. `cutters` are by region.

    If it is `lazy`, every frame of a scene has the pixels of its first.
    """

    def __init__(self, cutters: Mapping[str, Cutter], *, overview: bool = False, lazy: bool = False) -> None:
        self.cutters, self.hung_s = cutters, _HUNG_S
        self._views = [_View(region, cut, lazy=lazy) for region, cut in cutters.items()]
        self._overview_due = -math.inf if overview else math.inf
        self._time_s = 0.0
        self._repeated: tuple[int, float] | None = None  # a picture's checksum, and since when

    def __call__(self, picture: Pixels, time_s: float | None = None) -> Shot:
        self._time_s = self._time_s + 1 / UNHURRIED_FPS if time_s is None else time_s
        frames = [view.frame_of(picture, self._time_s) for view in self._views]
        if self._hangs(picture, frames):
            frames = [replace(frame, health="hung") if frame.health == "frozen" else frame for frame in frames]
        return Shot(frames, self._overview(picture), self._time_s)

    def _hangs(self, picture: Pixels, frames: list[Frame]) -> bool:
        """An encoder may repeat a still scene until its next keyframe, or for as long as it likes in part of one."""
        if any(frame.health == "ok" for frame in frames):
            self._repeated = None
            return False
        checksum = zlib.crc32(np.ascontiguousarray(picture[::4]).data)
        if self._repeated is None or self._repeated[0] != checksum:
            self._repeated = checksum, self._time_s
        return self._time_s - self._repeated[1] >= self.hung_s

    def _overview(self, picture: Pixels) -> Pixels | None:
        if time.monotonic() < self._overview_due:
            return None
        self._overview_due = time.monotonic() + _OVERVIEW_EVERY_S
        step = math.ceil(max(picture.shape[:2]) / (_SMALL_OVERVIEW_SIDE if WHOLE in self.cutters else _OVERVIEW_SIDE))
        return np.ascontiguousarray(np.rot90(picture[::step, ::step], -self._views[0].cut.rotate // 90))
