"""Norm layers: which parameters are theirs, and which statistics BatchNorm uses."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

Trainable = Literal["none", "low", "norm", "all"]


@dataclass(frozen=True)
class Statistics:
    """BatchNorm normalises with `mix` of the batch's statistics, and moves its stored ones by `track`."""

    mix: float = 0.0
    track: float = 0.0


STORED = Statistics()
BATCH = Statistics(mix=1.0)


def trainable_names(net: nn.Module, which: Trainable) -> list[str]:
    """`low` is the norm layers less a ResNet's last stage, or less the last quarter of them."""
    if which in ("none", "all"):
        return [name for name, _ in net.named_parameters() if which == "all"]
    layers = [(name, module) for name, module in net.named_modules() if _is_norm(module)]
    if which == "low":
        early = [layer for layer in layers if not layer[0].startswith("layer4.")]
        layers = early if hasattr(net, "layer4") else layers[: max(1, len(layers) * 3 // 4)]
    return [name for prefix, module in layers for name, _ in module.named_parameters(prefix, recurse=False)]


def _is_norm(module: nn.Module) -> bool:
    return any(re.match(r"_?(Batch|Layer|Group|Instance|Rms|RMS|Simple)Norm", c.__name__) for c in type(module).__mro__)


class BatchNorms:
    """Takes over a network's BatchNorm layers in place, which keeps the activation inside timm's."""

    def __init__(self, net: nn.Module, absorbed: Callable[[nn.Module], bool]) -> None:
        self.statistics, self._absorbed = STORED, absorbed
        self.buffers: list[str] = []
        for name, module in net.named_modules():
            if isinstance(module, _BatchNorm) and module.track_running_stats:
                module.forward = partial(self._forward, module)  # type: ignore[method-assign]
                self.buffers += [f"{name}.running_mean", f"{name}.running_var"]

    def _forward(self, layer: _BatchNorm, x: Tensor) -> Tensor:
        x = x if self._absorbed(layer) else self._normalise(layer, x)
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
        batch_var, batch_mean = torch.var_mean(x.float(), [0, *range(2, x.ndim)], correction=0)
        scale = (var.lerp(batch_var, mix) + layer.eps).rsqrt() * (layer.weight if layer.affine else 1)
        shift = (layer.bias if layer.affine else 0) - mean.lerp(batch_mean, mix) * scale
        if track:
            mean.data.lerp_(batch_mean.detach(), track)
            var.data.lerp_(batch_var.detach(), track)
        shape = (-1, *[1] * (x.ndim - 2))
        return torch.addcmul(shift.view(shape), x, scale.view(shape)).to(x.dtype)
