"""Methods with no gradient, which move BatchNorm's statistics or the features' mean."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ottad.adapt import augment
from ottad.adapt.adapter import Adapter, Cost, Output, Steps
from ottad.config.schema import Count, Fraction
from ottad.model.moments import Moments, normalised
from ottad.model.norms import STORED, Statistics


class Dua(Adapter):
    """Move BatchNorm's statistics, ever less, by `views` views of the `first` frames, then of one in `every`."""

    paper = "Mirza et al. 2022"
    trains, statistics, needs_softmax = "none", STORED, False
    views: Count = 64
    first: Count = 80
    every: Count = 64
    frames = 0

    def cost(self, n: int) -> Cost:
        return Cost(n, forward=n * self.views * bool(self.model.statistic_names))

    def step(self, x: Tensor, learn: bool) -> Steps:
        for frame in x.split(1) if learn and self.model.statistic_names else ():
            self.frames += 1
            if self.frames <= self.first or self.frames % self.every == 0:
                moving = Statistics(mix=1, track=0.1 * 0.94**self.frames + 0.005)
                self.student(augment.quarter_turns(frame, self.views, self.random), moving)
                self.updates += 1
        yield Output(self.logits(x), frozen=not self.updates)


class MixNorm(Adapter):
    """BatchNorm uses `mix` of the statistics of each frame and one view of it. The stored ones move at `rate`."""

    paper, approximate = "Hu et al. 2021", True
    trains, statistics, needs_softmax = "none", STORED, False
    refines = ("each frame's own statistics",)
    mix: Fraction = 0.05
    rate: Fraction = 0.001

    def cost(self, n: int) -> Cost:
        return Cost(2 * n if self.model.statistic_names else n)

    def step(self, x: Tensor, learn: bool) -> Steps:
        def normalise(_: str, layer: Any, both: Tensor) -> Tensor:
            pairs = both.reshape(2, len(x), both.shape[1], -1)
            if tracking:
                frames = Moments(*(each.mean(0) for each in reversed(torch.var_mean(pairs[0], 2, correction=0))))
                Moments.stored(layer).toward(frames, 1 - (1 - self.rate) ** len(x)).store(layer)
            local = Moments(*(each.repeat(2, 1) for each in reversed(torch.var_mean(pairs, (0, 3), correction=0))))
            return normalised(layer, both, Moments.stored(layer).toward(local, self.mix))

        if not self.model.statistic_names:
            yield Output(self.model(x).logits, frozen=True)
            return
        self.updates += (tracking := learn and bool(x.isfinite().all()))
        views = augment.resized_crops(x, self.random, 0.08)
        yield Output(self.student(torch.cat([x, views]), Statistics(own=normalise)).logits[: len(x)])


class Neo(Adapter):
    """Take the mean of all features so far out of each. With a `rate`, that mean starts at 0 and moves at it."""

    paper = "Murphy et al. 2025"
    trains, statistics, needs_softmax = "none", STORED, False
    refines = ("the centring of the features",)
    rate: Fraction = 0.0
    frames = 0

    def setup(self) -> None:
        self.centre = torch.zeros_like(self.plain_head()[0][0])

    def step(self, x: Tensor, learn: bool) -> Steps:
        features = self.model(x).features
        if learn and len(finite := features[features.isfinite().all(1)]):
            self.frames, self.updates = self.frames + len(finite), self.updates + 1
            self.centre = self.centre.lerp(finite.mean(0), self.rate or len(finite) / self.frames)
        yield Output(functional.linear(features - self.centre, *self.model.head()))
