"""BatchNorm with one set of moments for its value, and the batch's for its gradient."""

from typing import Any

import torch
from torch import Tensor

from ottad.model.moments import Moments, normalised, spread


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
