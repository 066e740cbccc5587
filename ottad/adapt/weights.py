"""Weight sets that stand in for the source's: the student and its teacher."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ottad.adapt.state import Stateful
from ottad.backends.backbone import Backbone
from ottad.backends.eager import Pass
from ottad.model import norms


class WeightSet(Stateful):
    """Own copies of the `trained` parameters and of BatchNorm's statistics. The rest is the source's."""

    def __init__(self, model: Backbone, trained: Sequence[str]) -> None:
        self.model = model
        self.trained = {name: model.source[name].detach().clone() for name in trained}
        self.stored = {name: model.source[name].clone() for name in model.statistic_names}

    @property
    def parameters(self) -> list[Tensor]:
        return list(self.trained.values())

    @property
    def source(self) -> list[Tensor]:
        return [self.model.source[name] for name in self.trained]

    def __call__(self, x: Tensor, statistics: norms.Statistics = norms.STORED, **how: bool) -> Pass:
        if statistics.track and not x.isfinite().all():
            statistics = replace(statistics, track=0)
        return self.model(x, self.trained | self.stored, statistics, **how)

    def reset(self) -> None:
        for name, value in (self.trained | self.stored).items():
            value.data.copy_(self.model.source[name])

    @torch.no_grad()
    def move_toward(self, target: Sequence[Tensor], fraction: float) -> None:
        if self.trained:
            torch._foreach_lerp_(self.parameters, list(target), fraction)

    def distance(self) -> float:
        """The L2 norm of all the weights' distance from the source."""
        pairs = zip(self.parameters, self.source, strict=True)
        return sum(float((now.detach() - then).square().sum()) for now, then in pairs) ** 0.5


class Student(WeightSet):
    def __init__(self, model: Backbone, trained: Sequence[str]) -> None:
        super().__init__(model, trained)
        for parameter in self.parameters:
            parameter.requires_grad_()


class Teacher(WeightSet):
    """A moving average of the student. At momentum 1 it is intransigent: it never moves."""

    shared = ("model", "momentum", "freeze_after")

    def __init__(self, student: Student, momentum: float, freeze_after: int = 0) -> None:
        never_moves = momentum == 1
        super().__init__(student.model, [] if never_moves else list(student.trained))
        self.momentum, self.freeze_after, self.frames = momentum, freeze_after, 0

    def follow(self, student: Student, frames: int) -> None:
        if not self.freeze_after or self.frames < self.freeze_after:
            self.move_toward(student.parameters, 1 - self.momentum)
        self.frames += frames
