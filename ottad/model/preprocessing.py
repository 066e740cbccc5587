"""How a network wants its images cut and normalised: as its own config says, unless the user's says otherwise."""

from typing import Any, NamedTuple

from timm.data import resolve_model_data_config

from ottad.config.schema import ModelConfig
from ottad.errors import UsageError
from ottad.types import InputSpec

_CUTS: dict[str | None, dict[str, Any]] = {
    None: {},
    "crop": {"crop_mode": "center"},
    "squash": {"crop_mode": "squash", "crop_pct": 1.0},
    "pad": {"crop_mode": "border", "crop_pct": 1.0},
}


class Preprocessing(NamedTuple):
    spec: InputSpec
    channels: int
    mean: list[float]
    std: list[float]


def settle_preprocessing(net: Any, config: ModelConfig) -> Preprocessing:
    """The user's keys go into the network's own config, so that an export has them."""
    given = config.model_dump(include={"mean", "std"}, exclude_none=True) | _CUTS[config.resize]
    net.pretrained_cfg = getattr(net, "pretrained_cfg", {}) | given
    data = resolve_model_data_config(net)
    channels, height, width = data["input_size"]
    if channels not in (1, 3):
        raise UsageError(f"{config.name} reads {channels} channels, and ottad gives grey or RGB")
    for name in ("mean", "std"):
        if len(data[name]) not in (1, channels):
            raise UsageError(f"`model.{name}` has {len(data[name])} values, and the model reads {channels} channels")
        net.pretrained_cfg[name] = list(data[name]) * (channels // len(data[name]))
    cut = data["crop_pct"], data["crop_mode"], data["interpolation"]
    spec = InputSpec(height, width, *cut, crops_regions=config.resize == "crop")
    return Preprocessing(spec, channels, net.pretrained_cfg["mean"], net.pretrained_cfg["std"])
