"""Which frames to learn from, and how much from each."""

import math

from torch import Tensor
from torch.nn import functional

from ottad.adapt.losses import entropy
from ottad.adapt.state import Stateful


class RunningMean(Stateful):
    """Starts at `value`, or else at the first thing it is given."""

    shared = ("rate",)

    def __init__(self, rate: float = 0.1, value: Tensor | None = None) -> None:
        self.rate, self.value = rate, value

    def add(self, new: Tensor) -> Tensor:
        self.value = new.detach() if self.value is None else self.value.lerp(new.detach(), self.rate)
        return self.value


def reliable(logits: Tensor, share: float = 0.4) -> Tensor:
    """Frames whose entropy is under `share` of the most there can be."""
    return entropy(logits.detach()) < share * math.log(logits.shape[1])


def certainty(logits: Tensor, share: float = 0.4) -> Tensor:
    """exp(E0 - H), with E0 = `share` ln C."""
    return (share * math.log(logits.shape[1]) - entropy(logits.detach())).exp()


def likeness(logits: Tensor, mean: RunningMean) -> Tensor:
    """The cosine of each prediction with the mean one, or 0 while there is none."""
    p = logits.detach().softmax(1)
    return functional.cosine_similarity(p, p * 0 if mean.value is None else mean.value[None])


def diverse_and_certain(logits: Tensor, mean: RunningMean) -> tuple[Tensor, Tensor] | None:
    """ROID's kept frames and their weights, or None if the batch is too uniform to rank."""
    diversity, sureness = 1 - likeness(logits, mean), -entropy(logits.detach())
    if not all(score.max() - score.min() >= 1e-6 for score in (diversity, sureness)):
        return None
    diversity, sureness = ((s - s.min()) / (s.max() - s.min()) for s in (diversity, sureness))
    keep = diversity >= diversity.mean()
    return keep, (3 * diversity * sureness).exp()[keep]
