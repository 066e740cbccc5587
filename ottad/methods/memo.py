"""Marginal entropy minimisation with one test point."""

import torch
from torch import Tensor

from ottad.adapt import augment
from ottad.adapt.adapter import Adapter, Cost, Output, Steps
from ottad.adapt.losses import marginal_entropy
from ottad.config.schema import Count
from ottad.model.norms import Statistics


class Memo(Adapter):
    """For each frame alone: make `views` augmented views agree, predict, and forget."""

    paper = "Zhang et al. 2022"
    trains = "all"
    optimizer, lr_batch = "plain-sgd", None
    statistics = Statistics(mix=1 / 17)
    views: Count = 64

    def cost(self, n: int) -> Cost:
        return Cost(n, forward=n * self.views, backward=n * self.views, graph=self.views)

    def step(self, x: Tensor, learn: bool) -> Steps:
        yield Output(torch.cat([self.answer(frame, learn) for frame in x.split(1)]))

    def answer(self, frame: Tensor, learn: bool) -> Tensor:
        if learn:
            self.descend(marginal_entropy(self.logits(augment.augmix(frame, self.views, self.random), grad=True)), 1)
        logits = self.logits(frame)
        self.restart()
        return logits
