"""Users' weights. Tensors only: nothing in a file is run."""

import argparse
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ottad.errors import UsageError

_WRAPPERS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model", "net")
_PREFIXES = ("module.", "_orig_mod.", "model.")
_LABELS = ("class_to_idx", "class_names", "classes")


class Checkpoint(NamedTuple):
    weights: dict[str, Tensor]
    labels: Any  # as they were saved beside the weights, if they were


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        if path.suffix.lower() == ".safetensors":
            data: Any = load_file(path)
        else:
            with torch.serialization.safe_globals([argparse.Namespace]):  # timm's training script saves its flags
                data = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UsageError(
            f"{path} holds more than weights, or isn't a checkpoint; save `model.state_dict()`, not the model"
        ) from None
    except (OSError, SafetensorError, RuntimeError, EOFError, LookupError) as error:
        raise UsageError(f"can't read the checkpoint {path}: {error}") from None
    labels = None
    if isinstance(data, dict):
        labels = next((data[name] for name in _LABELS if isinstance(data.get(name), list | dict)), None)
        data = next((data[name] for name in _WRAPPERS if isinstance(data.get(name), dict)), data)
    if not (data and isinstance(data, dict) and all(isinstance(value, Tensor) for value in data.values())):
        raise UsageError(f"{path} holds no state dict, at its top or under {', '.join(_WRAPPERS)}")
    while prefix := next((p for p in _PREFIXES if all(name.startswith(p) for name in data)), None):
        data = {name.removeprefix(prefix): value for name, value in data.items()}
    return Checkpoint(data, labels)


def load_strictly(net: nn.Module, given: dict[str, Tensor], complaint: str) -> None:
    wanted = net.state_dict()
    faults = [
        f"`{name}` is {list(given[name].shape)}, not {list(value.shape)}"
        for name, value in wanted.items()
        if name in given and given[name].shape != value.shape
    ]
    faults += [f"`{name}` is missing" for name in wanted if name not in given]
    faults += [f"`{name}` is not part of the model" for name in given if name not in wanted]
    faults += [f"`{name}` is not finite" for name, value in given.items() if not value.isfinite().all()]
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise UsageError(f"{complaint}: {'; '.join(faults[:3])}{more}")
    net.load_state_dict(given)
