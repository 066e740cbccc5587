"""ottad's engine around a model, with no daemon."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ottad import methods
from ottad.auto.look import as_pixels
from ottad.backends.backbone import Backbone
from ottad.config.loader import load_config
from ottad.engine import Engine
from ottad.errors import UsageError
from ottad.model.foreign import Foreign
from ottad.model.formats import descriptions
from ottad.model.formats.timm_models import has_timms_head
from ottad.stream.geometry import Cutter
from ottad.stream.splitter import Splitter
from ottad.types import Frame, Pixels
from ottad.views import WHOLE


class Adaptive:
    """Call it as you would `model`, on one stream's frames in order. It works on a copy, on `model`'s device.

    `settings` are dotted config keys, such as `{"budget.compute_ratio": 2}`.
    """

    def __init__(
        self,
        model: nn.Module,
        method: str = "auto",
        *,
        calibration: str | Path | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        about = getattr(model, "pretrained_cfg", {})
        folder = about.get("source") == "local-dir" and f"local-dir:{about['file']}"
        given = {
            "model.name": folder or about.get("architecture", type(model).__name__),
            "model.device": str(next((each.device for each in model.parameters()), "cpu")),
            "adapt.method": method,
            "adapt.calibration": calibration and str(calibration),
        }
        self._config = load_config(None, {**given, **(settings or {})})
        methods.find(self._config.adapt.method)
        with torch.inference_mode(False):
            self._net: Any = copy.deepcopy(model)
        self.health: list[str] = []
        self.reliable: list[bool] = []
        self._engine = self._start(None) if about else None

    @property
    def engine(self) -> Engine:
        """For a module that isn't timm's it waits for the first call, whose batch may show what the module reads."""
        self._engine = self._engine or self._start(None)
        return self._engine

    @torch.inference_mode(False)
    def _start(self, batch: Tensor | None) -> Engine:
        net, config = self._net, self._config
        if hasattr(net, "pretrained_cfg"):
            net.has_timms_head = has_timms_head(net)
        else:
            labels = getattr(getattr(net, "config", None), "id2label", None)
            about = {"label_names": labels} | ({} if batch is None else descriptions.of_batch(batch))
            descriptions.note_assumption(about, config.model)
            net = Foreign(net, about, config.model)
        engine = Engine(Backbone(net, config.model), config)
        engine.model.compile()
        self._split = Splitter({WHOLE: Cutter(engine.model.input)})
        return engine

    @property
    def labels(self) -> list[str]:
        return [names[0] for names in self.engine.model.aliases]

    @torch.inference_mode(False)
    @torch.enable_grad()
    def __call__(self, batch: Tensor | Sequence[Pixels | Image.Image]) -> Tensor:
        """Logits for a batch as the model takes it, or for a list of RGB images of any size."""
        if self._engine is None and isinstance(batch, Tensor) and batch.ndim == 4 and batch.numel():
            self._engine = self._start(batch)
        model = self.engine.model
        if not len(batch):
            return torch.empty(0, model.net.num_classes, device=model.device)
        images: Tensor | list[Pixels]
        if isinstance(batch, Tensor):
            images, frames = self._from_tensor(batch)
        else:
            frames = [self._frame(_rgb(image)) for image in batch]
            images = [frame.pixels for frame in frames]
        health, scenes = [frame.health for frame in frames], [frame.scene for frame in frames]
        answers = self.engine.predict(images, health, scenes=scenes)
        self.engine.update()
        self.health = [note.health for note in answers.notes]
        self.reliable = [note.doubt is None for note in answers.notes]
        logits = answers.logits.diff() if model.one_logit else answers.logits
        return logits.to(model.device, copy=True)

    def _frame(self, picture: Pixels) -> Frame:
        return self._split(picture).frames[0]

    def _from_tensor(self, batch: Tensor) -> tuple[Tensor, list[Frame]]:
        model = self.engine.model
        shape = (model.channels, model.input.height, model.input.width)
        if batch.shape[1:] != shape or not batch.is_floating_point():
            raise UsageError(
                f"expected a normalised float batch of shape (N, {str(shape)[1:]}, not {tuple(batch.shape)}"
            )
        images = model.denormalise(batch.detach())
        finite = images.sum((1, 2, 3)).isfinite().tolist()
        frames = [*map(self._frame, as_pixels(images))]
        return images, [
            frame if ok else replace(frame, health="invalid") for frame, ok in zip(frames, finite, strict=True)
        ]


def _rgb(image: Pixels | Image.Image) -> Pixels:
    pixels = np.asarray(image.convert("RGB") if isinstance(image, Image.Image) else image)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
        raise UsageError(f"expected 8-bit RGB images of shape (height, width, 3), not {pixels.dtype} {pixels.shape}")
    return pixels
