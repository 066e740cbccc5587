"""timm's own models: by name, from the hub or from a folder."""

from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open
from timm.models import load_model_config_from_hf, parse_model_name
from timm.models._hub import load_model_config_from_path

from ottad.config.schema import ModelConfig
from ottad.errors import UsageError, suggest
from ottad.model.checkpoints import load_strictly, read_checkpoint

_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".tar")


def load(config: ModelConfig) -> Any:
    try:
        source, name = parse_model_name(config.name)
    except (AssertionError, ValueError):
        raise UsageError(
            "`model.name` should be a timm name, a model's folder or file, hf-hub:OWNER/NAME or torchvision:NAME"
        ) from None
    if source is None:
        _check_name(name, pretrained=config.checkpoint is None)
    try:
        net = _create(config, source, name)
    except KeyError as error:
        raise UsageError(f"{config.name} is neither timm's nor transformers': its config.json has no {error}") from None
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
        hint = suggest(architecture, timm.list_models())
        raise UsageError(f"`model.name`: there is no such folder, and timm has no model `{architecture}`{hint}")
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
    weights, labels = read_checkpoint(checkpoint)
    try:
        with torch.device("meta"):
            sketch = timm.create_model(config.name, **arguments)
    except (OSError, RuntimeError, TypeError, ValueError, AssertionError) as error:
        raise UsageError(f"timm can't build {config.name}: {error!r}") from None
    head_weight = weights.get(_head_weight(sketch))
    if source is None and head_weight is not None:
        arguments["num_classes"] = len(head_weight)
    net = _built(config.name, arguments, pretrained=False)
    load_strictly(net, weights, f"{checkpoint} doesn't fit {config.name}")
    if labels and len(labels) == net.num_classes:
        net.pretrained_cfg["label_names"] = labels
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
