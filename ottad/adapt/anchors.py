"""Ways to keep the student near the source weights."""

import torch
from torch import Tensor
from torch.nn import functional

from ottad.adapt.optim import Descent
from ottad.adapt.state import Stateful
from ottad.adapt.weights import Student


class Fisher(Stateful):
    """A penalty on moving the weights that the source's answers depend on most."""

    def __init__(self, student: Student) -> None:
        self.total = [torch.zeros_like(parameter) for parameter in student.parameters]
        self.batches = self.frames = 0

    def observe(self, descent: Descent, logits: Tensor) -> None:
        if descent.gradients(functional.cross_entropy(logits, logits.argmax(1))):
            torch._foreach_addcmul_(self.total, descent.grads, descent.grads)
            self.batches += 1
            self.frames += len(logits)

    def penalty(self, student: Student) -> Tensor:
        triples = zip(self.total, student.parameters, student.source, strict=True)
        return torch.stack([(w * (now - then).square()).sum() for w, now, then in triples]).sum() / max(self.batches, 1)


class Kalman(Stateful):
    """CMF's filter: a hidden estimate of the weights that decays to the source and observes the student."""

    shared = ("noise",)

    def __init__(self, student: Student, noise: float | None = None) -> None:
        self.hidden = [value.detach().clone() for value in student.source]
        self.variance = 0.0
        self.noise = noise or min(0.005 * sum(value.numel() for value in self.hidden) / 38_400, 0.5)

    @torch.no_grad()
    def filter(self, student: Student) -> None:
        torch._foreach_lerp_(self.hidden, student.source, 0.01)
        self.variance = 0.99**2 * self.variance + self.noise
        trust = max((1 - self.noise) / (self.variance + 1 - self.noise), 0.89)
        trust = 1.0 if trust >= 0.9999 else trust
        self.variance *= trust
        torch._foreach_lerp_(self.hidden, student.parameters, 1 - trust)
        student.move_toward(self.hidden, 0.01)


def restore_at_random(student: Student, probability: float, random: torch.Generator) -> None:
    """Draws the places to restore, not a coin for every weight."""
    for now, then in zip(student.parameters, student.source, strict=True):
        trials = torch.tensor(float(now.numel()))
        count = int(torch.binomial(trials, torch.tensor(float(probability)), generator=random))
        if probability > 0.05:  # places drawn with replacement would collide too often
            places = torch.randperm(now.numel(), generator=random)[:count].to(now.device)
        else:
            places = torch.randint(now.numel(), (count,), generator=random).to(now.device)
        now.data.put_(places, then.take(places))


def restore_least_used(student: Student, grads: list[Tensor], share: float) -> None:
    """Restore the weights whose gradient is in the lowest `share`. Ties count, so zero gradients do too."""
    sizes = torch.cat([grad.flatten() for grad in grads]).abs_()
    if rank := int(share * len(sizes)):
        limit = sizes.kthvalue(rank).values
        for now, then, grad in zip(student.parameters, student.source, grads, strict=True):
            now.data.copy_(torch.where(grad.abs() <= limit, then, now.data))
