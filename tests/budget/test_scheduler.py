"""The scheduler in simulated time."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ottad.budget.queues import Plan
from ottad.budget.scheduler import Batch, Scheduler
from ottad.budget.timing import Timing
from ottad.config.schema import BudgetConfig
from ottad.types import Frame

FRAME_FLOPS, FRAME_S = 1e9, 0.01


class World:
    """A machine that does 100 frames a second, or half that with updates. A rate of 0 is an endless file."""

    def __init__(self, rates, update_batch=None, views=1, **budget):
        self.now, self.budget, self.batches, self.latencies = 0.0, BudgetConfig(**budget), [], []
        size = self.budget.max_batch
        plan = Plan(
            size,
            update_batch or size,
            lambda n, learn: n * FRAME_FLOPS * (1 + learn),
            FRAME_FLOPS,
            FRAME_S / FRAME_FLOPS,
        )
        self.scheduler = Scheduler(self.budget, lambda: self.now)
        self.rates = {str(number): rate for number, rate in enumerate(rates)}
        self.regions = [f"r{number}" for number in range(views)]
        self.offered = dict.fromkeys(self.rates, 0)
        for name, rate in self.rates.items():
            self.scheduler.add(name, plan, live=rate > 0, views=views)

    def arrive(self):
        for name, rate in self.rates.items():
            while (at := self.offered[name] / rate if rate else self.now) <= self.now:
                shot = [Frame(None, name, self.offered[name], arrived=at, region=region) for region in self.regions]
                if not self.scheduler.offer(name, shot):
                    break
                self.offered[name] += 1

    def run(self, seconds):
        while self.now < seconds:
            self.arrive()
            batch = self.scheduler.take()
            if not isinstance(batch, Batch):
                self.now += min(batch, 0.01) + 1e-9
                continue
            count = len(batch.frames)
            if self.rates[batch.feed]:
                self.latencies.append(self.now + count * FRAME_S - batch.frames[0].arrived)
            self.scheduler.published(batch)
            self.now += (took := count * FRAME_S * (1 + batch.learn))
            self.arrive()
            self.scheduler.done(batch, flops := count * FRAME_FLOPS * (1 + batch.learn), took)
            self.batches.append((self.now, flops, batch))
        return self

    def busiest_gflops(self):
        at, flops = np.array([(at, flops) for at, flops, _ in self.batches]).T
        return max(flops[(at > end - 10 + 1e-6) & (at <= end)].sum() for end in at) / 1e10

    def learned_share(self, since=0):
        return np.mean([batch.learn for at, _, batch in self.batches if at > since])

    @property
    def queues(self):
        return list(self.scheduler.queues.values())


def test_a_batch_closes_when_it_is_full_or_has_waited():
    world = World([1], max_batch=3, max_wait_ms=50)
    world.arrive()
    assert world.scheduler.take() == pytest.approx(0.05)
    world.now = 0.05
    assert len(world.scheduler.take().frames) == 1
    assert world.scheduler.take() == math.inf
    assert {len(batch.frames) for *_, batch in World([0], max_batch=3).run(1).batches} == {3}


def test_updates_go_before_frames_do():
    easy, busy, swamped = (World([rate]).run(30) for rate in (30, 80, 300))
    assert easy.learned_share() == 1 and 0 < busy.learned_share() < 1 and swamped.learned_share(since=1) == 0
    assert not easy.queues[0].drops and not busy.queues[0].drops and swamped.queues[0].drops["overload"]


def test_overload_is_shared_fairly_and_latency_stays_flat():
    world = World([30, 40, 50, 60, 70, 80, 80, 90]).run(120)
    served = [queue.published for queue in world.queues]
    assert max(served) < 1.05 * min(served) and sum(served) > 0.95 * 120 / FRAME_S
    assert max(world.latencies[-100:]) < 1.05 * max(world.latencies[20:120])


@pytest.mark.parametrize("rate", [0, 100])
@pytest.mark.parametrize("gflops", [2, 20])
def test_a_flop_budget_is_used_under_load(rate, gflops):
    world = World([rate], gflops_per_s=gflops).run(60)
    assert sum(flops for at, flops, _ in world.batches if at > 20) / 40e9 > 0.8 * gflops
    assert bool(world.queues[0].drops["gflops"]) == bool(rate)


def test_spare_flops_pay_for_some_updates_without_a_drop():
    world = World([10], gflops_per_s=15).run(60)
    assert 0.2 < world.learned_share() < 0.6 and not world.queues[0].drops


def test_updates_shrink_to_their_own_memory_limit():
    assert {len(batch.frames) for *_, batch in World([0], update_batch=5).run(2).batches} == {5}


@pytest.mark.parametrize("budget", [{}, {"latency_ms": 300}, {"gflops_per_s": 30}])
@pytest.mark.parametrize(("views", "rate"), [(3, 60), (40, 5), (40, 20), (32, 6.25)])
def test_drops_fall_on_every_region_alike(views, rate, budget):
    world = World([rate], views=views, **budget).run(60)
    served = Counter(frame.region for *_, batch in world.batches for frame in batch.frames)
    assert world.queues[0].drops and len(served) == views and min(served.values()) > 0.8 * max(served.values())


def test_regions_are_batched_together_and_learned_from_in_spare_time():
    world = World([1], views=40).run(30)
    assert [len(batch.frames) for *_, batch in world.batches[:3]] == [16, 16, 8]
    assert world.learned_share() == 1 and not world.queues[0].drops


@settings(max_examples=40)
@given(
    rates=st.lists(st.sampled_from([0, 1, 7, 30, 150]), min_size=1, max_size=4),
    views=st.sampled_from([1, 1, 3, 40]),
    max_batch=st.integers(1, 40),
    max_wait_ms=st.sampled_from([0, 50, 900]),
    gflops_per_s=st.none() | st.floats(0.4, 120),
    latency_ms=st.none() | st.floats(60, 900),
)
def test_every_limit_holds_and_every_frame_is_accounted_for(rates, **budget):
    world = World(rates, **budget).run(22)
    assert world.busiest_gflops() <= (budget["gflops_per_s"] or math.inf) * 1.0001
    assert max(world.latencies, default=0) <= (budget["latency_ms"] or math.inf) / 1000 + FRAME_S
    assert max(len(batch.frames) for *_, batch in world.batches) <= budget["max_batch"]
    for name, queue in world.scheduler.queues.items():
        assert queue.read == queue.published + queue.drops.total() + len(queue.frames)
        assert len(queue.frames) < 2 * (budget["max_batch"] + budget["views"]) and (queue.live or not queue.drops)
        served = [frame for *_, batch in world.batches if batch.feed == name for frame in batch.frames]
        for region in world.regions:
            indexes = [frame.index for frame in served if frame.region == region]
            assert indexes == sorted(set(indexes))


def test_a_repeat_of_a_dropped_frame_is_answered_afresh():
    world = World([1], max_batch=2, max_wait_ms=0)
    for served in (["ok", "frozen"], ["frozen", "frozen"]):
        for health in [served[0], "frozen", "frozen", "frozen"]:
            world.scheduler.offer("0", [Frame(None, health=health)])
        assert [frame.health for frame in world.scheduler.take().frames] == served


@pytest.mark.parametrize("budget", [{}, {"gflops_per_s": 40}])
def test_a_slow_camera_learns_beside_one_that_asks_too_much(budget):
    world = World([300, 2], **budget).run(30)
    learned = Counter(batch.feed for at, _, batch in world.batches if batch.learn and at > 2)
    assert learned["0"] == 0 and learned["1"] > 20 and not world.queues[1].drops


def test_passes_that_a_method_may_add_stay_inside_the_latency_bound():
    for _, _, batch in World([2], latency_ms=200).run(5).batches[2:]:
        answering_s, learning_s = (FRAME_S * flops / FRAME_FLOPS for flops in batch.ceiling[1:])
        assert 0.08 < answering_s < 0.2 - 0.05 and 0.3 < learning_s < 0.5 + 0.2 - 0.05


@given(st.floats(0, 0.05), st.floats(1e-13, 1e-10))
def test_a_fixed_cost_for_each_launch_is_learned(launch_s, seconds_per_flop):
    timing = Timing(0, 1e-11)
    for frames in [1, 4, 1, 16, 2] * 30:
        timing.observe(frames * 1e9, launch_s + frames * 1e9 * seconds_per_flop)
    for frames in (1, 16):
        assert timing.seconds(frames * 1e9) == pytest.approx(launch_s + frames * 1e9 * seconds_per_flop, rel=0.05)
