"""What a network is: its weights, its input, its head and its labels. It runs nothing."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import cv2
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms.functional import rgb_to_grayscale

from ottad.config.schema import ModelConfig
from ottad.errors import UsageError
from ottad.model import norms, runtime
from ottad.model.foreign import Foreign
from ottad.model.labels import class_names
from ottad.model.loading import CALIBRATION
from ottad.model.preprocessing import settle_preprocessing
from ottad.types import Pixels

Weights = dict[str, Tensor]


class Network:
    """`net` and its weights are never changed. So a rollback is exact, and all sources share one copy."""

    def __init__(self, net: Any, config: ModelConfig) -> None:
        self.name = config.name
        self.opaque_flops: int = getattr(net, "opaque_flops", 0)  # of a graph that torch can't see into
        self.memory_format: torch.memory_format = getattr(net, "memory_format", torch.channels_last)
        self.device = runtime.pick_device("cpu" if self.opaque_flops else config.device)
        self.net = net.eval().requires_grad_(False).to(self.device, memory_format=self.memory_format)
        self.source: Weights = {**dict(net.named_parameters()), **dict(net.named_buffers())}
        self.statistic_names = norms.statistic_names(net)
        self.one_logit = net.num_classes == 1
        self.multi_label = config.scores == "sigmoid" and not self.one_logit
        self.aliases = class_names(net, config.labels)
        self.own_calibration = own if config.place and (own := config.place / CALIBRATION).is_file() else None
        self.kept_classes: Tensor | slice = slice(None)

        self.input, self.channels, *moments = settle_preprocessing(net, config)
        self._overrides = config.model_dump(include={"mean", "std", "scores"}, exclude_defaults=True)
        mean, std = (torch.tensor(each, device=self.device).view(-1, 1, 1) for each in moments)
        self.deviation = std
        self._scale, self._shift = 1 / std, -mean / std

    @property
    def classes(self) -> int:
        return len(self.aliases)

    @cached_property
    def fingerprint(self) -> str:
        """Names the weights themselves, wherever they were loaded from, and how the user has them read."""
        digest = hashlib.sha256(f"{self.input.height}x{self.input.width}{self._overrides or ''}".encode())
        digest.update(getattr(self.net, "opaque_digest", b""))
        for _, parameter in sorted(self.net.named_parameters()):
            digest.update(parameter.cpu().contiguous().numpy())
        return digest.hexdigest()[:16]

    def keep_classes(self, indexes: Sequence[int]) -> None:
        """Drop the other logits before any softmax, as ImageNet-R asks."""
        self.kept_classes = torch.tensor(indexes, device=self.device)
        self.aliases = [self.aliases[index] for index in indexes]

    def head(self) -> tuple[Tensor, Tensor]:
        """The classifier's weight, (classes, width), and bias."""
        if isinstance(layer := classifier(self.net), nn.Identity):
            raise UsageError(f"this method needs a linear classifier, and none of {self.name}'s can be reached")
        weight = layer.weight.flatten(1)
        bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias
        return self.by_class(weight.T).T, self.by_class(bias)

    def by_class(self, outputs: Tensor) -> Tensor:
        """A column for each class. Beside a zero, one logit's softmax is its sigmoid."""
        return functional.pad(outputs, (1, 0)) if self.one_logit else outputs[..., self.kept_classes]

    def scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.multi_label else logits.softmax(1)

    def verdicts(self, logits: Tensor) -> tuple[list[int], list[float]]:
        """Each frame's answer as a number, and its probability. A set of labels is as sure as its closest call."""
        if self.multi_label:
            answers = [hash(tuple(present)) for present in (logits > 0).tolist()]
            return answers, logits.abs().amin(1).sigmoid().tolist()
        scores, classes = logits.softmax(1).max(1)
        return classes.tolist(), scores.tolist()

    @property
    def choices(self) -> int:
        """How many answers a verdict's probability is shared between."""
        return 2 if self.multi_label else self.classes

    def to_images(self, pixels: Sequence[Pixels]) -> Tensor:
        """(B, 3, H, W) in [0, 1] on the device, sent there as bytes in one copy."""
        cuda = self.device.type == "cuda"
        batch = torch.empty(len(pixels), 3, *pixels[0].shape[:2], dtype=torch.uint8, pin_memory=cuda)
        for frame, planes in zip(pixels, batch.numpy(), strict=True):
            cv2.split(frame, list(planes))
        return batch.to(self.device, non_blocking=True).float().div_(255)

    def normalise(self, images: Tensor) -> Tensor:
        """From images to what the network reads."""
        if self.channels == 1:
            images = rgb_to_grayscale(images)
        return torch.addcmul(self._shift, images, self._scale).contiguous(memory_format=self.memory_format)

    def denormalise(self, batch: Tensor) -> Tensor:
        """From what timm's transform makes back to images."""
        return (batch.to(self.device, torch.float32) - self._shift).div_(self._scale).expand(-1, 3, -1, -1)


def classifier(net: Any) -> nn.Linear | nn.Conv2d | nn.Identity:
    """The layer that gives the logits. Of two heads, it is the first one's."""
    head = net.get_classifier()
    if isinstance(net, Foreign) and isinstance(head, nn.Identity):
        return head
    layers = (head[0] if isinstance(head, tuple) else head).modules()
    if not (linear := [layer for layer in layers if isinstance(layer, nn.Linear | nn.Conv2d)]):
        raise UsageError(f"{type(net).__name__} has no linear classifier, so its output isn't a score for each class")
    return linear[-1]
