"""transformers' image classifiers and CLIP, from the hub or a folder. Code that comes with a model is never run."""

import pickle
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError

from ottad.config.schema import ModelConfig
from ottad.errors import UsageError
from ottad.model.checkpoints import load_strictly, read_checkpoint
from ottad.model.foreign import Foreign
from ottad.model.formats import clip_models, descriptions


def load(config: ModelConfig) -> Foreign:
    try:
        import transformers
    except ImportError:
        raise UsageError(
            f'{config.name} is a transformers model. In ottad\'s folder, run: pip install ".[transformers]"'
        ) from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    place, revision = (config.place, "") if config.place else config.name.partition(":")[2].partition("@")[::2]
    how = {"revision": revision or "main", "trust_remote_code": False}
    try:
        is_clip = transformers.AutoConfig.from_pretrained(place, **how).architectures == ["CLIPModel"]
        kind: Any = transformers.CLIPModel if is_clip else transformers.AutoModelForImageClassification
        net, report = kind.from_pretrained(
            place, dtype=torch.float32, weights_only=True, output_loading_info=True, **how
        )
        if missing := sorted(report["missing_keys"]):
            raise UsageError(f"{config.name} doesn't classify: it has no trained `{missing[0]}`")
        processor = transformers.AutoImageProcessor.from_pretrained(place, **how)
    except (ValueError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise UsageError(f"{config.name} is not an image classifier that transformers can load: {cause}") from None
    if config.checkpoint:
        load_strictly(net, read_checkpoint(config.checkpoint).weights, f"{config.checkpoint} doesn't fit {config.name}")
    about = descriptions.of_processor(processor.to_dict()) | _normalisation(processor)
    if is_clip:
        net, origin = clip_models.classifier(net, place, how, config)
        return Foreign(net, about | origin, config)
    if net.config.problem_type == "multi_label_classification" and config.scores != "sigmoid":
        raise UsageError(f"{config.name} was trained on several labels a picture; set `model.scores: sigmoid`")
    return Foreign(net, about | {"label_names": net.config.id2label}, config)


def _normalisation(processor: Any) -> dict[str, Any]:
    """Processors have many switches for it, so it is read off what they make of black, white and red."""
    plain = [Image.new("RGB", (256, 256), colour) for colour in ("black", "white", "red")]
    made = np.asarray(processor(plain, return_tensors="pt")["pixel_values"])
    black, white, red = made[:, :, made.shape[2] // 2, made.shape[3] // 2]
    bgr = bool(red[0] == black[0])
    std = 1 / (white - black)
    mean, std = (each[:: -1 if bgr else 1].round(6).tolist() for each in (-black * std, std))
    return {"input_size": made.shape[1:], "mean": mean, "std": std, "bgr": bgr}
