"""One frozen network that any number of adapted weight sets run through."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from timm.data import resolve_model_data_config
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms.functional import rgb_to_grayscale

from ottad.config.schema import ModelConfig
from ottad.model import norms, runtime, vit
from ottad.model.flops import count_flops
from ottad.model.folding import Folding
from ottad.model.graphs import Graphs
from ottad.model.kernels import Kernels
from ottad.model.labels import class_names
from ottad.model.loading import load_network
from ottad.types import InputSpec, Pixels

Weights = dict[str, Tensor]


class Pass(NamedTuple):
    logits: Tensor  # (B, classes)
    features: Tensor  # (B, width): what the classifier reads
    stage_features: Tensor  # (B, sum of widths): each stage's normalised summary, if asked for


class Backbone:
    """The source weights are never written to: adapted ones stand in for them during a call.

    So a rollback is exact by construction, and sources share one copy. `flops` counts every pass.
    """

    def __init__(self, net: Any, config: ModelConfig) -> None:
        self.name = config.name
        self.device = runtime.pick_device(config.device)
        self.net = net.eval().requires_grad_(False).to(self.device, memory_format=torch.channels_last)
        self.source: Weights = {**dict(net.named_parameters()), **dict(net.named_buffers())}
        self.aliases = class_names(net, net.num_classes, config.labels)
        self.flops = 0

        data = resolve_model_data_config(net)
        self.channels, height, width = data["input_size"]
        self.input = InputSpec(height, width, data["crop_pct"], data["crop_mode"], data["interpolation"])
        mean, std = (torch.tensor(data[name], device=self.device).view(-1, 1, 1) for name in ("mean", "std"))
        self._scale, self._shift = 1 / std, -mean / std

        self._half = None if config.precision == "float32" else runtime.half_type(self.device)
        self._always_half = config.precision == "mixed" or self.device.type == "cuda"
        self.loss_scale = 1024.0 if self._half == torch.float16 else 1.0
        self._subset: Tensor | None = None
        self._backward_flops: dict[frozenset[str], int] = {}
        self._slots = {name: self._slot(name) for name in self.source}
        self.graphs = Graphs(self.device)
        self._folding = Folding()
        self._norms = norms.BatchNorms(net, self._folding.absorbs)
        self._kernels = Kernels(net, enabled=runtime.has_avx512(self.device), gradient_type=self._half or torch.float32)
        vit.shorten(net, self._kernels)
        classifier = net.get_classifier()
        layers = (classifier[0] if isinstance(classifier, tuple) else classifier).modules()
        self._classifier = [layer for layer in layers if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
        if self._kernels.enabled and self.statistic_names:
            sample = torch.rand(1, 3, height, width, generator=torch.Generator())
            self._folding.prepare(net, lambda: self._run(sample, {}, norms.STORED, stage_features=False).logits)

    @classmethod
    def load(cls, config: ModelConfig) -> "Backbone":
        return cls(load_network(config), config)

    @property
    def classes(self) -> int:
        return len(self.aliases)

    @property
    def precision(self) -> str:
        return str(self._half if self._half and self._always_half else torch.float32).removeprefix("torch.")

    @property
    def statistic_names(self) -> list[str]:
        return self._norms.buffers

    @cached_property
    def fingerprint(self) -> str:
        """Names the weights themselves, wherever they were loaded from."""
        digest = hashlib.sha256(f"{self.input.height}x{self.input.width}".encode())
        for _, parameter in sorted(self.net.named_parameters()):
            digest.update(parameter.cpu().contiguous().numpy())
        return digest.hexdigest()[:16]

    def keep_classes(self, indexes: Sequence[int]) -> None:
        """Drop the other logits before any softmax, as ImageNet-R asks."""
        self._subset = torch.tensor(indexes, device=self.device)
        self.aliases = [self.aliases[index] for index in indexes]
        self.graphs.clear()

    def head(self) -> tuple[Tensor, Tensor]:
        """The classifier's weight, (classes, width), and bias."""
        weight, bias = self._classifier.weight.flatten(1), self._classifier.bias
        kept = slice(None) if self._subset is None else self._subset
        return weight[kept], (weight.new_zeros(len(weight)) if bias is None else bias)[kept]

    def to_images(self, pixels: Sequence[Pixels]) -> Tensor:
        """(B, 3, H, W) in [0, 1] on the device, sent there as bytes in one copy."""
        cuda = self.device.type == "cuda"
        batch = torch.empty(len(pixels), *pixels[0].shape, dtype=torch.uint8, pin_memory=cuda)
        np.stack(pixels, out=batch.numpy())
        return batch.to(self.device, non_blocking=True).permute(0, 3, 1, 2).contiguous().float().div_(255)

    def denormalise(self, batch: Tensor) -> Tensor:
        """From what timm's transform makes back to images."""
        return (batch.to(self.device, torch.float32) - self._shift).div_(self._scale).expand(-1, 3, -1, -1)

    def __call__(
        self,
        images: Tensor,
        weights: Mapping[str, Tensor] | None = None,
        statistics: norms.Statistics = norms.STORED,
        *,
        grad: bool = False,
        stage_features: bool = False,
        low_precision: bool = False,
    ) -> Pass:
        """Run `images`, in [0, 1]. `low_precision` allows 16-bit arithmetic where the hardware is faster at it."""
        weights, count = weights or {}, len(images)
        half = self._half is not None and (low_precision or self._always_half)
        self._folding.active = not (weights or half or grad or statistics.mix)

        def run(inputs: Sequence[Tensor]) -> Pass:
            return self._run(inputs[0], dict(zip(weights, inputs[1:], strict=True)), statistics, stage_features)

        kind, inputs = (*weights, statistics, stage_features, half), [images, *weights.values()]
        with torch.set_grad_enabled(grad), torch.autocast(self.device.type, self._half, half, cache_enabled=False):
            # Tracked statistics are written in place, and a graph would write to its own copy.
            result = run(inputs) if statistics.track else Pass(*self.graphs(kind, run, inputs))
        self.flops += count * self.forward_flops
        if result.features.requires_grad:
            cost = count * self.backward_flops([name for name, value in weights.items() if value.requires_grad])
            reached = (result.logits, result.features)
            torch.autograd.graph.register_multi_grad_hook(reached, lambda _: self.spend(cost), mode="any")
        return result

    def spend(self, flops: int) -> None:
        self.flops += flops

    @cached_property
    def forward_flops(self) -> int:
        """For one frame."""
        return self._count({})

    def backward_flops(self, trained: Sequence[str]) -> int:
        """For one frame, with gradients for the `trained` parameters."""
        key = frozenset(trained)
        if key and key not in self._backward_flops:
            weights = {name: self.source[name].detach().requires_grad_() for name in key}
            self._backward_flops[key] = self._count(weights) - self.forward_flops
        return self._backward_flops.get(key, 0)

    def _count(self, weights: Weights) -> int:
        def run() -> None:
            blank = torch.zeros(1, 3, self.input.height, self.input.width, device=self.device)
            logits = self._run(blank, weights, norms.STORED, stage_features=False).logits
            if logits.requires_grad:
                logits.sum().backward()

        enabled, self._kernels.enabled, self._folding.active = self._kernels.enabled, False, False
        try:
            with torch.enable_grad():
                return count_flops(run)
        finally:
            self._kernels.enabled = enabled

    def _run(
        self, images: Tensor, weights: Mapping[str, Tensor], statistics: norms.Statistics, stage_features: bool
    ) -> Pass:
        self._norms.statistics = statistics
        read: list[Tensor] = []
        summaries: list[Tensor] = []
        with self._standing_in(weights), ExitStack() as hooks:
            hooks.enter_context(self._classifier.register_forward_pre_hook(lambda _, given: read.append(given[0])))
            for stage in self._stages if stage_features else ():
                hook = stage.register_forward_hook(lambda _, __, output: summaries.append(self._summary(output)))
                hooks.enter_context(hook)
            if self.channels == 1:
                images = rgb_to_grayscale(images)
            x = torch.addcmul(self._shift, images, self._scale)
            logits = self.net(x.contiguous(memory_format=torch.channels_last)).float()
        features = read[0].float()
        return Pass(
            logits if self._subset is None else logits[:, self._subset],
            features if features.ndim == 2 else self._pool(features),
            torch.cat(summaries, 1) if summaries else logits[:, :0],
        )

    @cached_property
    def _stages(self) -> list[nn.Module]:
        modules = dict(self.net.named_modules())
        names = [stage["module"] for stage in getattr(self.net, "feature_info", [])]
        return [modules[name] for name in names if name and name in modules]

    def _pool(self, x: Tensor) -> Tensor:
        if x.ndim == 3:
            return x[:, 0] if getattr(self.net, "cls_token", None) is not None else x.mean(1)
        return x.mean((1, 2) if str(getattr(self.net, "output_fmt", "")).endswith("NHWC") else (2, 3))

    def _summary(self, output: Tensor | tuple[Tensor, ...]) -> Tensor:
        pooled = self._pool(output if isinstance(output, Tensor) else output[0]).float()
        return functional.layer_norm(pooled, pooled.shape[1:])

    def _slot(self, name: str) -> tuple[dict[str, Any], str]:
        path, _, leaf = name.rpartition(".")
        module = self.net.get_submodule(path)
        return (module._parameters if leaf in module._parameters else module._buffers), leaf

    @contextmanager
    def _standing_in(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        def install(values: Mapping[str, Tensor]) -> None:
            for name in weights:
                table, leaf = self._slots[name]
                table[leaf] = values[name]

        install(weights)
        try:
            yield
        finally:
            install(self.source)
