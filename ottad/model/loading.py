"""From a model's name or checkpoint to a timm network that has all its trained weights."""

import argparse
import pickle
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from timm.models import load_model_config_from_hf, parse_model_name
from timm.models._hub import load_model_config_from_path
from torch import Tensor, nn

from ottad.config.schema import ModelConfig
from ottad.errors import OttadError, UsageError, suggest

_WRAPPERS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model", "net")
_PREFIXES = ("module.", "_orig_mod.", "model.")
_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".tar")


def load_network(config: ModelConfig) -> nn.Module:
    try:
        source, name = parse_model_name(config.name)
    except (AssertionError, ValueError):
        raise UsageError("`model.name` should be a timm name, hf-hub:OWNER/NAME or local-dir:PATH") from None
    if source is None:
        _check_name(name, pretrained=config.checkpoint is None)
    try:
        net = _create(config, source, name)
    except KeyError as error:
        raise UsageError(f"{config.name} is not a timm model: its config.json has no {error}") from None
    except OSError as error:
        raise OttadError(
            f"can't fetch {config.name}: {str(error).splitlines()[0]}\n"
            "Check `model.name`. To start offline, run `ottad fetch` once with a network."
        ) from None
    if config.input_size:
        net.pretrained_cfg["input_size"] = (3, config.input_size, config.input_size)
    if not net.num_classes:
        raise UsageError(f"{config.name} has no classifier; choose a `model.name` whose tag has one")
    net.has_timms_head = config.checkpoint is None and (source is None or config.name.startswith("hf-hub:timm/"))
    return net


def has_timms_head(net: Any) -> bool:
    """For a network that someone else loaded: whether its head is that of the download that it names."""
    about = getattr(net, "pretrained_cfg", {})
    file = about.get("hf_hub_id") and try_to_load_from_cache(about["hf_hub_id"], "model.safetensors")
    name, ours = _head_weight(net), net.state_dict()
    if not isinstance(file, str) or name not in ours:
        return False
    with safe_open(file, "pt") as published:
        return name in published.keys() and torch.equal(published.get_tensor(name), ours[name].cpu())  # noqa: SIM118


def _head_weight(net: Any) -> str:
    head = getattr(net, "pretrained_cfg", {}).get("classifier") or ""
    return f"{head if isinstance(head, str) else head[0]}.weight"


def _check_name(name: str, *, pretrained: bool) -> None:
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        raise UsageError(f"`model.name`: timm has no model `{architecture}`{suggest(architecture, timm.list_models())}")
    tagged = timm.list_pretrained(f"{architecture}.*") or timm.list_pretrained(architecture)
    if tag and name not in tagged:
        raise UsageError(f"`model.name`: `{architecture}` has no weights tagged `{tag}`{suggest(name, tagged)}")
    if pretrained and not tagged:
        raise UsageError(f"timm has no weights for `{name}`; give yours in `model.checkpoint`")


def _create(config: ModelConfig, source: str | None, name: str) -> Any:
    """Users' weights are loaded here, strictly: timm would quietly give a mismatched head random weights."""
    checkpoint, arguments = config.checkpoint, {}
    if source == "local-dir":
        checkpoint = checkpoint or _only_weights_in(Path(name))
    if config.input_size and source is None and timm.get_pretrained_cfg(name).fixed_input_size:
        arguments["img_size"] = config.input_size
    if checkpoint is None:
        return _built(config.name, arguments, pretrained=True)
    weights = read_checkpoint(checkpoint)
    try:
        with torch.device("meta"):
            sketch = timm.create_model(config.name, **arguments)
    except (OSError, RuntimeError, TypeError, ValueError, AssertionError) as error:
        raise UsageError(f"timm can't build {config.name}: {error!r}") from None
    head_weight = weights.get(_head_weight(sketch))
    if source is None and head_weight is not None:
        arguments["num_classes"] = len(head_weight)
    net = _built(config.name, arguments, pretrained=False)
    _check_fit(net.state_dict(), weights, f"{checkpoint} doesn't fit {config.name}")
    net.load_state_dict(weights)
    return net


def _built(name: str, arguments: dict[str, Any], *, pretrained: bool) -> Any:
    """timm forgets the arguments that shaped a model, and an export needs them."""
    net = timm.create_model(name, pretrained=pretrained, **arguments)
    source, place = parse_model_name(name)
    read = {"hf-hub": load_model_config_from_hf, "local-dir": load_model_config_from_path}.get(source)
    net.model_args = (read(place)[2] if read else {}) | arguments
    return net


def weights_in(folder: Path) -> list[Path]:
    """The files that could be a timm folder's weights."""
    files = sorted(folder.glob("*"))
    found = next((match for suffix in _SUFFIXES if (match := [f for f in files if f.suffix == suffix])), [])
    return [file for file in found if file.stem in ("model", "pytorch_model")] or found


def _only_weights_in(folder: Path) -> Path:
    found = weights_in(folder)
    if len(found) != 1 or not (folder / "config.json").is_file():
        raise UsageError(f"`model.name`: {folder} should hold a config.json and one weights file, as timm saves them")
    return found[0]


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Tensors only: nothing in the file is run."""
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
    if isinstance(data, dict):
        data = next((data[name] for name in _WRAPPERS if isinstance(data.get(name), dict)), data)
    if not (data and isinstance(data, dict) and all(isinstance(value, Tensor) for value in data.values())):
        raise UsageError(f"{path} holds no state dict, at its top or under {', '.join(_WRAPPERS)}")
    while prefix := next((p for p in _PREFIXES if all(name.startswith(p) for name in data)), None):
        data = {name.removeprefix(prefix): value for name, value in data.items()}
    return data


def _check_fit(wanted: dict[str, Tensor], given: dict[str, Tensor], complaint: str) -> None:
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
