"""How many FLOPs a source's method and watchdog may still spend."""

import math

from ottad.backends.backbone import Backbone

ADVANCE_FRAMES = 256
"""The extra share of this many frames is lent at the start, so that a start in fog is diagnosed at once."""
_SAVINGS_FRAMES = 1024


class Allowance:
    """Keeps the total under a ratio of plain inference, and each batch under the scheduler's ceiling.

    It belongs to the engine, not to the method, so that a rollback doesn't refill it.
    """

    def __init__(self, model: Backbone) -> None:
        self._model, self._extra = model, math.inf
        self._balance = math.inf  # in forward passes of one frame
        self._ceiling = math.inf
        self._mark = model.flops
        self.frames = self.flops = 0
        self.reserved = 0  # passes that the engine will need itself

    def ration(self, ratio: float) -> None:
        if ratio - 1 != self._extra:
            self._extra = ratio - 1
            self._balance = min(self._balance, self._extra * ADVANCE_FRAMES)

    def open(self, frames: int, ceiling_flops: float) -> None:
        earning = max(0, min(frames, self.frames + frames - ADVANCE_FRAMES))
        self.frames += frames
        self._balance = min(self._balance, self._extra * _SAVINGS_FRAMES) + frames + (earning and earning * self._extra)
        self._ceiling, self._mark = ceiling_flops / self._model.forward_flops, self._model.flops

    def passes(self, keep: float = 0) -> float:
        """What is left for this batch, in forward passes of one frame, if `keep` are saved for later."""
        spent = (self._model.flops - self._mark) / self._model.forward_flops
        return min(self._balance - keep, self._ceiling) - spent - self.reserved

    def settle(self) -> None:
        """Other sources share the model's counter, so spending is booked before they run."""
        flops, self._mark = self._model.flops - self._mark, self._model.flops
        self.flops += flops
        self._balance -= flops / self._model.forward_flops
        self._ceiling -= flops / self._model.forward_flops

    @property
    def ratio_so_far(self) -> float:
        return self.flops / (self.frames * self._model.forward_flops) if self.frames else 0.0
