"""BatchNorm with the stored statistics, the batch's, or a mix."""

from collections.abc import Callable
from functools import partial

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from ottad.model.moments import Moments, normalised
from ottad.model.norms import STORED, batch_norms


class BatchNorms:
    """Takes over a network's BatchNorm layers in place, which keeps the activation inside timm's."""

    def __init__(self, net: nn.Module, absorbed: Callable[[nn.Module], bool]) -> None:
        self.statistics, self._absorbed = STORED, absorbed
        for name, module in batch_norms(net).items():
            module.forward = partial(self._forward, name, module)  # type: ignore[method-assign]

    def _forward(self, name: str, layer: _BatchNorm, x: Tensor) -> Tensor:
        if self.statistics.own:
            x = self.statistics.own(name, layer, x.float()).to(x.dtype)
        elif not self._absorbed(layer):
            x = self._normalise(layer, x)
        return layer.act(x) if isinstance(layer, BatchNormAct2d) else x

    def _normalise(self, layer: _BatchNorm, x: Tensor) -> Tensor:
        mix, track = self.statistics.mix, self.statistics.track
        mean, var = layer.running_mean, layer.running_var
        assert mean is not None and var is not None
        # With one value a frame, a batch of one or of identical frames has no variance to measure.
        if mix == 0 or (x[0, 0].numel() == 1 and torch.allclose(x, x[:1])):
            return functional.batch_norm(x, mean, var, layer.weight, layer.bias, False, 0.0, layer.eps)
        if mix == 1:
            mean, var = (mean, var) if track else (None, None)
            return functional.batch_norm(x, mean, var, layer.weight, layer.bias, True, track, layer.eps)
        stored, batch = Moments.stored(layer), Moments.of_batch(x.float())
        output = normalised(layer, x, stored.toward(batch, mix)).to(x.dtype)
        if track:
            stored.toward(batch.detached(), track).store(layer)
        return output
