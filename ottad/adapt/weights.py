"""Weight sets that stand in for the source's: the student and its teacher."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ottad.adapt.state import Stateful
from ottad.backends.addition import NOTHING, Addition
from ottad.backends.backbone import Backbone
from ottad.backends.eager import Pass
from ottad.model import norms
from ottad.model.network import Weights


class WeightSet(Stateful):
    """Own copies of the `trained` parameters and of BatchNorm's statistics. The rest is the source's.

    An `addition` takes part in each pass, and its parameters start as `added`.
    """

    shared: tuple[str, ...] = ("model", "addition", "added", "start")

    def __init__(
        self, model: Backbone, trained: Sequence[str], addition: Addition = NOTHING, added: Weights | None = None
    ) -> None:
        self.model, self.addition, self.added = model, addition, added or {}
        self.start = ChainMap(self.added, model.source)
        self.trained = {name: self.start[name].detach().clone() for name in trained}
        self.stored = {name: model.source[name].clone() for name in model.statistic_names}

    @property
    def parameters(self) -> list[Tensor]:
        return list(self.trained.values())

    @property
    def source(self) -> list[Tensor]:
        return [self.start[name] for name in self.trained]

    @property
    def weights(self) -> Weights:
        return self.added | self.trained | self.stored

    def __call__(self, x: Tensor, statistics: norms.Statistics = norms.STORED, **how: bool) -> Pass:
        if statistics.track and not x.isfinite().all():
            statistics = replace(statistics, track=0)
        return self.model(x, self.weights, statistics, self.addition, **how)

    def reset(self) -> None:
        for name, value in (self.trained | self.stored).items():
            value.data.copy_(self.start[name])

    @torch.no_grad()
    def move_toward(self, target: Sequence[Tensor], fraction: float | list[float]) -> None:
        if self.trained:
            torch._foreach_lerp_(self.parameters, list(target), fraction)

    def distance(self) -> float:
        """The L2 norm of all the weights' distance from the source."""
        pairs = zip(self.parameters, self.source, strict=True)
        return sum(float((now.detach() - then).square().sum()) for now, then in pairs) ** 0.5


class Student(WeightSet):
    def __init__(
        self, model: Backbone, trained: Sequence[str], addition: Addition = NOTHING, added: Weights | None = None
    ) -> None:
        super().__init__(model, [*trained, *(added or {})], addition, added)
        for parameter in self.parameters:
            parameter.requires_grad_()


class Teacher(WeightSet):
    """A moving average of the student. At momentum 1 it is intransigent: it never moves."""

    shared = (*WeightSet.shared, "momentum", "fractions", "freeze_after")

    def __init__(
        self, student: Student, momentum: float, freeze_after: int = 0, added_momentum: float | None = None
    ) -> None:
        never_moves = momentum == 1
        super().__init__(student.model, [] if never_moves else list(student.trained), student.addition, student.added)
        of_added = momentum if added_momentum is None else added_momentum
        self.fractions = [1 - (of_added if name in self.added else momentum) for name in self.trained]
        self.momentum, self.freeze_after, self.frames = momentum, freeze_after, 0

    def follow(self, student: Student, frames: int) -> None:
        if not self.freeze_after or self.frames < self.freeze_after:
            self.move_toward(student.parameters, self.fractions)
        self.frames += frames
