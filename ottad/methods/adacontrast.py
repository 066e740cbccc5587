"""Contrastive learning, with and without labels voted by neighbours."""

import torch
from torch import Tensor
from torch.nn import functional

from ottad.adapt import augment, losses
from ottad.adapt.adapter import Cost, Output, Steps
from ottad.adapt.memory import Fifo, nearest
from ottad.adapt.taught import Intransigent, Taught
from ottad.backends.eager import Pass
from ottad.config.schema import Count, Switch, Whole
from ottad.model.norms import Statistics


class Paired(Taught):
    """The student and the teacher each see a strong view of a frame, cropped if `crop`."""

    student_answers = True
    queue: Count = 16_384
    crop: Switch = False

    def pair(self, x: Tensor) -> tuple[Pass, Pass]:
        first, second = (augment.contrastive(x, self.random, crop=self.crop) for _ in range(2))
        student = self.student(first, self.statistics, grad=True)
        self.teacher.follow(self.student, len(x))
        return student, self.teacher(second, self.statistics)

    def agreement(self, student: Pass, teacher: Pass, labels: Tensor) -> Tensor:
        """The loss between the two."""
        raise NotImplementedError

    def remember(self, teacher: Pass, labels: Tensor) -> None:
        """Once it has learnt from a pair."""


class Contrastive(Paired):
    """The two views attract, and repel a `queue` of other classes' keys."""

    trains = "all"

    def setup(self) -> None:
        super().setup()
        keys = functional.normalize(torch.randn(self.queue, self.model.head()[0].shape[1], generator=self.random))
        labels = torch.randint(self.model.classes, (self.queue,), generator=self.random)
        self.keys = Fifo(self.queue)
        self.keys.push(keys.to(self.model.device), labels.to(self.model.device))

    def agreement(self, student: Pass, teacher: Pass, labels: Tensor) -> Tensor:
        query, key = (functional.normalize(seen.features) for seen in (student, teacher))
        queued, queued_labels = self.keys.columns
        return losses.contrastive(query, key, queued, labels[:, None] != queued_labels).mean()

    def remember(self, teacher: Pass, labels: Tensor) -> None:
        self.keys.push(functional.normalize(teacher.features), labels)


class IContrastive(Intransigent, Contrastive):
    """The bare contrastive loss, with labels from the student's answer on a weak view."""

    def cost(self, n: int) -> Cost:
        return Cost(n, forward=3 * n, backward=n)

    def step(self, x: Tensor, learn: bool) -> Steps:
        yield Output(self.logits(x))
        labels = self.logits(augment.flip(x, self.random)).argmax(1)
        student, teacher = self.pair(x)
        if self.descend(self.agreement(student, teacher, labels), len(x)):
            self.remember(teacher, labels)


class Voting(Paired):
    """Self-training on varied labels, which `neighbours` among the last `queue` frames vote on after `warm_up`."""

    neighbours: Count = 10
    warm_up: Whole = 1024

    def setup(self) -> None:
        super().setup()
        self.bank = Fifo(self.queue)

    def cost(self, n: int) -> Cost:
        return Cost(n, forward=4 * n, backward=n)

    def reserved_bytes(self) -> int:
        return 4 * self.queue * (self.model.classes + 2 * self.model.head()[0].shape[1])

    def step(self, x: Tensor, learn: bool) -> Steps:
        if learn and x.isfinite().all():
            self.learn(x, augment.flip(x, self.random))
        yield Output(self.student(x).logits)

    def learn(self, x: Tensor, weak: Tensor) -> None:
        labels = self.vote(self.student(weak, self.statistics))
        student, teacher = self.pair(x)
        loss = functional.cross_entropy(student.logits, labels) + losses.sameness(student.logits, labels)
        if self.descend(loss + self.agreement(student, teacher, labels), len(x)):
            self.remember(teacher, labels)
            taught = self.teacher(weak, self.statistics)
            self.bank.push(functional.normalize(taught.features), taught.logits.softmax(1))

    def vote(self, seen: Pass) -> Tensor:
        if self.bank.written < max(self.warm_up, 1):
            return seen.logits.argmax(1)
        features, probabilities = self.bank.columns
        return probabilities[nearest(seen.features, features, self.neighbours)].mean(1).argmax(1)


class AdaContrast(Voting, Contrastive):
    """Voted labels, plus contrast."""

    paper = "Chen et al. 2022"
    lr, weight_decay = 2e-4, 1e-4
    statistics = Statistics(mix=1.0, track=0.1)


class IAdaContrast(Intransigent, AdaContrast):
    """AdaContrast with an intransigent teacher."""
