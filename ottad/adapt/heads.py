"""Small trainable heads on top of frozen features."""

import torch
from torch import Tensor
from torch.nn import functional

from ottad.adapt.state import Stateful


class EnsembleHeads(Stateful):
    """TAST's g(f) = r * W(a * f) + b, with W shared among the heads."""

    def __init__(self, width: int, heads: int, random: torch.Generator, device: torch.device) -> None:
        narrow = max(width // 4, 1)
        shapes = {"before": (heads, 1, width), "mix": (narrow, width), "after": (heads, 1, narrow)}
        drawn = {name: torch.nn.init.kaiming_normal_(torch.empty(s), generator=random) for name, s in shapes.items()}
        drawn["bias"] = torch.zeros(heads, 1, narrow)
        self.weights = {name: value.to(device).requires_grad_() for name, value in drawn.items()}

    @property
    def parameters(self) -> list[Tensor]:
        return list(self.weights.values())

    def __call__(self, features: Tensor, class_means: Tensor) -> Tensor:
        """(heads, rows, classes) logits. g is affine, so the mean of g over a class is g of its mean."""
        w = self.weights
        rows, prototypes = (
            functional.normalize((f * w["before"]) @ w["mix"].T * w["after"] + w["bias"], dim=2)
            for f in (features, class_means)
        )
        return 10 * rows @ prototypes.mT
