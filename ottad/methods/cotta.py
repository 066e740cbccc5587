"""Mean teachers that forget a little at every step."""

import torch
from torch import Tensor

from ottad.adapt import anchors, augment
from ottad.adapt.adapter import Cost, Output, Steps
from ottad.adapt.losses import cross_entropy, symmetric_cross_entropy
from ottad.adapt.taught import Intransigent, Taught
from ottad.config.schema import Count, Fraction, Switch


class Cotta(Taught):
    """Follow a teacher that averages `views` views when the source's confidence is under `threshold`.

    Each weight then returns to the source with probability `restore`; 0 turns that off. `symmetric` picks the loss.
    A tight `budget.gflops_per_s` gets fewer views.
    """

    paper = "Wang et al. 2022"
    trains = "all"
    lr = 0.01
    views: Count = 32
    threshold: Fraction = 0.1
    restore: Fraction = 0.001
    symmetric: Switch = True

    def cost(self, n: int) -> Cost:
        return Cost(n, 2 * n, n) if self.student_answers else Cost(2 * n, n, n)

    def step(self, x: Tensor, learn: bool) -> Steps:
        if self.student_answers:
            logits = self.logits(x, grad=learn)
            yield Output(logits)
            target = self.target(x)
        else:
            target = self.target(x)
            yield Output(target)
            logits = self.logits(x, grad=True)
        loss = symmetric_cross_entropy if self.symmetric else cross_entropy
        if self.descend(loss(target, logits).mean(), len(x)):
            self.teacher.follow(self.student, len(x))
            self.forget()

    def target(self, x: Tensor) -> Tensor:
        source = self.model(x, None, self.statistics).logits
        if source.softmax(1).amax(1).mean() < self.threshold:
            affordable = self.allowance.passes() / len(x) - 4  # the student's pass and its backward are to come
            views = (augment.strong(x, self.random) for _ in range(int(max(1, min(self.views, affordable)))))
            return torch.stack([self.teacher(view, self.statistics).logits for view in views]).mean(0)
        return self.teacher(x, self.statistics).logits if self.teacher.trained else source

    def forget(self) -> None:
        anchors.restore_at_random(self.student, self.restore, self.random)


class Petal(Cotta):
    """CoTTA that restores the `restore` share of weights with the least gradient. Without the source posterior."""

    paper = "Brahma and Rai 2023"
    restore = 0.003

    def forget(self) -> None:
        anchors.restore_least_used(self.student, self.descent.grads, self.restore)


class ICotta(Intransigent, Cotta):
    """CoTTA with an intransigent teacher."""


class IPetal(Intransigent, Petal):
    """PETAL with an intransigent teacher."""

    lr = 0.001


class IConsistency(Intransigent, Taught):
    """The bare consistency loss: the student on the frame follows the teacher on a strong view of it."""

    trains = "all"
    student_answers = True

    def cost(self, n: int) -> Cost:
        return Cost(n, forward=n, backward=n)

    def step(self, x: Tensor, learn: bool) -> Steps:
        logits = self.logits(x, grad=learn)
        yield Output(logits)
        target = self.teacher(augment.strong(x, self.random), self.statistics).logits
        if self.descend(cross_entropy(target, logits).mean(), len(x)):
            self.teacher.follow(self.student, len(x))
