"""Which frames run next, how many, and whether they may be learned from."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ottad.budget.allowance import UNLIMITED, Ceiling
from ottad.budget.queues import Plan, Queue
from ottad.config.schema import BudgetConfig
from ottad.types import Frame

WINDOW_S = 10.0
_PACE = 0.95  # of the FLOP rate; the rest of each window is for passes that methods run only if they can
_CALM_S = 2.0  # after a drop, updates stay off this long
_MOST_SAVED_S, _NEARLY_ALL_SAVED_S = 1.0, 0.9  # of unused time, which is what pays for updates on live sources
_LATENESS_MARGIN = 1.2
_FULL_LOAD = 0.9


@dataclass(frozen=True)
class Batch:
    feed: str
    frames: list[Frame]
    learn: bool
    ceiling: Ceiling = UNLIMITED


class Scheduler:
    """Under pressure it gives up updates, then the oldest live frames. Feeds take turns. Files only wait."""

    def __init__(self, budget: BudgetConfig, clock: Callable[[], float]) -> None:
        self.queues: dict[str, Queue] = {}
        self._clock = clock
        self._turns: deque[str] = deque()
        self._spent: deque[tuple[float, float]] = deque()
        self._window_flops = 0.0
        self._paid_until = -math.inf
        self.set_budget(budget)

    def set_budget(self, budget: BudgetConfig) -> None:
        self._rate = (budget.gflops_per_s or math.inf) * 1e9
        self._bound_s = (budget.latency_ms or math.inf) / 1000
        self._wait_s = min(budget.max_wait_ms / 1000, self._bound_s / 4)

    def add(self, feed: str, plan: Plan, *, live: bool, views: int = 1) -> None:
        """A feed that is here already keeps its frames and counts."""
        queue = self.queues.setdefault(feed, Queue(plan, live))
        queue.plan, queue.live, queue.views, queue.ended = plan.for_views(views), live, views, False
        if feed not in self._turns:
            self._turns.append(feed)

    def remove(self, feed: str) -> None:
        self._turns.remove(feed)
        del self.queues[feed]

    def offer(self, feed: str, shot: Sequence[Frame]) -> bool:
        """False if a file's queue is full, and its reader should wait."""
        queue = self.queues[feed]
        if queue.full:
            return False
        queue.push(shot)
        while queue.live and len(queue.frames) > queue.capacity:
            self._drop(queue, "overload")
        return True

    def published(self, batch: Batch) -> None:
        self.queues[batch.feed].published += len(batch.frames)

    def put_back(self, batch: Batch) -> None:
        self.queues[batch.feed].frames.extendleft(reversed(batch.frames))

    def abandon(self, reason: str, feeds: Sequence[str] = ()) -> None:
        """The frames of these feeds, or of all."""
        for queue in [self.queues[feed] for feed in feeds or self.queues]:
            while queue.frames:
                self._drop(queue, reason)

    def take(self, *, may_learn: bool = True) -> Batch | float:
        """The next batch, or how many seconds to wait if nothing else happens."""
        now = self._clock()
        room = self._rate * WINDOW_S - self.gflops_per_s() * 1e9 * WINDOW_S
        wait = math.inf
        for feed in self._turns:
            queue = self.queues[feed]
            self._drop_late(queue, now)
            if not queue.frames:
                continue
            learn = may_learn and self._may_learn(queue, now)
            size = self.largest(queue.plan, queue.seconds if queue.live else None, learn=learn)
            filling = len(queue.frames) < size and not queue.ended
            if filling and (remaining := queue.frames[0].arrived + self._wait_s - now) > 0:
                wait = min(wait, remaining)
                continue
            size = min(size, len(queue.frames))
            if self._paid_until > now:
                return self._paid_until - now
            while size > 1 and queue.plan.reserved_flops(size, learn) > room:
                size -= 1
            if queue.plan.reserved_flops(size, learn) > room and self._spent:
                return max(self._spent[0][0] + WINDOW_S - now, 1e-3)
            self._turns.remove(feed)
            self._turns.append(feed)
            frames = queue.pop(size)
            return Batch(feed, frames, learn, Ceiling(room, *self._flops_in_time(queue, frames, now)))
        return wait

    def _flops_in_time(self, queue: Queue, frames: list[Frame], now: float) -> tuple[float, float]:
        """What makes no frame late: before these are answered, and then before the next ones must start."""
        live = self._live()
        if self._bound_s == math.inf or not live:
            return math.inf, math.inf
        next_start = min(self._next_arrival(other, now) + self._bound_s - other.seconds(1, False) for other in live)
        deadline = min(frames[0].arrived + self._bound_s, next_start) if queue.live else next_start
        answering, in_all = (queue.timing.flops_in((end - now) / _LATENESS_MARGIN) for end in (deadline, next_start))
        return answering, max(in_all - queue.plan.likely_flops(len(frames), False), 0)

    def _next_arrival(self, queue: Queue, now: float) -> float:
        if queue.frames:
            return queue.frames[0].arrived
        known = queue.last_arrival is not None and queue.gap_s < math.inf
        return max(now, (queue.last_arrival or 0) + queue.gap_s) if known else now

    def _live(self) -> list[Queue]:
        return [queue for queue in self.queues.values() if queue.live and not queue.ended]

    def done(self, batch: Batch, flops: float, seconds: float) -> None:
        now = self._clock()
        self._spent.append((now, flops))
        self._window_flops += flops
        self._paid_until = max(self._paid_until, now - seconds - _MOST_SAVED_S) + flops / (_PACE * self._rate)
        if flops:
            self.queues[batch.feed].timing.observe(flops, seconds)

    def gflops_per_s(self) -> float:
        """Over the last window."""
        while self._spent and self._spent[0][0] <= self._clock() - WINDOW_S:
            self._window_flops -= self._spent.popleft()[1]
        return self._window_flops / WINDOW_S / 1e9 if self._spent else 0.0

    def largest(self, plan: Plan, seconds: Callable[[int, bool], float] | None, *, learn: bool) -> int:
        """The most frames that fit in memory and in a second's FLOPs. 0: not even one.

        Given how many `seconds` they take, they must also fit in half the latency bound.
        """
        low, high = 0, plan.update_batch if learn else plan.batch
        if not high or (learn and plan.reserved_flops(1, True) > self._rate * WINDOW_S):
            return 0
        # An update's fixed part, such as RoTTA's rehearsal, is no reason to shrink the batch.
        limit = min(self._rate + plan.reserved_flops(1, learn), self._rate * WINDOW_S)
        while low < high:
            size = (low + high + 1) // 2
            quick = seconds is None or seconds(size, learn) <= self._bound_s / 2
            fits = quick and plan.reserved_flops(size, learn) <= limit
            low, high = (size, high) if fits else (low, size - 1)
        return low if learn else max(low, 1)

    def _may_learn(self, queue: Queue, now: float) -> bool:
        """Only if no live frame would be dropped or made late by it, but those of a camera that asks too much."""
        live = self._live()
        size = min(len(queue.frames), self.largest(queue.plan, queue.seconds if live else None, learn=True))
        if not size or not live:
            return size > 0
        price_s, saved_s = queue.plan.flops(size, True) / self._rate, min(now - self._paid_until, _MOST_SAVED_S)
        greedy = self._greedy(live, now) if queue.live else []
        live = [other for other in live if other is queue or not any(other is each for each in greedy)]
        if any(now - other.last_drop < _CALM_S for other in live):
            return False
        if queue.live and not greedy and saved_s < min(price_s, _NEARLY_ALL_SAVED_S):
            return False
        waiting = [(other, len(other.frames) - (size if other is queue else 0)) for other in live]
        seconds = max(queue.seconds(size, True), price_s / _PACE - saved_s)
        seconds += sum(other.seconds(left, False) for other, left in waiting if left)
        for other, left in waiting:
            # The views of a shot that is under way will have been served when the next shot but one arrives.
            shots = left // other.views + seconds / max(other.gap_s, 1e-6)
            if shots > max(other.capacity / other.views, 2 if other.views == 1 else 1):
                return False
            if left and now - other.frames[-left].arrived + seconds > self._bound_s:
                return False
        return True

    def _greedy(self, live: list[Queue], now: float) -> list[Queue]:
        """Those that ask for more than an even share, and would lose frames even if nothing learned."""
        if not any(now - queue.last_drop < _CALM_S for queue in live):
            return []
        loads = [self._load(queue) for queue in live]
        over = [queue for queue, load in zip(live, loads, strict=True) if load > 1 / len(live)]
        return [queue for queue in over if now - queue.last_drop < _CALM_S] if sum(loads) > _FULL_LOAD else []

    def _load(self, queue: Queue) -> float:
        """The share of the device, or of the FLOP budget, that answering all its frames would take."""
        size = queue.plan.batch
        seconds = max(queue.seconds(size, False), queue.plan.likely_flops(size, False) / self._rate)
        return seconds / size * queue.views / max(queue.gap_s, 1e-6)

    def _drop_late(self, queue: Queue, now: float) -> None:
        """The newest frame stays while it isn't late yet, so that one slow batch can't stop all later ones."""
        while queue.live and queue.frames and self._bound_s < math.inf:
            size = min(len(queue.frames), self.largest(queue.plan, queue.seconds, learn=False))
            ahead = _LATENESS_MARGIN * queue.seconds(size, False) if len(queue.frames) > 1 else 0
            if now - queue.frames[0].arrived + ahead <= self._bound_s:
                break
            self._drop(queue, "latency")

    def _drop(self, queue: Queue, reason: str) -> None:
        starved = reason == "overload" and self._paid_until > self._clock()
        queue.drop("gflops" if starved else reason)
        queue.last_drop = self._clock()
