"""Any module that maps images to scores, behind as much of timm's interface as ottad uses."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from ottad.config.schema import ModelConfig
from ottad.errors import UsageError
from ottad.model import runtime

USUAL: dict[str, Any] = {
    "input_size": (3, 224, 224),
    "mean": IMAGENET_DEFAULT_MEAN,
    "std": IMAGENET_DEFAULT_STD,
    "crop_pct": 1.0,
    "crop_mode": "squash",
    "interpolation": "bilinear",
}
"""How a model is read that says nothing of it."""
FAILURES = (RuntimeError, AssertionError, ValueError, TypeError, IndexError, AttributeError)
"""What a network may raise on a picture that doesn't suit it."""


class Foreign(nn.Module):
    """`about` has the keys of timm's `pretrained_cfg`, and `bgr`. The rest is learned by watching a pass."""

    def __init__(self, inner: nn.Module, about: Mapping[str, Any], config: ModelConfig) -> None:
        super().__init__()
        self.inner, self.no_head = inner.eval(), nn.Identity()
        self.pretrained_cfg = cfg = USUAL | dict(about)
        if config.input_size:
            cfg["input_size"] = (cfg["input_size"][0], config.input_size, config.input_size)
        if cfg["input_size"][0] == 1 and "mean" not in about:
            cfg |= {"mean": (0.5,), "std": (0.5,)}
        self.memory_format = torch.contiguous_format
        self._head, self._gives_probabilities = "no_head", False
        device = next((each.device for each in inner.parameters()), torch.device("cpu"))
        sample = torch.rand(2, *cfg["input_size"], generator=torch.Generator()).to(device)
        with torch.no_grad():
            self._watch(sample, config.name)
            self._try_channels_last(sample)

    def forward(self, x: Tensor) -> Tensor:
        scores = self._scores(x)
        return self.no_head(scores.float().clamp(min=1e-30).log() if self._gives_probabilities else scores)

    def get_classifier(self) -> nn.Module:
        return self.get_submodule(self._head)

    def _scores(self, x: Tensor) -> Any:
        output = self.inner(x.flip(1) if self.pretrained_cfg.get("bgr") else x)
        if isinstance(output, Mapping):
            output = output.get("logits", next(iter(output.values())))
        output = output[0] if isinstance(output, tuple | list) else output
        if isinstance(output, Tensor) and output.ndim and output.shape[2:].numel() == 1:
            return output.reshape(len(output), -1)
        return output

    def _watch(self, sample: Tensor, name: str) -> None:
        widths: list[tuple[str, int]] = []
        with ExitStack() as hooks:
            for path, layer in self.named_modules():
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    seen = path, len(layer.weight)
                    hooks.enter_context(layer.register_forward_pre_hook(lambda *_, seen=seen: widths.append(seen)))
            try:
                scores = self._scores(sample)
            except FAILURES as error:
                raise misfit(name, sample.shape[2], sample.shape[3], error) from None
        if not (isinstance(scores, Tensor) and scores.ndim == 2 and len(scores) == 2 and scores.is_floating_point()):
            gives = f"{scores.dtype} {list(scores.shape)}" if isinstance(scores, Tensor) else type(scores).__name__
            raise UsageError(f"{name} doesn't classify: for two pictures it gives {gives}, not a score for each class")
        self.num_classes = scores.shape[1]
        self._gives_probabilities = self.num_classes > 1 and bool(
            (scores >= 0).all() and ((scores.sum(1) - 1).abs() < 0.01).all()
        )
        if widths and widths[-1][1] == self.num_classes:
            self._head = widths[-1][0]

    def _try_channels_last(self, sample: Tensor) -> None:
        """It is faster, but code that calls `view` may not allow it."""
        for layout in (torch.channels_last, torch.contiguous_format):
            self.memory_format = layout
            try:
                self.to(memory_format=layout)(sample.contiguous(memory_format=layout))
            except RuntimeError:
                continue
            return


def misfit(name: str, height: int, width: int, error: Exception) -> Exception:
    """What to raise when a network fails on its first picture."""
    if runtime.is_out_of_memory(error) or "CUDA" in str(error):
        return error
    cause = str(error).partition("\n")[0]
    return UsageError(f"{name} can't classify a picture of {width}x{height}; check `model.input_size`: {cause}")
