"""BatchNorm's mean and variance, and normalising with any."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_STEADYING = 1e-3  # added to variances that are compared


class Moments(NamedTuple):
    """For each channel, or for each frame and channel."""

    mean: Tensor
    variance: Tensor

    @classmethod
    def of_batch(cls, x: Tensor) -> "Moments":
        return cls(*reversed(torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)))

    @classmethod
    def stored(cls, layer: Any) -> "Moments":
        return cls(layer.running_mean, layer.running_var)

    def detached(self) -> "Moments":
        return Moments(self.mean.detach(), self.variance.detach())

    def toward(self, other: "Moments", share: float | Tensor) -> "Moments":
        return Moments(self.mean.lerp(other.mean, share), self.variance.lerp(other.variance, share))

    def store(self, layer: Any) -> None:
        layer.running_mean.data.copy_(self.mean)
        layer.running_var.data.copy_(self.variance)

    def distance(self, other: "Moments") -> Tensor:
        """The symmetric KL divergence of two Gaussians, as a mean over channels."""
        ours, theirs, gap = self.variance + _STEADYING, other.variance + _STEADYING, (self.mean - other.mean) ** 2
        return (((theirs + gap) / ours + (ours + gap) / theirs) / 2 - 1).mean()


def spread(values: Tensor, x: Tensor) -> Tensor:
    """So that it broadcasts over the places of `x`."""
    return values.view(*values.shape, *[1] * (x.ndim - 2))


def normalised(layer: Any, x: Tensor, moments: Moments, *, learns: bool = True) -> Tensor:
    weight, bias = (layer.weight, layer.bias) if layer.affine else (x.new_ones(()), x.new_zeros(()))
    if not learns:
        weight, bias = weight.detach(), bias.detach()
    scale = (moments.variance + layer.eps).rsqrt() * weight
    return (x * spread(scale, x)).add_(spread(bias - moments.mean * scale, x))
