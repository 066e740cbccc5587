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


class Contrastive(Taught):
    """Two strong views of a frame (cropped if `crop`) attract, and repel a `queue` of other classes' keys."""

    trains = "all"
    student_answers = True
    queue: Count = 16_384
    crop: Switch = False

    def setup(self) -> None:
        super().setup()
        keys = functional.normalize(torch.randn(self.queue, self.model.head()[0].shape[1], generator=self.random))
        labels = torch.randint(self.model.classes, (self.queue,), generator=self.random)
        self.keys = Fifo(self.queue)
        self.keys.push(keys.to(self.model.device), labels.to(self.model.device))

    def contrast(self, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, the student's logits on its view, and the teacher's keys."""
        first, second = (augment.contrastive(x, self.random, crop=self.crop) for _ in range(2))
        student = self.student(first, self.statistics, grad=True)
        self.teacher.follow(self.student, len(x))
        keys = functional.normalize(self.teacher(second, self.statistics).features)
        queued, queued_labels = self.keys.columns
        query = functional.normalize(student.features)
        return losses.contrastive(query, keys, queued, labels[:, None] != queued_labels).mean(), student.logits, keys


class IContrastive(Intransigent, Contrastive):
    """The bare contrastive loss, with labels from the student's answer on a weak view."""

    def cost(self, n: int) -> Cost:
        return Cost(n, forward=3 * n, backward=n)

    def step(self, x: Tensor, learn: bool) -> Steps:
        yield Output(self.logits(x))
        labels = self.logits(augment.flip(x, self.random)).argmax(1)
        loss, _, keys = self.contrast(x, labels)
        if self.descend(loss, len(x)):
            self.keys.push(keys, labels)


class AdaContrast(Contrastive):
    """Self-training on labels that `neighbours` vote on after `warm_up` frames, plus contrast and diversity."""

    paper = "Chen et al. 2022"
    lr, weight_decay = 2e-4, 1e-4
    statistics = Statistics(mix=1.0, track=0.1)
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
        loss, logits, keys = self.contrast(x, labels)
        loss = loss + functional.cross_entropy(logits, labels)
        if len(labels.unique()) > 1:  # on one class, the diversity term would only maximise entropy
            loss = loss - losses.marginal_entropy(logits)
        if self.descend(loss, len(x)):
            self.keys.push(keys, labels)
            taught = self.teacher(weak, self.statistics)
            self.bank.push(functional.normalize(taught.features), taught.logits.softmax(1))

    def vote(self, seen: Pass) -> Tensor:
        if self.bank.written < max(self.warm_up, 1):
            return seen.logits.argmax(1)
        features, probabilities = self.bank.columns
        return probabilities[nearest(seen.features, features, self.neighbours)].mean(1).argmax(1)


class IAdaContrast(Intransigent, AdaContrast):
    """AdaContrast with an intransigent teacher."""
