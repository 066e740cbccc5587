"""How takes become batches: full ones, as the papers have them, or as a camera and the daemon's scheduler form them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from math import inf
from typing import NamedTuple

from ottad.budget.queues import Plan
from ottad.budget.scheduler import Batch, Scheduler
from ottad.config.schema import BudgetConfig
from ottad.replay.footage import Take, Truth
from ottad.stream.splitter import UNHURRIED_FPS
from ottad.types import Frame

_FEED = "replay"
_TICK_S = 1e-9


class Cue(NamedTuple):
    """A frame's truth, and its place in the run."""

    truth: Truth
    loop: int
    opens: bool


Serve = Callable[[Batch, list[Cue]], tuple[float, float]]
"""Runs a batch, and returns its FLOPs and seconds."""
Cued = list[tuple[Frame, Cue]]


def cued(takes: Iterable[tuple[int, Take]], fps: float | None) -> Iterator[Cued]:
    """Each take's frames, numbered and timed. Takes come with their loop."""
    now, gap_s, before = 0.0, 1 / (fps or UNHURRIED_FPS), None
    for index, (loop, take) in enumerate(takes):
        if not fps and take.time_s is not None and before is not None and take.time_s > before:
            gap_s = take.time_s - before
        now, before = now + gap_s, take.time_s
        frames = [replace(frame, index=index, arrived=now) for frame in take.frames]
        cues = [Cue(truth, loop, take.opens and place == 0) for place, truth in enumerate(take.truths)]
        yield list(zip(frames, cues, strict=True))


def in_full_batches(shots: Iterable[Cued], size: int, serve: Serve) -> None:
    def run(pairs: Cued) -> None:
        serve(Batch(_FEED, [frame for frame, _ in pairs], learn=True), [cue for _, cue in pairs])

    waiting: Cued = []
    for frame, cue in (pair for shot in shots for pair in shot):
        if waiting and (cue.opens or cue.loop != waiting[0][1].loop or len(waiting) == size):
            run(waiting)
            waiting = []
        waiting.append((frame, cue))
    if waiting:
        run(waiting)


class Camera:
    """The daemon's loop on a simulated clock. If `timed`, the clock moves on by what each batch really took."""

    def __init__(self, budget: BudgetConfig, plan: Plan, views: int, *, timed: bool) -> None:
        self._now, self._timed = 0.0, timed
        self._scheduler = Scheduler(budget, lambda: self._now)
        self._scheduler.add(
            _FEED, plan if timed else replace(plan, seconds_per_flop=0, launch_s=0), live=True, views=views
        )
        self._queue = self._scheduler.queues[_FEED]
        self._cues: dict[tuple[int, str], Cue] = {}

    @property
    def dropped(self) -> int:
        return self._queue.drops.total()

    def play(self, shots: Iterator[Cued], serve: Serve) -> None:
        coming = next(shots, None)
        while coming or self._queue.frames:
            coming = self._admit(coming, shots)
            batch = self._scheduler.take()
            if not isinstance(batch, Batch):
                self._now = min(self._now + batch, coming[0][0].arrived if coming else inf) + _TICK_S
                continue
            flops, seconds = serve(batch, [self._cues[frame.index, frame.region] for frame in batch.frames])
            seconds = seconds if self._timed else 0
            self._now += seconds
            coming = self._admit(coming, shots)
            self._scheduler.done(batch, flops, seconds)

    def _admit(self, coming: Cued | None, shots: Iterator[Cued]) -> Cued | None:
        """Queue the shots whose time has come, and return the next one."""
        while coming and coming[0][0].arrived <= self._now:
            self._scheduler.offer(_FEED, [frame for frame, _ in coming])
            cues = self._cues | {(frame.index, frame.region): cue for frame, cue in coming}
            self._cues = {(key := (frame.index, frame.region)): cues[key] for frame in self._queue.frames}
            coming = next(shots, None)
        return coming
