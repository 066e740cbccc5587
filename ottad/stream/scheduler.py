"""Which frames run next, how many, and whether they may be learned from."""

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ottad.config.schema import BudgetConfig
from ottad.types import Frame

WINDOW_S = 10.0
_PACE = 0.95  # of the FLOP rate; the rest of each window is for passes that methods run only if they can
_CALM_S = 2.0  # after a drop, updates stay off this long


@dataclass(frozen=True)
class Plan:
    """What the model and method need on this device."""

    batch: int  # the most frames that fit in memory
    update_batch: int  # and when learning from them; 0 if none do
    flops: Callable[[int, bool], float]  # the most that n frames need, without and with an update
    guard_flops: float  # one frame through the frozen model, if the watchdog may need that
    seconds_per_flop: float

    def reserved_flops(self, frames: int, learn: bool) -> float:
        """With room for a probe, and for answering the batch again after a rollback."""
        return self.flops(frames, learn) + (frames + 1) * self.guard_flops


@dataclass(frozen=True)
class Batch:
    source: str
    frames: list[Frame]
    learn: bool
    ceiling_flops: float


@dataclass
class Queue:
    live: bool
    frames: deque[Frame] = field(default_factory=deque)
    ended: bool = False
    read: int = 0
    published: int = 0
    drops: Counter[str] = field(default_factory=Counter)
    gap_s: float = math.inf  # between arrivals, smoothed
    last_arrival: float | None = None


class Scheduler:
    """Under pressure it gives up updates, then the oldest live frames. Sources take turns. Files only wait."""

    def __init__(self, budget: BudgetConfig, plan: Plan, clock: Callable[[], float]) -> None:
        self.queues: dict[str, Queue] = {}
        self._clock = clock
        self._turns: deque[str] = deque()
        self._spent: deque[tuple[float, float]] = deque()
        self._window_flops = 0.0
        self._paid_until = self._last_drop = -math.inf
        self.replan(budget, plan)

    def replan(self, budget: BudgetConfig, plan: Plan) -> None:
        self.budget, self.plan = budget, plan
        self._rate = (budget.gflops_per_s or math.inf) * 1e9
        self._bound_s = (budget.latency_ms or math.inf) / 1000
        self._wait_s = min(budget.max_wait_ms / 1000, self._bound_s / 4)
        self._seconds_per_flop = plan.seconds_per_flop

    def add(self, source: str, *, live: bool) -> None:
        queue = self.queues.setdefault(source, Queue(live))
        queue.live, queue.ended = live, False
        if source not in self._turns:
            self._turns.append(source)

    def remove(self, source: str) -> None:
        self._turns.remove(source)
        del self.queues[source]

    def offer(self, frame: Frame) -> bool:
        """False if a file's queue is full, and its reader should wait."""
        queue = self.queues[frame.source]
        if not queue.live and len(queue.frames) >= 2 * self.plan.batch:
            return False
        queue.frames.append(frame)
        queue.read += 1
        if queue.live:
            if queue.last_arrival is not None:
                gap = frame.arrived - queue.last_arrival
                queue.gap_s = gap if queue.gap_s == math.inf else 0.9 * queue.gap_s + 0.1 * gap
            queue.last_arrival = frame.arrived
            while len(queue.frames) > self.plan.batch:
                self._drop(queue, "overload")
        return True

    def published(self, batch: Batch) -> None:
        self.queues[batch.source].published += len(batch.frames)

    def put_back(self, batch: Batch) -> None:
        self.queues[batch.source].frames.extendleft(reversed(batch.frames))

    def abandon(self, reason: str) -> None:
        for queue in self.queues.values():
            while queue.frames:
                self._drop(queue, reason)

    def take(self, *, may_learn: bool = True) -> Batch | float:
        """The next batch, or how many seconds to wait if nothing else happens."""
        now = self._clock()
        room = self._rate * WINDOW_S - self.gflops_per_s() * 1e9 * WINDOW_S
        wait = math.inf
        for source in self._turns:
            queue = self.queues[source]
            self._drop_late(queue, now)
            if not queue.frames:
                continue
            learn = may_learn and self._may_learn(queue, now)
            size = self.largest(learn, live=queue.live)
            filling = len(queue.frames) < size and not queue.ended
            if filling and (remaining := queue.frames[0].arrived + self._wait_s - now) > 0:
                wait = min(wait, remaining)
                continue
            size = min(size, len(queue.frames))
            if self._paid_until > now:
                return self._paid_until - now
            while size > 1 and self.plan.reserved_flops(size, learn) > room:
                size -= 1
            if self.plan.reserved_flops(size, learn) > room and self._spent:
                return max(self._spent[0][0] + WINDOW_S - now, 1e-3)
            self._turns.remove(source)
            self._turns.append(source)
            return Batch(source, [queue.frames.popleft() for _ in range(size)], learn, room)
        return wait

    def done(self, batch: Batch, flops: float, seconds: float) -> None:
        now = self._clock()
        self._spent.append((now, flops))
        self._window_flops += flops
        # Up to a second of unused time is kept, which is what pays for updates on live sources.
        self._paid_until = max(self._paid_until, now - seconds - 1.0) + flops / (_PACE * self._rate)
        if flops:
            self._seconds_per_flop += 0.2 * (seconds / flops - self._seconds_per_flop)

    def gflops_per_s(self) -> float:
        """Over the last window."""
        while self._spent and self._spent[0][0] <= self._clock() - WINDOW_S:
            self._window_flops -= self._spent.popleft()[1]
        return self._window_flops / WINDOW_S / 1e9 if self._spent else 0.0

    def largest(self, learn: bool, *, live: bool) -> int:
        """The most frames that fit in memory, in a second's FLOPs and in half the latency bound. 0: not even one."""
        low, high = 0, self.plan.update_batch if learn else self.plan.batch
        if not high or (learn and self.plan.reserved_flops(1, True) > self._rate * WINDOW_S):
            return 0
        # An update's fixed part, such as RoTTA's rehearsal, is no reason to shrink the batch.
        limit = min(self._rate + self.plan.reserved_flops(1, learn), self._rate * WINDOW_S)
        while low < high:
            size = (low + high + 1) // 2
            quick = not live or self.seconds(size, learn) <= self._bound_s / 2
            fits = quick and self.plan.reserved_flops(size, learn) <= limit
            low, high = (size, high) if fits else (low, size - 1)
        return low if learn else max(low, 1)

    def seconds(self, frames: int, learn: bool) -> float:
        return self.plan.flops(frames, learn) * self._seconds_per_flop

    def _may_learn(self, queue: Queue, now: float) -> bool:
        """Only if no live frame would be dropped or made late by it."""
        live = [other for other in self.queues.values() if other.live and not other.ended]
        size = min(len(queue.frames), self.largest(True, live=bool(live)))
        if not size or not live:
            return size > 0
        seconds = self.seconds(size, True)
        waiting = sum(len(other.frames) for other in live) - size * queue.live
        saved_s = min(now - self._paid_until, 1.0)
        if now - self._last_drop < _CALM_S or (
            queue.live and saved_s < min(self.plan.flops(size, True) / self._rate, 0.9)
        ):
            return False
        seconds = max(seconds, self.plan.flops(size, True) / (_PACE * self._rate) - saved_s)
        seconds += self.seconds(waiting, False) if waiting else 0
        for other in live:
            left = len(other.frames) - size * (other is queue)
            if left + seconds / max(other.gap_s, 1e-6) > max(self.plan.batch, 2):
                return False
            if left and now - other.frames[-left].arrived + seconds > self._bound_s:
                return False
        return True

    def _drop_late(self, queue: Queue, now: float) -> None:
        """The newest frame stays while it isn't late yet, so that one slow batch can't stop all later ones."""
        while queue.live and queue.frames and self._bound_s < math.inf:
            size = min(len(queue.frames), self.largest(False, live=True))
            ahead = 1.2 * self.seconds(size, False) if len(queue.frames) > 1 else 0
            if now - queue.frames[0].arrived + ahead <= self._bound_s:
                break
            self._drop(queue, "latency")

    def _drop(self, queue: Queue, reason: str) -> None:
        queue.frames.popleft()
        starved = reason == "overload" and self._paid_until > self._clock()
        queue.drops["gflops" if starved else reason] += 1
        self._last_drop = self._clock()
