"""Robust test-time adaptation, for streams whose order is far from random."""

from torch import Tensor

from ottad.adapt import augment
from ottad.adapt.adapter import Cost, Output, Steps
from ottad.adapt.losses import cross_entropy
from ottad.adapt.memory import BalancedMemory
from ottad.adapt.rehearsing import FromStore
from ottad.adapt.taught import Intransigent, Taught
from ottad.model.norms import Statistics


class Rotta(FromStore, Taught):
    """The store keeps classes even, and fresh and sure frames. BatchNorm's statistics move slowly."""

    paper = "Yuan et al. 2023"
    lr = 1e-3
    statistics = Statistics(mix=0.05, track=0.05)

    def setup(self) -> None:
        super().setup()
        self.store = BalancedMemory(self.memory, self.model.classes)

    def cost(self, n: int) -> Cost:
        trained = self.most_rehearsed(n)
        return Cost(n, 2 * trained + n * self.student_answers, trained, graph=self.memory)

    def step(self, x: Tensor, learn: bool) -> Steps:
        logits = self.answering(x).logits
        yield Output(logits)
        taught = self.teacher(x).logits if self.student_answers else logits
        for frame, answer in zip(x.split(1), taught.split(1), strict=True):
            self.store.offer(frame, answer)
            if self.is_due() and self.store.frames:
                self.rehearse(*self.store.sample())

    def rehearse(self, x: Tensor, weights: Tensor) -> None:
        target = self.teacher(x, self.statistics).logits
        logits = self.logits(augment.strong(x, self.random), grad=True)
        if self.descend((weights * cross_entropy(target, logits)).mean(), len(x)):
            self.teacher.follow(self.student, self.memory)


class IRotta(Intransigent, Rotta):
    """RoTTA with an intransigent teacher."""
