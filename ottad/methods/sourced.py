"""What methods share that take statistics or a warm-up from source data."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ottad.adapt import augment
from ottad.adapt.adapter import Adapter
from ottad.adapt.optim import Descent
from ottad.adapt.weights import Student
from ottad.auto.calibration import Calibration, calibration_for
from ottad.backends.addition import Addition
from ottad.model.network import Weights
from ottad.types import Pixels

WARM_UP_EPOCHS, WARM_UP_BATCH = 3, 16
HOW_TO_CALIBRATE = "run `ottad calibrate`, and set `adapt.calibration` to its file"


def calibration_of(method: Adapter) -> Calibration | None:
    return calibration_for(method.config.calibration, method.model)


class Extending(Adapter):
    """What it adds to the network starts from the warm-up of `ottad calibrate --method NAME`, if there is one."""

    calibrated = True
    warm_up_lr = 1e-3

    def new_addition(self) -> Addition:
        raise NotImplementedError

    def new_student(self, trained: list[str]) -> Student:
        addition, calibration = self.new_addition(), calibration_of(self)
        added = addition.fresh(self.model, self.random)
        if calibration and (warmed := calibration.warmed.get(self.config.method)):
            if any(name not in warmed or warmed[name].shape != value.shape for name, value in added.items()):
                raise self.unsuited(f"was warmed up with other `adapt.options`; {HOW_TO_CALIBRATE}")
            added = warmed
        return Student(self.model, trained, addition, added)

    def start_from(self, batches: Iterator[Tensor]) -> Weights:
        """The added parameters before their warm-up on these source frames."""
        return self.student.addition.fresh(self.model, self.random)

    def warming_up(self, frames: Sequence[Pixels]) -> Iterator[Weights]:
        """Train the added parameters to give the frozen model's answers on changed views. It yields after each step."""

        def batches() -> Iterator[Tensor]:
            for rows in torch.randperm(len(frames), generator=self.random).split(WARM_UP_BATCH):
                yield self.model.to_images([frames[row] for row in rows.tolist()])

        self.student = Student(self.model, [], self.student.addition, self.start_from(batches()))
        self.descent = Descent(self.student.parameters, "adam", self.warm_up_lr, None, 0, self.model.loss_scale)
        for x in (x for _ in range(WARM_UP_EPOCHS) for x in batches()):
            answers = self.model(x).logits.softmax(1)
            logits = self.logits(augment.contrastive(x, self.random), grad=True)
            self.descend(functional.cross_entropy(logits, answers), len(x))
            yield {name: value.detach() for name, value in self.student.trained.items()}
