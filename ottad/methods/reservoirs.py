"""Methods that answer with stored statistics, and learn now and then from a store whose classes are even."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ottad.adapt.adapter import Cost, Output, Steps
from ottad.adapt.losses import entropy
from ottad.adapt.memory import Reservoir
from ottad.adapt.rehearsing import FromStore
from ottad.config.schema import Fraction, Positive, Switch
from ottad.model.moments import Moments, normalised
from ottad.model.norms import STORED, Statistics


class Storing(FromStore):
    """The store keeps classes even, and each pass over it moves BatchNorm's statistics by `track`."""

    track: Fraction = 0.01
    passes = 1

    def setup(self) -> None:
        self.store = Reservoir(self.memory, self.model.classes)

    def cost(self, n: int) -> Cost:
        trained = self.most_rehearsed(n) * self.passes
        return Cost(n, trained, trained, graph=self.memory)

    def step(self, x: Tensor, learn: bool) -> Steps:
        logits = self.student(x, self.normalising(STORED)).logits
        yield Output(logits)
        for frame, score, label in zip(x, *(each.tolist() for each in logits.softmax(1).max(1)), strict=True):
            self.offer(frame, score, label)
            if self.is_due() and self.store.frames:
                self.rehearse(self.store.images())

    def normalising(self, statistics: Statistics) -> Statistics:
        return statistics

    def loss(self, x: Tensor) -> Tensor:
        return entropy(self.student(x, self.normalising(Statistics(1, self.track)), grad=True).logits).mean()

    def offer(self, frame: Tensor, score: float, label: int) -> None:
        if score > 0:  # a NaN isn't
            self.store.offer(frame, label, self.random, always=False)

    def rehearse(self, x: Tensor) -> None:
        self.descend(self.loss(x), len(x))


class Note(Storing):
    """`instance_aware` corrects BatchNorm for each frame. Its authors' models were trained with that layer."""

    paper = "Gong et al. 2022"
    lr = 1e-4
    instance_aware: Switch = False

    def normalising(self, statistics: Statistics) -> Statistics:
        def normalise(_: str, layer: Any, x: Tensor) -> Tensor:
            usual, places = Moments.of_batch(x) if statistics.mix else Moments.stored(layer), x[0, 0].numel()
            Moments.stored(layer).toward(usual.detached(), statistics.track).store(layer)
            if places == 1:
                return normalised(layer, x, usual)
            variance, mean = torch.var_mean(x.flatten(2), 2)
            mean = _unless_by_chance(mean, usual.mean, ((usual.variance + layer.eps) / places).sqrt())
            variance = _unless_by_chance(variance, usual.variance, usual.variance * (2 / (places - 1)) ** 0.5)
            return normalised(layer, x, Moments(mean, variance.clamp(min=0)))

        return Statistics(own=normalise) if self.instance_aware else statistics


def _unless_by_chance(own: Tensor, usual: Tensor, error: Tensor) -> Tensor:
    """A frame's own value counts only as far as it is over four standard errors from the usual one."""
    return usual + (own - usual).sign() * functional.relu((own - usual).abs() - 4 * error)


class Sotta(Storing):
    """Store only frames whose top score reaches `least`, and seek minima that are flat within `radius`."""

    paper = "Gong et al. 2023"
    trains, lr, track, passes = "low", 1e-3, 0.2, 2
    least: Fraction = 0.33
    radius: Positive = 0.05

    def offer(self, frame: Tensor, score: float, label: int) -> None:
        if score >= self.least:
            self.store.offer(frame, label, self.random, always=True)

    def rehearse(self, x: Tensor) -> None:
        if self.descent.gradients(self.loss(x)):
            with self.descent.uphill(self.radius):
                sound = self.descent.gradients(self.loss(x))
            self.updates += sound and self.descent.step(len(x))
