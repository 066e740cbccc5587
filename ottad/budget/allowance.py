"""How many FLOPs a source's method and watchdog may still spend."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

ADVANCE_FRAMES = 256
"""The extra share of this many frames is lent at the start, so that a start in fog is diagnosed at once."""
_SAVINGS_FRAMES = 1024
_PROBE_SHARE = 1 / 8  # of the extra compute, for the watchdog's routine probes
_LEAST_EXTRA = 0.01  # so that even a ratio of 1 asks for a probe now and then


class Ceiling(NamedTuple):
    """The most FLOPs for one batch: in all, before it is answered, and after that."""

    total: float = math.inf
    answering: float = math.inf
    learning: float = math.inf


UNLIMITED = Ceiling()


class Meter(Protocol):
    """A model, as far as its FLOPs go."""

    flops: int

    @property
    def forward_flops(self) -> int: ...


class Allowance:
    """Keeps the total under a ratio of plain inference, and each batch under the scheduler's ceiling.

    It belongs to the engine, not to the method, so that a rollback doesn't refill it.
    """

    def __init__(self, model: Meter) -> None:
        self._model, self._extra = model, math.inf
        self._balance = math.inf  # in forward passes of one frame
        self._ceiling = self._in_time = self._afterwards = math.inf
        self._mark = model.flops
        self.frames = self.flops = 0
        self._reserved = 0

    def set_ratio(self, ratio: float) -> None:
        if ratio - 1 != self._extra:
            self._extra = ratio - 1
            self._balance = min(self._balance, self._extra * ADVANCE_FRAMES)

    @property
    def frames_per_probe(self) -> float:
        return 1 / (_PROBE_SHARE * max(self._extra, _LEAST_EXTRA))

    @contextmanager
    def reserving(self, passes: int) -> Iterator[None]:
        """Keep back what the engine may need itself."""
        self._reserved += passes
        try:
            yield
        finally:
            self._reserved -= passes

    def open(self, frames: int, ceiling: Ceiling) -> None:
        earning = max(0, min(frames, self.frames + frames - ADVANCE_FRAMES))
        self.frames += frames
        earned = earning * self._extra if earning else 0
        self._balance = min(self._balance, self._extra * _SAVINGS_FRAMES) + frames + earned
        self._ceiling, self._in_time, self._afterwards = (flops / self._model.forward_flops for flops in ceiling)
        self._mark = self._model.flops

    def passes(self, keep: float = 0, *, afterwards: bool = False) -> float:
        """What is left for this batch, in forward passes of one frame, if `keep` are saved for later.

        `afterwards` is for work that will be done once the batch has been answered.
        """
        spent = (self._model.flops - self._mark) / self._model.forward_flops
        in_time = self._in_time + self._afterwards if afterwards else self._in_time
        return min(self._balance - keep, self._ceiling, in_time) - spent - self._reserved

    def settle(self) -> None:
        """Other sources share the model's counter, so spending is booked before they run."""
        flops, self._mark = self._model.flops - self._mark, self._model.flops
        self.flops += flops
        self._balance -= flops / self._model.forward_flops
        self._ceiling -= flops / self._model.forward_flops
        self._in_time, self._afterwards = self._afterwards, 0

    @property
    def borrowing(self) -> bool:
        return 0 < self.frames < ADVANCE_FRAMES

    @property
    def ratio_so_far(self) -> float:
        return self.flops / (self.frames * self._model.forward_flops) if self.frames else 0.0
