"""Destroy your object: learn from predictions that depend on shape."""

from torch import Tensor

from ottad.adapt import augment
from ottad.adapt.adapter import Adapter, Cost, Output, Steps
from ottad.adapt.losses import entropy
from ottad.adapt.selection import certainty, reliable
from ottad.config.schema import Fraction


class Deyo(Adapter):
    """Keep confident frames whose top probability drops by over `drop` when their tiles are shuffled."""

    paper = "Lee et al. 2024"
    trains = "low"
    drop: Fraction = 0.2

    def cost(self, n: int) -> Cost:
        return Cost(n, forward=n, backward=n)

    def step(self, x: Tensor, learn: bool) -> Steps:
        logits = self.logits(x, grad=learn)
        yield Output(logits)
        if not (keep := reliable(logits, 0.5)).any():
            return
        shuffled = augment.shuffle_tiles(x, self.random)
        # BatchNorm's statistics come from the whole batch, not from the kept frames, which may be one.
        broken = self.logits(shuffled)[keep] if self.model.statistic_names else self.logits(shuffled[keep])
        logits = logits[keep]
        top, label = logits.detach().softmax(1).max(1)
        drop = top - broken.softmax(1).gather(1, label[:, None])[:, 0]
        self.descend(((certainty(logits) + drop.exp()) * entropy(logits))[drop > self.drop].mean(), len(x))
