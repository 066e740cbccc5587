"""Methods that differ from Tent in what they take for a frame's label."""

import torch
from torch import Tensor
from torch.nn import functional

from ottad.adapt import augment
from ottad.adapt.adapter import Adapter, Cost, Output, Steps
from ottad.adapt.anchors import restore_at_random
from ottad.adapt.losses import cross_entropy, entropy, mean_prediction, sameness
from ottad.adapt.memory import Fifo, Supports, nearest
from ottad.config.schema import Count, Fraction, NonNegative
from ottad.model.norms import STORED


class Ttc(Adapter):
    """Minimise the entropy of the mean over a frame and its mirror image, in steps of `accumulate` frames."""

    paper, approximate = "Lin et al. 2023", True
    refines = ("the mean with the mirror image",)
    accumulate: Count = 64

    def cost(self, n: int) -> Cost:
        return Cost(2 * n, backward=n)

    def step(self, x: Tensor, learn: bool) -> Steps:
        logits = mean_prediction(torch.stack([self.logits(x, grad=learn), self.logits(x.flip(3))]))
        yield Output(logits)
        weights = entropy(logits.detach()).clamp(min=1e-6).rsqrt()
        self.updates += self.descent.gather((weights / weights.mean()) @ entropy(logits), len(x), self.accumulate)


class Ecl(Adapter):
    """Learn what a frame is not: classes scored under their own `quantile` of the last `memory` frames."""

    paper, approximate = "Han et al. 2023", True
    quantile: Fraction = 0.75
    memory: Count = 200

    def setup(self) -> None:
        self.recent = Fifo(self.memory)

    def step(self, x: Tensor, learn: bool) -> Steps:
        logits = self.logits(x, grad=learn)
        yield Output(logits)
        if logits.isfinite().all():
            self.recent.push(p := logits.softmax(1))
            bars = self.recent.columns[0].quantile(self.quantile, dim=0) + 1e-12
            others = p.scatter(1, p.argmax(1, keepdim=True), 0)
            self.descend(-((1 - p.detach() / bars).relu() * torch.log1p(-others)).sum(1).mean(), len(x))


class Musla(Adapter):
    """Step the norm layers on sure and varied answers, then the classifier on its own labels, with `smoothing`."""

    paper, approximate = "Kingetsu et al. 2022", True
    refines = ("the tuned classifier",)
    smoothing: Fraction = 0.1

    def setup(self) -> None:
        weight, bias = (each.clone().requires_grad_() for each in self.plain_head())
        self.head = {"weight": weight, "bias": bias}
        self.head_descent = self.new_descent([*self.head.values()])

    def cost(self, n: int) -> Cost:
        return Cost(n, forward=n, backward=n)

    def classify(self, x: Tensor, grad: bool) -> Tensor:
        return functional.linear(self.student(x, self.statistics, grad=grad).features, **self.head)

    def step(self, x: Tensor, learn: bool) -> Steps:
        if learn:
            logits = self.classify(x, grad=True)
            self.descend(entropy(logits).mean() + sameness(logits, logits.argmax(1)), len(x))
        logits = self.classify(x, grad=False)
        yield Output(logits)
        loss = functional.cross_entropy(logits, logits.argmax(1), label_smoothing=self.smoothing)
        if self.head_descent.gradients(loss):
            self.head_descent.step(len(x))


class Tsd(Adapter):
    """Distil the answers into prototypes of `supports` features a class. `cohesion` draws them to `neighbours`' too."""

    paper = "Wang et al. 2023"
    trains, optimizer, lr, lr_batch = "all", "adam", 1e-4, 128
    supports: Count = 100
    neighbours: Count = 3
    cohesion: NonNegative = 0.1

    def setup(self) -> None:
        self.bank = Supports(*self.plain_head(), self.supports, scores=True)
        self.descent.lr *= 10 if self.trains == "norm" and not self.config.lr else 1

    def reserved_bytes(self) -> int:
        return 4 * self.supports * self.model.classes * (self.bank.features.shape[1] + self.model.classes)

    def step(self, x: Tensor, learn: bool) -> Steps:
        logits, features, _ = self.student(x, self.statistics, grad=learn)
        yield Output(logits)
        self.bank.add(features.detach(), logits.detach())
        assert self.bank.scores is not None
        unit = functional.normalize(features)
        likeness = unit @ functional.normalize(self.bank.means()).T
        near = nearest(unit, self.bank.features, self.neighbours)
        agree = likeness.argmax(1) == logits.argmax(1)
        cosines = (unit.detach()[:, None] * self.bank.features[near]).sum(2)
        apart = (cosines * (logits.softmax(1)[:, None] - self.bank.scores[near]).square().sum(2)).mean()
        distilled = cross_entropy(logits.detach(), likeness)[agree].sum() / agree.sum().clamp(min=1)
        self.descend(distilled + self.cohesion * apart, len(x))


class Pad(Adapter):
    """A frame's `views` vote. Where most agree with it, their features are drawn to that class's weights.

    After each step, a share `restore` of the weights goes back to the source's.
    """

    paper, approximate = "Wu, Yue and Sangiovanni-Vincentelli 2021", True
    statistics = STORED  # those of one frame's views would erase its class
    refines = ("the vote among views",)
    views: Count = 8
    restore: Fraction = 0.01

    def setup(self) -> None:
        self.plain_head()

    def cost(self, n: int) -> Cost:
        return Cost(n * (self.views + 1), backward=n * (self.views + 1), graph=self.views + 1)

    def step(self, x: Tensor, learn: bool) -> Steps:
        yield Output(torch.cat([self.answer(frame, learn) for frame in x.split(1)]))

    def answer(self, frame: Tensor, learn: bool) -> Tensor:
        views = torch.cat([frame, augment.augmix(frame, self.views, self.random)])
        logits, features, _ = self.student(views, self.statistics, grad=learn)
        votes, label = logits[1:].argmax(1).bincount(minlength=self.model.classes) / self.views, logits[0].argmax()
        if learn and votes[label] > 0.5:
            gaps = functional.normalize(features[1:]) - functional.normalize(self.model.head()[0][label], dim=0)
            if self.descend(gaps.abs().sum(1).mean(), 1):
                restore_at_random(self.student, self.restore, self.random)
        return (votes + logits[:1].detach().softmax(1) / (2 * self.views) + 1e-12).log()  # the frame breaks a tie
