"""Tent with BatchNorm's statistics carried from batch to batch. On other models, each is only its loss."""

import math
from typing import Any

import torch
from torch import Tensor

from ottad.adapt.adapter import Adapter, Output, Steps
from ottad.adapt.losses import entropy
from ottad.adapt.memory import Fifo
from ottad.adapt.renormalisation import Frugal, renormalised
from ottad.adapt.selection import RunningMean, certainty, reliable
from ottad.config.schema import Count, Fraction, NonNegative, Positive, Switch
from ottad.model.moments import Moments, normalised
from ottad.model.norms import Statistics


class Renormalising(Adapter):
    shared = (*Adapter.shared, "statistics", "tracking")
    optimizer = "heavy-ball-sgd"

    def setup(self) -> None:
        self.statistics, self.tracking = Statistics(own=self.normalise), False

    def step(self, x: Tensor, learn: bool) -> Steps:
        self.tracking = learn and bool(x.isfinite().all())
        logits = self.logits(x, grad=learn)
        yield Output(logits)
        if self.tracking:
            self.descend(self.loss(logits), len(x))

    def loss(self, logits: Tensor) -> Tensor:
        return entropy(logits).mean()

    def normalise(self, name: str, layer: Any, x: Tensor) -> Tensor:
        batch = Moments.of_batch(x)
        return renormalised(layer, x, batch, self.moments(name, layer, batch.detached()))

    def moments(self, name: str, layer: Any, batch: Moments) -> Moments:
        """Those to normalise with."""
        raise NotImplementedError

    def keep(self, layer: Any, moments: Moments) -> Moments:
        if self.tracking:
            moments.store(layer)
        return moments


class Delta(Renormalising):
    """Statistics that move at `rate`, and less weight for the classes that are predicted most.

    `reliable_only` is its second form, which also weighs frames as ETA does.
    """

    paper = "Zhao, Chen and Xia 2023"
    rate: Fraction = 0.05
    reliable_only: Switch = False
    started = False

    def setup(self) -> None:
        super().setup()
        self.shares = RunningMean(
            self.rate, torch.ones(self.model.classes, device=self.model.device) / self.model.classes
        )

    def moments(self, name: str, layer: Any, batch: Moments) -> Moments:
        used = Moments(*map(torch.clone, Moments.stored(layer))) if self.started else batch
        deviation = (used.variance + layer.eps).sqrt().lerp((batch.variance + layer.eps).sqrt(), self.rate)
        self.keep(layer, Moments(used.mean.lerp(batch.mean, self.rate), (deviation**2 - layer.eps).clamp(min=0)))
        return used

    def loss(self, logits: Tensor) -> Tensor:
        assert self.shares.value is not None
        weights, self.started = 1 / (self.shares.value[logits.argmax(1)] + 1e-12), True
        self.shares.add(logits.softmax(1).mean(0))
        losses = entropy(logits) * weights / weights.mean()
        return (losses * certainty(logits, 0.5))[reliable(logits, 0.5)].mean() if self.reliable_only else losses.mean()


class GpreBn(Renormalising):
    """Running statistics that move at `rate`, and have `share` of the say beside the source's."""

    paper, approximate = "Yang et al. 2022", True
    refines = ("the mix of running and source statistics",)
    rate: Fraction = 0.1
    share: Fraction = 0.9

    def moments(self, name: str, layer: Any, batch: Moments) -> Moments:
        source = Moments(*(self.model.source[f"{name}.running_{each}"] for each in ("mean", "var")))
        return source.toward(self.keep(layer, Moments.stored(layer).toward(batch, self.rate)), self.share)


class Forgetting(Renormalising):
    def forget(self, layer: Any, batch: Moments) -> tuple[Moments, float]:
        """The further the batch's statistics are from the stored ones, the more of those it replaces."""
        distance = Moments.stored(layer).distance(batch)
        return self.keep(layer, Moments.stored(layer).toward(batch, 1 - (-distance).exp())), float(distance)


class Mecta(Forgetting):
    """Tent in less memory. A layer rests while its statistics move by under `rests_below`, and otherwise keeps no
    input for the `pruned` share of its channels.
    """

    paper = "Hong et al. 2023"
    lr, lr_batch = 1e-4, 16
    rests_below: NonNegative = 0.00125
    pruned: Fraction = 0.7

    def normalise(self, name: str, layer: Any, x: Tensor) -> Tensor:
        batch = Moments.of_batch(x.detach())
        used, distance = self.forget(layer, batch)
        if not (torch.is_grad_enabled() and layer.affine) or -math.expm1(-distance) <= self.rests_below:
            return normalised(layer, x, used, learns=False)
        kept = torch.randperm(x.shape[1], generator=self.random)[int(self.pruned * x.shape[1]) :].to(x.device)
        return Frugal.apply(x, layer.weight, layer.bias, layer, [batch, used], kept)


class Ersk(Forgetting):
    """Tent that restarts when its statistics jump by `deviations` over their last `window` moves."""

    paper, approximate = "Niloy et al. 2023", True
    shared = (*Forgetting.shared, "distances")
    window: Count = 32
    deviations: Positive = 5.0

    def setup(self) -> None:
        super().setup()
        self.recent, self.usual, self.distances = Fifo(self.window), RunningMean(), list[float]()

    def moments(self, name: str, layer: Any, batch: Moments) -> Moments:
        used, distance = self.forget(layer, batch)
        self.distances.append(distance)
        return used

    def step(self, x: Tensor, learn: bool) -> Steps:
        self.tracking, self.distances = learn and bool(x.isfinite().all()), []
        seen = self.student(x, self.statistics, grad=learn, stage_features=not self.model.statistic_names)
        yield Output(seen.logits)
        if self.tracking and self.jumped(seen.stage_features.detach()):
            self.restart()
            self.recent.clear()
        elif self.tracking:
            self.descend(self.loss(seen.logits), len(x))

    def jumped(self, stage_features: Tensor) -> bool:
        """With no BatchNorm, the stages' features stand in."""
        if not self.distances:
            batch = Moments.of_batch(stage_features)
            self.distances = [float(Moments(*self.usual.add(torch.stack(batch))).distance(batch))]
        now, past = stage_features.new_tensor(self.distances).mean(), self.recent.columns
        jumped = len(self.recent) == self.window and bool(now > past[0].mean() + self.deviations * past[0].std())
        self.recent.push(now[None])
        return jumped
