"""Sharpness-aware, reliable entropy minimisation."""

import math

from torch import Tensor

from ottad.adapt.adapter import Adapter, Cost, Output, Steps
from ottad.adapt.losses import entropy
from ottad.adapt.selection import RunningMean, reliable
from ottad.config.schema import NonNegative, Positive


class Sar(Adapter):
    """Seek entropy minima that are flat within `radius`, and restart when the loss falls under `reset_below`.

    `reset_below` is for 1,000 classes. Unlike the paper we scale it by ln C, or few-class models would keep resetting.
    """

    paper = "Niu et al. 2023"
    trains, optimizer = "low", "heavy-ball-sgd"
    radius: Positive = 0.05
    reset_below: NonNegative = 0.2

    def setup(self) -> None:
        self.mean = RunningMean()

    def cost(self, n: int) -> Cost:
        return Cost(n, forward=n, backward=2 * n, graph=n)

    def step(self, x: Tensor, learn: bool) -> Steps:
        logits = self.logits(x, grad=learn)
        yield Output(logits)
        keep = reliable(logits)
        if not self.descent.gradients(entropy(logits[keep]).mean()):
            return
        with self.descent.uphill(self.radius):
            logits = self.kept_logits(x, keep)
            loss = entropy(logits[reliable(logits)]).mean()
            if not self.descent.gradients(loss):
                return
        self.updates += self.descent.step(len(x))
        if self.mean.add(loss) < self.reset_below * math.log(self.model.classes, 1000):
            self.restart()
            self.mean = RunningMean()

    def kept_logits(self, x: Tensor, keep: Tensor) -> Tensor:
        """Only BatchNorm needs the other frames."""
        return self.logits(x, grad=True)[keep] if self.model.statistic_names else self.logits(x[keep], grad=True)
