"""Each feed's waiting frames, and what they cost."""

import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ottad.budget.timing import Timing
from ottad.types import Frame

_GAP_PACE = 0.1  # how far one measurement moves a running mean


@dataclass(frozen=True)
class Plan:
    """What a model and method need on this device."""

    batch: int  # the most frames that fit in memory
    update_batch: int  # and when learning from them; 0 if none do
    flops: Callable[[int, bool], float]  # the most that n frames need, without and with an update
    guard_flops: float  # one frame through the frozen model, if the watchdog may need that
    seconds_per_flop: float
    regions_batch: int | None = None  # a smaller limit where regions would keep every batch full
    launch_s: float = 0.0
    probes_all: bool = False  # whether the watchdog may show every frame to the frozen model

    def for_views(self, views: int) -> "Plan":
        if views == 1 or self.regions_batch is None:
            return self
        return replace(
            self, batch=min(self.batch, self.regions_batch), update_batch=min(self.update_batch, self.regions_batch)
        )

    def likely_flops(self, frames: int, learn: bool) -> float:
        return self.flops(frames, learn) + self.probes_all * frames * self.guard_flops

    def reserved_flops(self, frames: int, learn: bool) -> float:
        """With room for a probe, and for answering the batch again after a rollback."""
        return self.flops(frames, learn) + (frames + 1) * self.guard_flops


@dataclass
class Queue:
    """Frames arrive a shot at a time: one for each of `views`."""

    plan: Plan
    live: bool
    views: int = 1
    frames: deque[Frame] = field(default_factory=deque)
    ended: bool = False
    read: int = 0
    published: int = 0
    drops: Counter[str] = field(default_factory=Counter)
    gap_s: float = math.inf  # between shots, smoothed
    last_arrival: float | None = None
    last_drop: float = -math.inf
    _last_served: str | None = None
    _missed: set[str] = field(default_factory=set)  # views whose latest picture was dropped

    def __post_init__(self) -> None:
        self.timing = Timing(self.plan.launch_s, self.plan.seconds_per_flop)

    @property
    def capacity(self) -> int:
        """Of a live queue: whole shots, enough to fill a batch."""
        return self.views * math.ceil(self.plan.batch / self.views)

    @property
    def full(self) -> bool:
        return not self.live and len(self.frames) >= max(2 * self.plan.batch, self.views)

    def push(self, shot: Sequence[Frame]) -> None:
        """A live shot starts after the view that was served last, so that drops fall on every view alike."""
        self.read += len(shot)
        if not self.live:
            self.frames += shot
            return
        start = next((place + 1 for place, frame in enumerate(shot) if frame.region == self._last_served), 0)
        self.frames += [*shot[start:], *shot[:start]]
        if self.last_arrival is not None:
            gap = shot[0].arrived - self.last_arrival
            self.gap_s = gap if self.gap_s == math.inf else self.gap_s + _GAP_PACE * (gap - self.gap_s)
        self.last_arrival = shot[0].arrived

    def pop(self, count: int) -> list[Frame]:
        frames = [self._as_news(self.frames.popleft()) for _ in range(count)]
        self._last_served = frames[-1].region
        return frames

    def drop(self, reason: str) -> None:
        """The oldest frame."""
        frame = self.frames.popleft()
        self.drops[reason] += 1
        if frame.health not in ("frozen", "hung"):
            self._missed.add(frame.region)

    def _as_news(self, frame: Frame) -> Frame:
        """A repeat of a frame that was dropped has no answer to repeat."""
        missed = frame.region in self._missed
        self._missed.discard(frame.region)
        return replace(frame, health="ok") if missed and frame.health == "frozen" else frame

    def seconds(self, frames: int, learn: bool) -> float:
        return self.timing.seconds(self.plan.likely_flops(frames, learn))
