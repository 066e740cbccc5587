"""Fitting what each model and method needs into the budgets."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ottad.budget.queues import Plan, Queue
from ottad.budget.scheduler import WINDOW_S
from ottad.config import uris
from ottad.config.feeds import Feed, Setup, feeds_of
from ottad.config.schema import BudgetConfig, Config
from ottad.errors import OttadError, UsageError

_DECODER_BYTES = 110e6  # a process with Python, OpenCV and a 1080p decoder
_SPARE_BYTES = 40e6  # for sockets, threads, kernels compiled for other batch sizes, and the heap's holes
_SHOTS_UNDER_WAY = 4  # cut, joined, sent, and received
_MARGIN = 1.15
_LEAN_BATCH = 4  # a CPU is about as fast at this as at 16, in a quarter of the memory


@dataclass(frozen=True)
class Needs:
    """Of one model, method and calibration, as measured on this device. Bytes are for one frame, but the state's."""

    flops: Callable[[int, bool], float]
    guard_flops: float
    seconds_per_flop: float
    pixel_bytes: int
    pass_bytes: float
    graph_bytes: float
    frames_in_graph: Callable[[int], float]
    state_bytes: float
    keeps_ratio: bool
    gains_from_large_batches: bool
    launch_s: float = 0.0
    probes_all: bool = False

    def working_bytes(self, frames: int, learn: bool) -> float:
        in_graph = self.frames_in_graph(frames) if learn else 0
        return _MARGIN * (max(frames, in_graph) * self.pass_bytes + in_graph * self.graph_bytes)

    def plan(self, batch: int, budget: BudgetConfig) -> Plan:
        large = self.gains_from_large_batches or "max_batch" in budget.model_fields_set
        costs = self.flops, self.guard_flops, self.seconds_per_flop
        return Plan(batch, batch, *costs, None if large else _LEAN_BATCH, self.launch_s, self.probes_all)


class Memory(NamedTuple):
    """In bytes, once the models are loaded."""

    used: float
    available: float


@dataclass(frozen=True)
class Fit:
    plans: dict[Setup, Plan]
    limit_bytes: float
    resting_bytes: float
    peak_bytes: float


class Planner:
    """One batch runs at a time, so the feeds share their working memory."""

    def __init__(self, needs: Mapping[Setup, Needs], memory: Memory) -> None:
        self.needs, self._memory = needs, memory

    def fit(self, config: Config) -> Fit:
        """A budget must allow one frame with an update: a method that can never adapt isn't what was asked for."""
        budget, feeds = config.budget, feeds_of(config)
        needs = {feed.setup: self.needs[feed.setup] for feed in feeds}
        fixed = self._fixed_bytes(feeds)

        def peak(batch: int) -> float:
            working = max(max(each.working_bytes(batch, False), each.working_bytes(1, True)) for each in needs.values())
            return fixed + self._queue_bytes(feeds, batch) + working

        _check_least(budget, [*needs.values()], peak(1))
        if self._memory.available < peak(1):
            raise OttadError(  # not a usage error: other programs may give memory back
                f"the system or its cgroup leaves {self._memory.available / 1e6:.0f} MB for `budget.memory_mb`; "
                f"the least that works is {peak(1) / 1e6:.0f}"
            )
        limit = min((budget.memory_mb or math.inf) * 1e6, self._memory.available)
        batch = next(size for size in range(budget.max_batch, 0, -1) if peak(size) <= limit)
        plans = {setup: each.plan(batch, budget) for setup, each in needs.items()}
        return self.shrunk(Fit(plans, limit, 0, 0), fixed + self._queue_bytes(feeds, batch))

    def shrunk(self, fit: Fit, resting_bytes: float) -> Fit:
        """`fit`, with batches small enough to run on top of `resting_bytes`."""
        plans, working, room = {}, 0.0, fit.limit_bytes - resting_bytes
        for setup, plan in fit.plans.items():
            needs = self.needs[setup]
            batch = max(1, _largest(needs, plan.batch, room, learn=False))
            update_batch = _largest(needs, min(batch, plan.update_batch), room, learn=True)
            working = max(
                working, needs.working_bytes(batch, False), needs.working_bytes(update_batch, update_batch > 0)
            )
            plans[setup] = replace(plan, batch=batch, update_batch=update_batch)
        return Fit(plans, fit.limit_bytes, resting_bytes, resting_bytes + working)

    def _fixed_bytes(self, feeds: list[Feed]) -> float:
        """Between batches, but for the queues."""
        places = {feed.source.name: feed.source.uri for feed in feeds}.values()
        decoders = sum(uris.is_live(uri) or not Path(uri).is_dir() for uri in places)
        states = {feed.state_name: self.needs[feed.setup].state_bytes for feed in feeds}
        shots = sum(_SHOTS_UNDER_WAY * len(feed.boxes) * self.needs[feed.setup].pixel_bytes for feed in feeds)
        return self._memory.used + _SPARE_BYTES + decoders * _DECODER_BYTES + sum(states.values()) + shots

    def _queue_bytes(self, feeds: list[Feed], batch: int) -> int:
        return sum(2 * max(batch, len(feed.boxes)) * self.needs[feed.setup].pixel_bytes for feed in feeds)


def _largest(needs: Needs, most: int, room_bytes: float, *, learn: bool) -> int:
    return next((size for size in range(most, 0, -1) if needs.working_bytes(size, learn) <= room_bytes), 0)


def _check_least(budget: BudgetConfig, needs: list[Needs], least_bytes: float) -> None:
    """Start-up's memory and timing vary a little, so the advice leaves a margin that the test doesn't ask for."""
    least = {
        "memory_mb": (least_bytes / 1e6, 1.01),
        "gflops_per_s": (max(each.plan(1, budget).reserved_flops(1, True) for each in needs) / WINDOW_S / 1e9, 1.0),
        "latency_ms": (1000 * max(Queue(each.plan(1, budget), live=True).seconds(1, False) for each in needs), 1.5),
    }
    for key, (needed, margin) in least.items():
        if (getattr(budget, key) or math.inf) < needed:
            advice = math.ceil(needed * margin * 100) / 100 if needed < 10 else math.ceil(needed * margin)
            raise UsageError(f"`budget.{key}` is too low for even one frame; the least that works is {advice}")
