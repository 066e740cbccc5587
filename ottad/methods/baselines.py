"""The frozen model, and the methods that are one step away from it."""

from torch import Tensor

from ottad.adapt import refine
from ottad.adapt.adapter import Adapter, Output, Steps
from ottad.adapt.losses import entropy
from ottad.config.schema import Count, Fraction
from ottad.model.norms import STORED, Statistics


class Source(Adapter):
    """The frozen model."""

    trains, statistics = "none", STORED
    reuses, needs_softmax = True, False

    def step(self, x: Tensor, learn: bool) -> Steps:
        yield Output(self.model(x).logits, frozen=True)


class Norm(Adapter):
    """BatchNorm uses `mix` of the batch's own statistics. Other models stay frozen."""

    paper = "Schneider et al. 2020"
    trains, needs_softmax = "none", False
    mix: Fraction = 1.0

    def step(self, x: Tensor, learn: bool) -> Steps:
        yield Output(self.student(x, Statistics(self.mix)).logits, frozen=not self.model.statistic_names)


class Tent(Adapter):
    """Minimise the entropy of the predictions."""

    paper = "Wang et al. 2021"

    def step(self, x: Tensor, learn: bool) -> Steps:
        logits = self.logits(x, grad=learn)
        yield Output(logits)
        self.descend(entropy(logits).mean(), len(x))


class Lame(Adapter):
    """Smooth the frozen model's outputs among frames with like features. `neighbours` sets the kernel's width."""

    paper = "Boudiaf et al. 2022"
    trains, statistics = "none", STORED
    refines = ("the smoothing over each batch",)
    neighbours: Count = 5

    def step(self, x: Tensor, learn: bool) -> Steps:
        frozen = self.model(x)
        yield Output(refine.laplacian(frozen.logits, frozen.features, self.neighbours))
