"""A network that can be called: it picks the precision and the back end, and counts every pass."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from ottad.backends.addition import NOTHING, Addition
from ottad.backends.compiled import Compiled
from ottad.backends.eager import Eager, Pass
from ottad.backends.flops import count_flops
from ottad.backends.graphs import Graphs
from ottad.config.schema import ModelConfig
from ottad.model import norms, runtime
from ottad.model.foreign import FAILURES, misfit
from ottad.model.loading import load_network
from ottad.model.network import Network, classifier

INPUT = "the input"
_FLOAT16_LOSS_SCALE = 1024.0  # or small gradients would round to nothing


class Backbone(Network):
    """Re-entrant: a call that starts during another gets a back end of its own."""

    def __init__(self, net: Any, config: ModelConfig) -> None:
        super().__init__(net, config)
        self.flops = 0
        self.graphs = Graphs(self.device)
        self._half = None if config.precision == "float32" else runtime.half_type(self.device)
        self._always_half = config.precision == "mixed" or self.device.type == "cuda"
        self.loss_scale = _FLOAT16_LOSS_SCALE if self._half == torch.float16 else 1.0
        self._counted: dict[tuple[frozenset[str], Addition], int] = {}
        self._idle: list[Eager] = []
        self._check_runs()
        self._compiled: dict[Addition, Compiled] = {}
        self._waits_for_compiler: bool | None = None  # until `compile` is called
        self.compiled = self._compiled_with(NOTHING)
        if config.backend == "eager":
            self.compiled.allowed = self.graphs.enabled = False

    @classmethod
    def load(cls, config: ModelConfig) -> Self:
        return cls(load_network(config), config)

    @property
    def precision(self) -> str:
        return str(self._half if self._half and self._always_half else torch.float32).removeprefix("torch.")

    def __call__(
        self,
        images: Tensor,
        weights: Mapping[str, Tensor] | None = None,
        statistics: norms.Statistics = norms.STORED,
        addition: Addition = NOTHING,
        *,
        grad: bool = False,
        stage_features: bool = False,
        low_precision: bool = False,
    ) -> Pass:
        """Run `images`, in [0, 1]. `low_precision` allows 16-bit arithmetic where the hardware is faster at it."""
        weights, count = weights or {}, len(images)
        fixed = not (grad or (self.statistic_names and statistics != norms.STORED))
        if fixed and (result := self._run_compiled(images, weights, addition, stage_features)):
            self.spend(count * self.forward_flops_with(addition))
            return result
        half = self._half is not None and (low_precision or self._always_half)

        def run(inputs: Sequence[Tensor]) -> Pass:
            return backend(inputs[0], dict(zip(weights, inputs[1:], strict=True)), statistics, stage_features, addition)

        kind, inputs = (*weights, statistics, addition, stage_features, half, self.classes), [images, *weights.values()]
        precision = torch.autocast(self.device.type, self._half, half, cache_enabled=False)
        with self._backend() as backend, torch.set_grad_enabled(grad), precision:
            # Tracked statistics are written in place, and a graph would write to its own copy.
            result = run(inputs) if statistics.track or statistics.own else Pass(*self.graphs(kind, run, inputs))
        self.spend(count * self.forward_flops_with(addition))
        if result.features.requires_grad:
            given = {INPUT: images, **weights}
            cost = count * self.backward_flops([name for name, value in given.items() if value.requires_grad], addition)
            reached = (result.logits, result.features)
            torch.autograd.graph.register_multi_grad_hook(reached, lambda _: self.spend(cost), mode="any")
        return result

    @cached_property
    def has_plain_head(self) -> bool:
        """Whether `head` alone turns the features into the logits. With two heads, it doesn't."""
        if isinstance(classifier(self.net), nn.Identity):
            return False
        logits, features, _ = self._in_float32(self._blank() + 0.5)
        weight, bias = self.head()
        fits = features.shape[1] == weight.shape[1]
        return fits and bool((functional.linear(features, weight, bias) - logits).norm() <= 0.01 * logits.norm())

    def compile(self, sample: Tensor | None = None) -> None:
        """Now, checked on a `sample` of images, or with none in the background while passes go on."""
        self._waits_for_compiler = sample is not None
        self.compiled.start(self.forward_flops, sample)

    def _compiled_with(self, addition: Addition) -> Compiled:
        if addition not in self._compiled:
            self._compiled[addition] = Compiled(self, addition, self._in_float32, half=self._half is not None)
        return self._compiled[addition]

    def _run_compiled(
        self, images: Tensor, weights: Mapping[str, Tensor], addition: Addition, stage_features: bool
    ) -> Pass | None:
        """An addition is compiled when it is first used. Its graph has stage features in place of its report."""
        if addition != NOTHING:
            if not (stage_features and self.compiled.allowed) or self._waits_for_compiler is None:
                return None
            self._compiled_with(addition).start(self.forward_flops, images if self._waits_for_compiler else None)
        return self._compiled[addition](images, weights, stage_features=stage_features)

    def _in_float32(self, images: Tensor, addition: Addition = NOTHING) -> Pass:
        """For checks: it isn't counted."""
        with self._backend() as backend, torch.no_grad():
            return backend(images, addition.fresh(self, torch.Generator()), norms.STORED, False, addition)

    def _blank(self) -> Tensor:
        return torch.zeros(1, 3, self.input.height, self.input.width, device=self.device)

    def _check_runs(self) -> None:
        try:
            _ = self.forward_flops
        except FAILURES as error:
            raise misfit(self.name, self.input.height, self.input.width, error) from None

    def spend(self, flops: int) -> None:
        self.flops += flops

    @cached_property
    def forward_flops(self) -> int:
        """For one frame."""
        return self.forward_flops_with(NOTHING)

    def forward_flops_with(self, addition: Addition) -> int:
        return self._count(frozenset(), addition) + self.opaque_flops

    def backward_flops(self, trained: Sequence[str], addition: Addition = NOTHING) -> int:
        """For one frame, with gradients for the `trained` parameters, which may include the `INPUT`."""
        return self._count(frozenset(trained), addition) - self._count(frozenset(), addition)

    def _count(self, trained: frozenset[str], addition: Addition) -> int:
        def run() -> None:
            seen = backend(self._blank().requires_grad_(INPUT in trained), weights, norms.STORED, False, addition)
            if seen.logits.requires_grad:
                (seen.logits.sum() + seen.stage_features.sum()).backward()

        if (trained, addition) not in self._counted:
            weights = addition.fresh(self, torch.Generator())
            known = self.source | weights
            weights |= {name: known[name].detach().requires_grad_() for name in trained & known.keys()}
            with self._backend() as backend, backend.countable(), torch.enable_grad():
                self._counted[trained, addition] = count_flops(run)
        return self._counted[trained, addition]

    def _new_backend(self) -> Eager:
        return Eager(self, gradient_type=self._half or torch.float32)

    @contextmanager
    def _backend(self) -> Iterator[Eager]:
        try:
            backend = self._idle.pop()
        except IndexError:
            backend = self._new_backend()
        try:
            yield backend
        finally:
            self._idle.append(backend)
