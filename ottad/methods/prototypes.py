"""Classifiers rebuilt from the frozen model's most certain features."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from ottad.adapt.adapter import Adapter, Output, Steps
from ottad.adapt.heads import EnsembleHeads
from ottad.adapt.memory import Supports, nearest
from ottad.config.schema import Count
from ottad.model.norms import STORED


class T3a(Adapter):
    """Classify by each class's prototype, the mean of its `supports` most certain features."""

    paper = "Iwasawa and Matsuo 2021"
    trains, statistics = "none", STORED
    refines = ("the classifier made of prototypes",)
    supports: Count = 20
    unit_length: ClassVar[bool] = True

    def setup(self) -> None:
        self.bank = Supports(*self.plain_head(), self.supports, unit_length=self.unit_length)

    def reserved_bytes(self) -> int:
        return 4 * self.supports * self.model.head()[0].numel()

    def features(self, x: Tensor, learn: bool) -> Tensor:
        frozen = self.model(x)
        if learn:
            self.bank.add(frozen.features, frozen.logits)
        return frozen.features

    def step(self, x: Tensor, learn: bool) -> Steps:
        features = self.features(x, learn)
        self.updates += learn
        yield Output(features @ functional.normalize(self.bank.means()).T)


class Tast(T3a):
    """Answer as a frame's `neighbours` among the supports do, through `heads` small heads that learn to agree."""

    paper = "Jang et al. 2023"
    optimizer, lr, lr_batch = "adam", 1e-3, None
    unit_length = False
    heads: Count = 5
    neighbours: Count = 4

    def setup(self) -> None:
        super().setup()
        self.ensemble = EnsembleHeads(self.bank.features.shape[1], self.heads, self.random, self.model.device)
        self.descent = self.new_descent(self.ensemble.parameters)

    def step(self, x: Tensor, learn: bool) -> Steps:
        features = self.features(x, learn)
        near = nearest(features, functional.normalize(self.bank.features), min(self.neighbours, self.supports))
        means = self.bank.means()
        with torch.no_grad():
            votes = self.ensemble(self.bank.features[near.flatten()], means).unflatten(1, near.shape)
        yield Output(votes.softmax(3).mean((0, 2)).clamp(min=1e-30).log())
        target = functional.one_hot(votes.argmax(3), self.model.classes).float().mean(2)
        own = self.ensemble(features, means).log_softmax(2)
        self.descend(functional.kl_div(own, target, reduction="sum") / target[0].numel(), len(x))
