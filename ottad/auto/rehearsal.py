"""An intransigent teacher's answers to good frames, taught to a student that sees them in bad conditions.

Long work is a generator. It yields the price of its next piece, in forward passes of one frame, so that a caller can
run it all at once or only as its budget allows.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ottad.adapt.optim import Descent
from ottad.auto import restyle
from ottad.auto.bank import Bank
from ottad.auto.corrections import names_conditions
from ottad.backends.backbone import Backbone
from ottad.backends.eager import Pass
from ottad.model import norms
from ottad.model.network import Network, Weights
from ottad.types import FEW_CLASSES

type Work[Result] = Generator[float, None, Result]

_WARM_UP_STEPS = 6
_LAYER_NORM_RATE, _BATCH_NORM_RATE = 1e-2, 3e-3
_SMOOTHING = 0.1
_FEATURE_WEIGHT, _FIXED_VIEW_FEATURE_WEIGHT = 0.3, 2.0
_LEAST_PLAIN_MEAN, _LEAST_PLAIN_CLASS = 0.92, 0.5
_LEAST_LEAD, _MOST_CLASS_LOSS = 0.01, 0.25


def obstacle(model: Network) -> str | None:
    """Why this model can't be rehearsed, if it can't."""
    if model.classes > FEW_CLASSES:
        return f"it has over {FEW_CLASSES} classes"
    if model.multi_label:
        return "its head is multi-label"
    if names_conditions(model):
        return "its labels name conditions"
    return None if norms.trainable_names(model.net, "norm") else "it has no norm layers"


@dataclass
class Rehearsal:
    model: Backbone
    bank: Bank
    random: np.random.Generator
    piece: int = 16  # frames in one pass
    batch: int = 16  # and in one update
    sittings: int = 1  # times that an exam shows each frame, restyled afresh

    def train(self, condition: restyle.Restyle, steps: int, start: Weights | None = None) -> Work[Weights]:
        """Norm layers, from `start` or the source's, for frames that have been levelled."""
        model, names = self.model, norms.trainable_names(self.model.net, "norm")
        weights = {name: (start or model.source)[name].detach().clone().requires_grad_() for name in names}
        rate = _BATCH_NORM_RATE if model.statistic_names else _LAYER_NORM_RATE
        descent = Descent(list(weights.values()), "rehearsal-adam", rate, None, 0, model.loss_scale)
        price = self.piece * (1 + model.backward_flops(names) / model.forward_flops)
        order = self.bank.draw(steps * self.batch, self.random, held_back=False)
        for done, rows in enumerate(order.split(self.piece)):
            yield price
            step = done * self.piece // self.batch
            descent.lr = rate * min((step + 1) / min(_WARM_UP_STEPS, steps / 4), 1 - step / steps)
            x = condition(self._moved(rows, self.random), self.random)
            seen = model(self.bank.normal.level(x), weights, grad=True, low_precision=True)
            descent.gather(self._loss(seen, rows), len(rows), at_least=self.batch)
        return {name: value.detach() for name, value in weights.items()}

    def at_random(self, x: Tensor, random: np.random.Generator) -> Tensor:
        return restyle.at_random(x, random, fixed_view=self.bank.fixed_view)

    def _moved(self, rows: Tensor, random: np.random.Generator) -> Tensor:
        return restyle.moved(self.bank.images(rows, self.model.device), random, fixed_view=self.bank.fixed_view)

    def _loss(self, seen: Pass, rows: Tensor) -> Tensor:
        """Summed over frames. Matching the teacher's features keeps what the labels alone would let drift."""
        bank, device = self.bank, self.model.device
        wrong = functional.cross_entropy(
            seen.logits, bank.labels[rows].to(device), label_smoothing=_SMOOTHING, reduction="sum"
        )
        drift = (seen.features - bank.features[rows].to(device)).square().mean(1).sum()
        weight = _FIXED_VIEW_FEATURE_WEIGHT if bank.fixed_view else _FEATURE_WEIGHT
        return wrong + weight * drift / (bank.features.var(0).mean() + 1e-8)

    def examine(self, weights: Weights | None, condition: restyle.Restyle) -> Work[Tensor]:
        """Each class's share of held-back frames that get the teacher's answer. None stands for the frozen model.

        Every candidate sits the same paper.
        """
        random = np.random.default_rng(0)
        order = self.bank.exam_rows.repeat(1 if condition is restyle.as_it_is else self.sittings)
        classes = int(self.bank.covered.sum())
        answers = []
        for rows in order.split(self.piece):
            yield len(rows)
            if condition is restyle.as_it_is:
                x = self.bank.images(rows, self.model.device)
            else:
                x = condition(self._moved(rows, random), random)
            answers.append(self.model(self.bank.normal.level(x) if weights else x, weights).logits.argmax(1).cpu())
        return (torch.cat(answers) == self.bank.labels[order]).view(-1, classes).float().mean(0)

    def prove(self, weights: Weights, condition: restyle.Restyle, rival: Tensor) -> Work[Tensor | None]:
        """Marks under `condition`, if the weights know good frames as they are, and beat `rival` there."""
        plain = yield from self.examine(weights, restyle.as_it_is)
        if plain.mean() < _LEAST_PLAIN_MEAN or plain.min() < _LEAST_PLAIN_CLASS:
            return None
        marks = yield from self.examine(weights, condition)
        return marks if better(marks, rival) else None


def better(marks: Tensor, rival: Tensor) -> bool:
    """Ahead on average, without giving up a class for it."""
    lead = marks - rival
    # A constant answer has full marks in one class, and any real answer must give some of them up.
    fair = lead.min() >= -_MOST_CLASS_LOSS or marks.min() > rival.min() + _MOST_CLASS_LOSS
    return bool(lead.mean() > _LEAST_LEAD and fair)


def finish[Result](work: Work[Result], progress: Callable[[float], object] = lambda _: None) -> Result:
    while True:
        try:
            progress(next(work))
        except StopIteration as end:
            result: Result = end.value
            return result
