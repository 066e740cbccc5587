"""Batches that shrink when memory is short, and grow again when it may no longer be."""

import time
from collections.abc import Callable
from dataclasses import replace

from ottad.budget.planner import Fit, Planner
from ottad.budget.scheduler import Batch
from ottad.config.feeds import Setup

_FIRST_WAIT_S, _LONGEST_WAIT_S = 5.0, 600.0


class Room:
    """`changed` is called with an event's kind and reason, once `fit` has new plans."""

    def __init__(self, planner: Planner, fit: Fit, changed: Callable[[str, str], None]) -> None:
        self._planner, self._changed = planner, changed
        self.fit = self._planned = fit
        self._wait_s, self._retry_at = _FIRST_WAIT_S, 0.0

    def ran_out(self, setup: Setup, batch: Batch) -> None:
        plan, half = self.fit.plans[setup], len(batch.frames) // 2
        size = plan.batch if batch.learn else max(half, 1)
        smaller = replace(plan, batch=size, update_batch=min(half, plan.update_batch))
        self._shrink(replace(self.fit, plans=self.fit.plans | {setup: smaller}), "the device ran out of memory")

    def review(self, resting_bytes: float) -> None:
        """What is in use between batches can outgrow the plan's estimate, with a 4K decoder for one."""
        if resting_bytes > self.fit.resting_bytes:
            self._shrink(self._planner.shrunk(self.fit, resting_bytes), "more memory is in use than was planned")
        elif self.fit.plans != self._planned.plans and time.monotonic() >= self._retry_at:
            self._wait_s = min(2 * self._wait_s, _LONGEST_WAIT_S)
            self._retry_at = time.monotonic() + self._wait_s
            roomier = self._planner.shrunk(self._planned, max(resting_bytes, self._planned.resting_bytes))
            self._adopt(roomier, "grown", "there may be room again")

    def _shrink(self, fit: Fit, reason: str) -> None:
        if fit.plans != self.fit.plans:
            if time.monotonic() > self._retry_at + _LONGEST_WAIT_S:
                self._wait_s = _FIRST_WAIT_S
            self._retry_at = time.monotonic() + self._wait_s
        self._adopt(fit, "shrunk", reason)

    def _adopt(self, fit: Fit, kind: str, reason: str) -> None:
        changed, self.fit = [plan for setup, plan in fit.plans.items() if plan != self.fit.plans[setup]], fit
        for plan in changed:
            self._changed(kind, f"{reason}: batches are now {plan.batch}, and updates {plan.update_batch}")
