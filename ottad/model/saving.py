"""A network as a folder that plain timm loads."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from ottad.files import write_atomically
from ottad.model.network import Network

_ORIGINS = ("url", "file", "hf_hub_id", "hf_hub_filename", "source", "custom_load", "label_names", "label_descriptions")


def save_for_timm(model: Network, folder: Path, changed: Mapping[str, Tensor]) -> None:
    """With the `changed` weights in place of its own."""
    about = {key: value for key, value in model.net.pretrained_cfg.items() if key not in _ORIGINS}
    config = {
        "architecture": about.pop("architecture"),
        "num_classes": model.net.num_classes,
        "label_names": [names[0] for names in model.aliases],
        "model_args": getattr(model.net, "model_args", {}),
        "pretrained_cfg": about | {"num_classes": model.net.num_classes},
    }
    folder.mkdir(parents=True, exist_ok=True)
    weights = {**model.net.state_dict(), **changed}
    tensors = {name: value.detach().cpu().contiguous().clone() for name, value in weights.items()}
    write_atomically(folder / "model.safetensors", save(tensors))
    write_atomically(folder / "config.json", json.dumps(config, indent=2).encode())
