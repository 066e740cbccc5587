"""Entropy on reliable, non-redundant frames, and its relatives."""

import math

from torch import Tensor

from ottad.adapt.adapter import Adapter, Output, Steps
from ottad.adapt.anchors import Fisher
from ottad.adapt.losses import entropy
from ottad.adapt.selection import RunningMean, certainty, likeness, reliable
from ottad.config.schema import Count, NonNegative, Positive

_PUBLISHED_MARGINS = {1000: 0.05, 200: 0.05, 126: 0.1, 100: 0.1, 10: 0.4}


class Eta(Adapter):
    """Learn from confident frames whose cosine with the mean prediction is under `margin` (0: by class count)."""

    paper = "Niu et al. 2022"
    margin: NonNegative = 0.0

    def setup(self) -> None:
        self.margin = self.margin or _PUBLISHED_MARGINS.get(self.model.classes, 1.3 / math.sqrt(self.model.classes))
        self.mean = RunningMean()

    def step(self, x: Tensor, learn: bool) -> Steps:
        logits = self.logits(x, grad=learn)
        yield Output(logits)
        self.learn(logits)

    def learn(self, logits: Tensor) -> None:
        keep = self.trusted(logits) & (likeness(logits, self.mean) < self.margin)
        if self.descend(self.loss(logits[keep]), len(logits)):
            self.mean.add(logits[keep].softmax(1).mean(0))

    def trusted(self, logits: Tensor) -> Tensor:
        return reliable(logits)

    def loss(self, logits: Tensor) -> Tensor:
        return (certainty(logits) * entropy(logits)).mean()


class Eata(Eta):
    """ETA with a Fisher anchor of weight `anchor`, estimated on the first `fisher_frames` of the stream."""

    anchor: NonNegative = 2000.0
    fisher_frames: Count = 2000

    def setup(self) -> None:
        super().setup()
        self.fisher = Fisher(self.student)

    def learn(self, logits: Tensor) -> None:
        if self.fisher.frames < self.fisher_frames:
            self.fisher.observe(self.descent, logits)
        else:
            super().learn(logits)

    def loss(self, logits: Tensor) -> Tensor:
        return super().loss(logits) + self.anchor * self.fisher.penalty(self.student)


class RDumb(Eta):
    """ETA that starts afresh every `period` frames."""

    paper = "Press et al. 2023"
    period: Count = 64_000
    frames = 0

    def learn(self, logits: Tensor) -> None:
        super().learn(logits)
        self.frames += len(logits)
        if self.frames >= self.period:
            self.restart()
            self.mean, self.frames = RunningMean(), 0


class Realm(Eta):
    """Barron's robust loss on the entropy, of `shape` and `scale`, in place of ETA's test of it."""

    paper, approximate = "Seto et al. 2023", True
    shape: Positive = 0.15
    scale: Positive = 0.1

    def trusted(self, logits: Tensor) -> Tensor:
        return logits.isfinite().all(1)

    def loss(self, logits: Tensor) -> Tensor:
        k = max(abs(self.shape - 2), 1e-6)
        return (k / self.shape * ((entropy(logits) / (self.scale * k) + 1) ** (self.shape / 2) - 1)).mean()
