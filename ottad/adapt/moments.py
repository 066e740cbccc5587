"""Parts for a method that has its own way of doing BatchNorm."""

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


def renormalised(layer: Any, x: Tensor, batch: Moments, used: Moments) -> Tensor:
    """The value that `used` gives, with the gradient that the `batch`'s own moments would (Ioffe 2017)."""
    used, fixed = used.detached(), batch.detached()
    growth = (batch.variance + layer.eps) / (fixed.variance + layer.eps)  # 1, with the batch's gradient
    mean = batch.mean + (used.mean - fixed.mean) * growth.sqrt()
    return normalised(layer, x, Moments(mean, (used.variance + layer.eps) * growth - layer.eps))


class Frugal(torch.autograd.Function):
    """MECTA's renormalisation. It saves the input of the `kept` channels alone, and the others' scales rest."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, _: Tensor, layer: Any, moments: list[Moments], kept: Tensor
    ) -> Tensor:
        batch, used = moments
        deviations = [(each.variance + layer.eps).sqrt() for each in moments]
        ctx.save_for_backward(
            x[:, kept] - spread(batch.mean[kept], x), kept, weight, batch.mean - used.mean, *deviations
        )
        return normalised(layer, x, used)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        centred, kept, weight, gap, own_deviation, deviation = ctx.saved_tensors
        places, count = [0, *range(2, grad.ndim)], grad[:, 0].numel()
        total, along = grad.sum(places), (grad[:, kept] * centred).sum(places)
        to_input = grad - spread(total / count, grad)
        to_input[:, kept] -= centred * spread(along / count / own_deviation[kept] ** 2, grad)
        to_weight = torch.zeros_like(weight).index_copy_(0, kept, (along + (gap * total)[kept]) / deviation[kept])
        return to_input.mul_(spread(weight / deviation, grad)), to_weight, total, None, None, None
