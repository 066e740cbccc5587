"""Weighted self-training, tied to the source by an average or by a Kalman filter."""

import torch
from torch import Tensor

from ottad.adapt import augment, refine
from ottad.adapt.adapter import Adapter, Cost, Output, Steps
from ottad.adapt.anchors import Kalman
from ottad.adapt.losses import soft_likelihood_ratio, symmetric_cross_entropy
from ottad.adapt.memory import Fifo
from ottad.adapt.selection import RunningMean, diverse_and_certain
from ottad.config.schema import Switch

_FEWEST = 8  # frames that can be ranked against each other; smaller batches are saved up


class Roid(Adapter):
    """Learn from diverse, certain frames, with `consistency` across a view, and output with the batch's `prior`."""

    paper = "Marsden et al. 2024"
    refines = ("the class prior",)
    consistency: Switch = True
    prior: Switch = True

    def setup(self) -> None:
        classes = self.model.classes
        self.mean = RunningMean(value=torch.full((classes,), 1 / classes, device=self.model.device))
        self.waiting = Fifo(_FEWEST)

    def cost(self, n: int) -> Cost:
        learned = max(n, _FEWEST) * (1 + self.consistency)
        return Cost(n, forward=learned - (n if n >= _FEWEST else 0), backward=learned)

    def step(self, x: Tensor, learn: bool) -> Steps:
        logits = self.logits(x, grad=learn and len(x) >= _FEWEST)
        yield Output(refine.with_batch_prior(logits.detach()) if self.prior else logits)
        if len(x) >= _FEWEST:
            self.learn(x, logits)
            return
        self.waiting.push(x)
        if len(self.waiting) == _FEWEST:
            (x,) = self.waiting.columns
            self.waiting.clear()
            self.learn(x, self.logits(x, grad=True))

    def learn(self, x: Tensor, logits: Tensor) -> None:
        if not (chosen := diverse_and_certain(logits, self.mean)):
            return
        keep, weights = chosen
        loss = soft_likelihood_ratio(logits[keep])
        if self.consistency:
            view = self.logits(augment.strong(x[keep], self.random, soft=True), grad=True)
            loss = loss + symmetric_cross_entropy(logits[keep], view)
        if self.descend((weights * loss).sum() / len(x), len(x)):
            self.mean.add(logits.softmax(1).mean(0))
            self.tie()

    def tie(self) -> None:
        self.student.move_toward(self.student.source, 0.01)


class Cmf(Roid):
    """ROID with a Kalman filter on the weights in place of the pull toward the source."""

    paper = "Lee and Chang 2024"

    def setup(self) -> None:
        super().setup()
        self.kalman = Kalman(self.student)

    def tie(self) -> None:
        self.kalman.filter(self.student)
