"""From a model's name to a network that has all its trained weights."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HFValidationError

from ottad.config.model import GRAPH_SUFFIXES, ModelConfig
from ottad.errors import OttadError, UsageError
from ottad.model.formats import (
    descriptions,
    onnx_files,
    pt2_files,
    timm_models,
    torchvision_models,
    transformers_models,
)

CALIBRATION = "ottad.calibration"
"""In a folder from `ottad train`."""


def load_network(config: ModelConfig) -> Any:
    place = config.place
    if config.name.startswith("torchvision:"):
        return torchvision_models.load(config)
    if place and not place.exists():
        raise UsageError(f"`model.name`: {place} doesn't exist. A name on the hub is written hf-hub:OWNER/NAME")
    if place and place.is_file():
        return _from_file(place, config)
    try:
        return (transformers_models if _is_transformers(config) else timm_models).load(config)
    except HFValidationError:
        raise UsageError("`model.name`: a model on the hub is written hf-hub:OWNER/NAME") from None
    except OSError as error:
        if place:
            raise UsageError(f"can't read {place}: {str(error).splitlines()[0]}") from None
        raise OttadError(
            f"can't fetch {config.name}: {str(error).splitlines()[0]}\n"
            "Check `model.name`. To start offline, run `ottad fetch` once with a network."
        ) from None


def _from_file(file: Path, config: ModelConfig) -> Any:
    if file.suffix.lower() not in GRAPH_SUFFIXES:
        raise UsageError(
            f"`model.name`: {file} is not an .onnx or .pt2 file. Weights alone go in `model.checkpoint`, with their "
            "architecture in `model.name`; export other models to ONNX"
        )
    if config.checkpoint:
        raise UsageError(f"{file} has its own weights; leave out `model.checkpoint`")
    return (onnx_files if file.suffix.lower() == ".onnx" else pt2_files).load(file, config)


def _is_transformers(config: ModelConfig) -> bool:
    scheme, _, repository = config.name.partition(":")
    if config.place:
        file = config.place / "config.json"
    elif scheme in ("hf-hub", "hf_hub") and not repository.startswith("timm/"):
        repository, _, revision = repository.partition("@")
        file = Path(hf_hub_download(repository, "config.json", revision=revision or None))
    else:
        return False
    try:
        about = json.loads(file.read_bytes()) if file.exists() else {}
        return "model_type" in about and about["model_type"] != "timm_wrapper"
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{file} is not a model's config: {error}") from None


def model_files(config: ModelConfig) -> list[Path]:
    """Those of the user's own that it is read from."""
    files, place = [*filter(None, (config.checkpoint, config.labels))], config.place
    if place and place.is_dir():
        named = (place / name for name in ("config.json", "preprocessor_config.json", CALIBRATION))
        return [*files, *named, *timm_models.weights_in(place)]
    if place:  # ONNX may keep its weights in a second file
        return [*files, place, place.with_name(f"{place.name}.data"), *descriptions.files_beside(place)]
    return files
