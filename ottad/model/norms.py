"""Norm layers: which parameters are theirs, and which statistics BatchNorm uses."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

Trainable = Literal["none", "low", "norm", "head", "body", "all"]


@dataclass(frozen=True)
class Statistics:
    """BatchNorm normalises with `mix` of the batch's statistics, and moves its stored ones by `track`.

    A method's `own` function, of a layer's name, the layer and its input, takes the place of all that.
    """

    mix: float = 0.0
    track: float = 0.0
    own: Callable[[str, Any, Tensor], Tensor] | None = None


STORED = Statistics()
BATCH = Statistics(mix=1.0)


def trainable_names(net: Any, which: Trainable) -> list[str]:
    """`low` is the norm layers less a ResNet's last stage, or less the last quarter of them. `body` is all but the
    `head`.
    """
    if which in ("none", "all"):
        return [name for name, _ in net.named_parameters() if which == "all"]
    if which in ("head", "body"):
        heads = net.get_classifier()
        head = set(nn.ModuleList(heads if isinstance(heads, tuple) else [heads]).parameters())
        return [name for name, value in net.named_parameters() if (value in head) == (which == "head")]
    layers = [*norm_layers(net).items()]
    if which == "low":
        early = [layer for layer in layers if not layer[0].startswith("layer4.")]
        layers = early if hasattr(net, "layer4") else layers[: max(1, len(layers) * 3 // 4)]
    return [name for prefix, module in layers for name, _ in module.named_parameters(prefix, recurse=False)]


def norm_layers(net: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in net.named_modules() if _is_norm(module)}


def _is_norm(module: nn.Module) -> bool:
    return any(re.match(r"_?(Batch|Layer|Group|Instance|Rms|RMS|Simple)Norm", c.__name__) for c in type(module).__mro__)


def batch_norms(net: nn.Module) -> dict[str, _BatchNorm]:
    """Those that have stored statistics."""
    layers = net.named_modules()
    return {name: layer for name, layer in layers if isinstance(layer, _BatchNorm) and layer.track_running_stats}


def statistic_names(net: nn.Module) -> list[str]:
    return [f"{name}.{statistic}" for name in batch_norms(net) for statistic in ("running_mean", "running_var")]
