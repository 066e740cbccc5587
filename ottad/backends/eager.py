"""Running a network in PyTorch, with any weights standing in for its own."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ottad.backends import vit
from ottad.backends.addition import NOTHING, Addition
from ottad.backends.batch_norms import BatchNorms
from ottad.backends.folding import Folding
from ottad.backends.kernels import Kernels
from ottad.model import norms, runtime
from ottad.model.network import Network, classifier


class Pass(NamedTuple):
    logits: Tensor  # (B, classes)
    features: Tensor  # (B, width): what the classifier reads
    stage_features: Tensor  # (B, sum of widths): each stage's normalised summary if asked, or an addition's report


class Eager:
    """One pass at a time. It reroutes layers in a copy of the modules, which shares the network's tensors."""

    def __init__(self, network: Network, gradient_type: torch.dtype, *, plain: bool = False) -> None:
        """`plain` keeps to the operations that a compiler knows."""
        self._network = network
        self.net = net = copy.deepcopy(network.net, {id(tensor): tensor for tensor in network.source.values()})
        self._slots = {name: self._slot(name) for name in network.source}
        self._classifier = classifier(net)
        modules = dict(net.named_modules())
        stages = [stage["module"] for stage in getattr(net, "feature_info", [])]
        self._stages: list[nn.Module] = [modules[name] for name in stages if name and name in modules]

        self._folding = Folding()
        self._norms = BatchNorms(net, self._folding.absorbs)
        packs = runtime.has_avx512(network.device) and network.memory_format == torch.channels_last and not plain
        self._kernels = Kernels(net, enabled=packs, gradient_type=gradient_type)
        self._addition = NOTHING
        vit.shorten(net, self._kernels, lambda: 1 + self._addition.tokens)
        if network.device.type == "cpu" and not (packs or plain):
            vit.embed_by_product(net)
        if self._kernels.enabled and network.statistic_names:
            sample = torch.rand(1, 3, network.input.height, network.input.width, generator=torch.Generator())
            self._folding.prepare(net, lambda: net(network.normalise(sample)))

    def __call__(
        self,
        images: Tensor,
        weights: Mapping[str, Tensor],
        statistics: norms.Statistics,
        stage_features: bool,
        addition: Addition = NOTHING,
    ) -> Pass:
        """Under the caller's gradient mode and precision."""
        plain = not (weights or statistics.mix or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        self._folding.active, self._norms.statistics, self._addition = plain, statistics, addition
        read: list[Tensor] = []
        summaries: list[Tensor] = []
        report: list[Tensor] = []
        with self._standing_in(weights), ExitStack() as hooks:
            for name, added in addition.hooks(weights, report).items():
                hook = self.net.get_submodule(name).register_forward_hook(partial(_on_first_input, added))
                hooks.enter_context(hook)
            hooks.enter_context(self._classifier.register_forward_pre_hook(lambda _, given: read.append(given[0])))
            for stage in self._stages if stage_features else ():
                hook = stage.register_forward_hook(lambda _, __, output: summaries.append(self._summary(output)))
                hooks.enter_context(hook)
            logits = self.net(self._network.normalise(images)).float()
        # A graph with a fixed batch size runs piece by piece.
        features = self._pool((read[0] if len(read) == 1 else torch.cat(read)[: len(images)]).float())
        # Some networks name no stages, and some fold a frame's patches into the batch.
        summaries = [each.float() for each in (summaries if stage_features else report) if len(each) == len(images)]
        stages = torch.cat(summaries or [self._summary(features) if stage_features else logits[:, :0]], 1)
        return Pass(self._network.by_class(logits), features, stages)

    @contextmanager
    def countable(self) -> Iterator[None]:
        """Through torch's own layers, which its FLOP counter knows."""
        enabled, self._kernels.enabled = self._kernels.enabled, False
        try:
            yield
        finally:
            self._kernels.enabled = enabled

    def _pool(self, x: Tensor) -> Tensor:
        if x.ndim == 2:
            return x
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
            for name in weights.keys() & self._slots.keys():
                table, leaf = self._slots[name]
                table[leaf] = values[name]

        install(weights)
        try:
            yield
        finally:
            install(self._network.source)


def _on_first_input(hook: Callable[..., Tensor | None], _: nn.Module, given: tuple[Tensor], output: Tensor) -> Any:
    return hook(given[0], output)
