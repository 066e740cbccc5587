"""What a model's own files say of its input and its classes, in the terms of timm's `pretrained_cfg`."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from torch import Tensor

from ottad.config.schema import ModelConfig
from ottad.errors import UsageError

_WARPED_FROM = 384  # ConvNeXt's processor crops only below this size
_NORMALISATIONS: list[tuple[Sequence[float], Sequence[float]]] = [
    (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD),
    (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD),
    ([0.5], [0.5]),
    ([0], [1]),
    ([0], [1 / 255]),
]
log = logging.getLogger(__name__)


def of_processor(given: Mapping[str, Any]) -> dict[str, Any]:
    """From the settings of one of transformers' image processors."""
    height, width, keeps_shape = _sides(given.get("size", 224))
    about: dict[str, Any] = {"crop_pct": 1.0, "crop_mode": "center" if keeps_shape else "squash"}
    if given.get("do_center_crop") and given.get("crop_size"):
        kept = _sides(given["crop_size"])
        about["crop_pct"], height, width = kept[0] / height, *kept[:2]
    elif share := given.get("crop_pct"):
        about |= {"crop_pct": share, "crop_mode": "center"} if height < _WARPED_FROM else {"crop_mode": "squash"}
    about["interpolation"] = Image.Resampling(given.get("resample", Image.Resampling.BILINEAR)).name.lower()
    scale = 255 * (given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 1)
    normalised = given.get("do_normalize", True) and given.get("image_mean") is not None
    for name, plain in (("mean", 0), ("std", 1)):
        values = given[f"image_{name}"] if normalised else plain
        about[name] = [value / scale for value in (values if isinstance(values, list | tuple) else [values])]
    return about | {"input_size": (3, height, width), "bgr": bool(given.get("do_flip_channel_order"))}


def _sides(size: Any) -> tuple[int, int, bool]:
    """And whether it names only the shorter one."""
    if isinstance(size, int):
        return size, size, False
    if shorter := size.get("shortest_edge"):
        return shorter, shorter, True
    return size["height"], size["width"], False


def of_batch(batch: Tensor) -> dict[str, Any]:
    """From a batch as a model takes it. Only the right normalisation leads back to whole grey levels."""
    about, sample = {"input_size": tuple(batch.shape[1:])}, batch[0].detach().flatten(1).cpu().double()
    for mean, std in _NORMALISATIONS:
        if len(mean) in (1, len(sample)):
            levels = 255 * (sample * torch.tensor(std)[:, None] + torch.tensor(mean)[:, None])
            if (levels - levels.round().clamp(0, 255)).abs().max() < 0.02:
                return about | {"mean": mean, "std": std}
    return about


def files_beside(file: Path) -> list[Path]:
    """Where a graph's two configs would be, then its labels."""
    named = (file.with_name(name) for name in ("config.json", "preprocessor_config.json"))
    return [*named, file.with_suffix(".txt"), file.with_name("labels.txt")]


def beside(file: Path) -> dict[str, Any]:
    """From timm's or transformers' config and a labels file, where they lie beside a graph."""
    about: dict[str, Any] = {}
    config_file, processor_file, *lists = files_beside(file)
    try:
        config, processor = _json(config_file), _json(processor_file)
        about |= of_processor(processor) if processor else config.get("pretrained_cfg", {})
        about["label_names"] = config.get("label_names") or config.get("id2label")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UsageError(f"the config beside {file} can't be read: {error!r}") from None
    return about | {"labels_file": next((each for each in lists if each.is_file()), None)}


def _json(file: Path) -> Any:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def note_assumption(about: Mapping[str, Any], config: ModelConfig) -> None:
    if "mean" not in about and not (config.mean and config.std):
        log.warning(
            "%s doesn't say how its input is normalised, so ImageNet's mean and deviation are assumed. "
            "If it was trained otherwise, set `model.mean` and `model.std`",
            config.name,
        )
