"""Matching the source's features."""

from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from ottad.adapt.adapter import Adapter, Output, Steps
from ottad.adapt.features import Spread
from ottad.config.schema import Positive
from ottad.methods.sourced import HOW_TO_CALIBRATE, calibration_of


class Cfa(Adapter):
    """Draw the features' moments and class means to the calibration's, with a gradient no longer than `clip`."""

    paper, needs = "Kojima, Matsuo and Iwasawa 2022", "a calibration"
    shared = (*Adapter.shared, "source")
    optimizer, lr = "heavy-ball-sgd", 1e-3
    clip: Positive = 1.0

    def setup(self) -> None:
        calibration = calibration_of(self)
        if not (calibration and calibration.spread):
            raise self.unsuited(f"needs the moments of the source's features; {HOW_TO_CALIBRATE}")
        self.source = calibration.spread

    def step(self, x: Tensor, learn: bool) -> Steps:
        logits, features, _ = self.student(x, self.statistics, grad=learn)
        yield Output(logits)
        if self.descent.gradients(Spread.of(features, logits.argmax(1)).distance(self.source)):
            clip_grad_norm_(self.descent.parameters, self.clip)
            self.updates += self.descent.step(len(x))
