"""What a network is: its weights, its input, its head and its labels. It runs nothing."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from timm.data import resolve_model_data_config
from torch import Tensor, nn
from torchvision.transforms.functional import rgb_to_grayscale

from ottad.config.schema import ModelConfig
from ottad.model import norms, runtime
from ottad.model.labels import class_names
from ottad.types import InputSpec, Pixels

Weights = dict[str, Tensor]


class Network:
    """`net` and its weights are never changed. So a rollback is exact, and all sources share one copy."""

    def __init__(self, net: Any, config: ModelConfig) -> None:
        self.name = config.name
        self.device = runtime.pick_device(config.device)
        self.net = net.eval().requires_grad_(False).to(self.device, memory_format=torch.channels_last)
        self.source: Weights = {**dict(net.named_parameters()), **dict(net.named_buffers())}
        self.statistic_names = norms.statistic_names(net)
        self.aliases = class_names(net, net.num_classes, config.labels)
        self.kept_classes: Tensor | slice = slice(None)

        data = resolve_model_data_config(net)
        self.channels, height, width = data["input_size"]
        self.input = InputSpec(height, width, data["crop_pct"], data["crop_mode"], data["interpolation"])
        mean, std = (torch.tensor(data[name], device=self.device).view(-1, 1, 1) for name in ("mean", "std"))
        self._scale, self._shift = 1 / std, -mean / std

    @property
    def classes(self) -> int:
        return len(self.aliases)

    @cached_property
    def fingerprint(self) -> str:
        """Names the weights themselves, wherever they were loaded from."""
        digest = hashlib.sha256(f"{self.input.height}x{self.input.width}".encode())
        for _, parameter in sorted(self.net.named_parameters()):
            digest.update(parameter.cpu().contiguous().numpy())
        return digest.hexdigest()[:16]

    def keep_classes(self, indexes: Sequence[int]) -> None:
        """Drop the other logits before any softmax, as ImageNet-R asks."""
        self.kept_classes = torch.tensor(indexes, device=self.device)
        self.aliases = [self.aliases[index] for index in indexes]

    def head(self) -> tuple[Tensor, Tensor]:
        """The classifier's weight, (classes, width), and bias."""
        layer = classifier(self.net)
        weight = layer.weight.flatten(1)
        bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias
        return weight[self.kept_classes], bias[self.kept_classes]

    def to_images(self, pixels: Sequence[Pixels]) -> Tensor:
        """(B, 3, H, W) in [0, 1] on the device, sent there as bytes in one copy."""
        cuda = self.device.type == "cuda"
        batch = torch.empty(len(pixels), *pixels[0].shape, dtype=torch.uint8, pin_memory=cuda)
        np.stack(pixels, out=batch.numpy())
        return batch.to(self.device, non_blocking=True).permute(0, 3, 1, 2).contiguous().float().div_(255)

    def normalise(self, images: Tensor) -> Tensor:
        """From images to what the network reads."""
        if self.channels == 1:
            images = rgb_to_grayscale(images)
        return torch.addcmul(self._shift, images, self._scale).contiguous(memory_format=torch.channels_last)

    def denormalise(self, batch: Tensor) -> Tensor:
        """From what timm's transform makes back to images."""
        return (batch.to(self.device, torch.float32) - self._shift).div_(self._scale).expand(-1, 3, -1, -1)


def classifier(net: Any) -> nn.Linear | nn.Conv2d:
    """The layer that gives the logits. Of two heads, it is the first one's."""
    head = net.get_classifier()
    layers = (head[0] if isinstance(head, tuple) else head).modules()
    return [layer for layer in layers if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
