"""torchvision's architectures, with a user's checkpoint and whatever head it has."""

import logging
from itertools import takewhile
from typing import Any

import torchvision
from torch import Tensor, nn

from ottad.config.schema import ModelConfig
from ottad.errors import UsageError, suggest
from ottad.model.checkpoints import load_strictly, read_checkpoint
from ottad.model.foreign import Foreign

_HEADS = ("fc", "classifier", "head", "heads")
_AUXILIARY = ("AuxLogits.", "aux1.", "aux2.")  # heads that only training uses
_AS_PRETRAINED = {"aux_logits": False, "transform_input": True, "init_weights": False}
log = logging.getLogger(__name__)


def load(config: ModelConfig) -> Foreign:
    name, known = config.name.partition(":")[2].lower(), torchvision.models.list_models(torchvision.models)
    if name not in known:
        raise UsageError(f"`model.name`: torchvision has no classifier `{name}`{suggest(name, known)}")
    if config.checkpoint is None:
        raise UsageError(f"{config.name} needs your weights in `model.checkpoint`")
    weights, labels = read_checkpoint(config.checkpoint)
    weights = {key: value for key, value in weights.items() if not key.startswith(_AUXILIARY)}
    net = torchvision.models.get_model(name, **(_AS_PRETRAINED if name in ("googlenet", "inception_v3") else {}))
    _refit_head(net, weights)
    counters = {key: value for key, value in net.state_dict().items() if key.endswith("num_batches_tracked")}
    load_strictly(net, counters | weights, f"{config.checkpoint} doesn't fit {config.name}")
    return Foreign(net, _preprocessing(name) | {"label_names": labels}, config)


def _preprocessing(name: str) -> dict[str, Any]:
    transform = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    (side,), (resized,) = transform.crop_size, transform.resize_size
    cut = {"crop_pct": side / resized, "crop_mode": "center", "interpolation": transform.interpolation.value}
    return {"input_size": (3, side, side), "mean": transform.mean, "std": transform.std, **cut}


def _refit_head(net: nn.Module, weights: dict[str, Tensor]) -> None:
    """Replace the smallest part of the head that holds all that differs."""
    own, given = ({key: value.shape for key, value in each.items()} for each in (net.state_dict(), weights))
    changed = [key for key in own | given if own.get(key) != given.get(key) and key.partition(".")[0] in _HEADS]
    levels = zip(*(key.split(".")[:-1] for key in changed), strict=False)
    if not (path := ".".join(names[0] for names in takewhile(lambda names: len({*names}) == 1, levels))):
        return
    inside = {key.removeprefix(f"{path}."): value for key, value in weights.items() if key.startswith(f"{path}.")}
    if inside and path.rpartition(".")[0] in dict(net.named_modules()):
        net.set_submodule(path, _layers(inside))


def _layers(weights: dict[str, Tensor]) -> nn.Module:
    """A checkpoint leaves out what has no weights. Between two linear layers, that is taken to be ReLU and dropout."""
    if (weight := weights.get("weight")) is not None:
        if weight.ndim == 1:
            return (nn.BatchNorm1d if "running_mean" in weights else nn.LayerNorm)(len(weight))
        (outputs, inputs, *kernel), bias = weight.shape, "bias" in weights
        return nn.Conv2d(inputs, outputs, kernel[0], bias=bias) if kernel else nn.Linear(inputs, outputs, bias=bias)
    parts: dict[str, dict[str, Tensor]] = {}
    for key, value in weights.items():
        if "." in key:
            parts.setdefault(key.partition(".")[0], {})[key.partition(".")[2]] = value
    names = sorted(parts, key=int) if all(map(str.isdecimal, parts)) else list(parts)
    layers, needs_activation = nn.Sequential(), False
    for before, name in zip([None, *names], names, strict=False):
        layer = _layers(parts[name])
        gap = int(name) - int(before) > 1 if before and (name + before).isdecimal() else isinstance(layer, nn.Linear)
        if needs_activation and gap:
            log.info("the checkpoint doesn't say what is between its head's layers, so ReLU is assumed")
            layers.add_module(f"before_{name}", nn.ReLU())
            needs_activation = False
        layers.add_module(name, layer)
        needs_activation |= isinstance(layer, nn.Linear)
    return layers
