"""CFA's description of a set of features."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_ORDERS = 3


class Spread(NamedTuple):
    """Of features that are normalised, then bounded by tanh."""

    moments: Tensor  # (3, width): the mean, then the second and third central moments
    classes: Tensor  # those that occur, in order
    class_means: Tensor

    @classmethod
    def of(cls, features: Tensor, labels: Tensor) -> "Spread":
        bounded = functional.layer_norm(features, features.shape[1:]).tanh()
        mean, classes = bounded.mean(0), labels.unique()
        central = [(bounded - mean).pow(order).mean(0) for order in range(2, _ORDERS + 1)]
        members = (classes[:, None] == labels).float()
        return cls(torch.stack([mean, *central]), classes, members @ bounded / members.sum(1, keepdim=True))

    def distance(self, other: "Spread") -> Tensor:
        """Each order counts half as much as the last. A class that only one of them has doesn't count."""
        halves = 0.5 ** torch.arange(1, _ORDERS + 1, device=self.moments.device)
        ours, theirs = (self.classes[:, None] == other.classes).nonzero(as_tuple=True)
        by_class = (self.class_means[ours] - other.class_means[theirs]).norm(dim=1).sum() / max(len(ours), 1)
        return halves @ (self.moments - other.moments).norm(dim=1) + by_class / 2
