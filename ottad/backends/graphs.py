"""Passes recorded as CUDA graphs. A small batch takes a GPU less time to compute than Python takes to launch it."""

import logging
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Tensors = Sequence[Tensor]
Function = Callable[[Tensors], Tensors]

_USES_BEFORE_RECORDING = 3
_MOST_RECORDINGS = 64
_MOST_WEIGHT_BYTES = 4e6  # each recording has its own copy, so whole networks are left out
log = logging.getLogger(__name__)


class Graphs:
    """Runs a function of a batch and some weights, from a recording once the same kind of call has come a few times.

    Recordings share their working memory. So while one waits for its backward pass, other passes with gradients run
    eagerly.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.enabled = device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if self.enabled else None
        self._in_use = threading.Lock()
        self.clear()

    def clear(self) -> None:
        self.recordings: dict[Hashable, Recording] = {}
        self._uses: Counter[Hashable] = Counter()
        self._pools: dict[bool, Any] = {}
        self._awaiting_backward: Callable[[], object] = lambda: None

    @contextmanager
    def paused(self) -> Iterator[None]:
        with self._in_use:
            yield

    def __call__(self, kind: Hashable, function: Function, inputs: Tensors) -> Tensors:
        """`kind` must tell apart all functions, and all sets of weights, that differ in more than their values."""
        if not (self.enabled and self._in_use.acquire(blocking=False)):
            return function(inputs)
        try:
            return self._run(kind, function, inputs)
        finally:
            self._in_use.release()

    def _run(self, kind: Hashable, function: Function, inputs: Tensors) -> Tensors:
        trained = tuple(torch.is_grad_enabled() and each.requires_grad for each in inputs)
        if any(trained) and self._awaiting_backward() is not None:
            return function(inputs)
        key = (kind, trained, inputs[0].shape, inputs[0].dtype)
        self._uses[key] += 1
        if self._uses[key] == _USES_BEFORE_RECORDING:
            self._record(key, function, inputs, trained)
        if (recording := self.recordings.get(key)) is None:
            return function(inputs)
        if not any(trained):
            return recording.forward(inputs)
        token = torch.empty(1)  # autograd keeps it for just as long as it would keep activations
        self._awaiting_backward = weakref.ref(token.untyped_storage())
        outputs: Tensors = _Replay.apply(recording, [token], *inputs)
        return outputs

    def _record(self, key: Hashable, function: Function, inputs: Tensors, trained: Sequence[bool]) -> None:
        if len(self.recordings) >= _MOST_RECORDINGS or sum(each.nbytes for each in inputs[1:]) > _MOST_WEIGHT_BYTES:
            return
        recording = Recording(inputs, trained)
        with self._own_stream():
            if recording.waits_for_device(function):
                log.debug("a pass of %d frames reads values back, so it can't be a CUDA graph", len(inputs[0]))
                return
            recording.record(function, self._pools.setdefault(any(trained), torch.cuda.graph_pool_handle()))
        self.recordings[key] = recording

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize(self._device)


class Recording:
    """A graph reads and writes fixed addresses, so inputs are copied in and results are copied out."""

    def __init__(self, inputs: Tensors, trained: Sequence[bool]) -> None:
        self._inputs = [each.detach().clone().requires_grad_(flag) for each, flag in zip(inputs, trained, strict=True)]
        self._trained = [each for each in self._inputs if each.requires_grad]
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()

    def waits_for_device(self, function: Function) -> bool:
        """A trial run, which also lets the libraries choose their kernels. A recording that fails can't be undone."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            before = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                outputs = function(self._inputs)
                self._output_grads = [torch.zeros_like(each) for each in outputs]
                self._differentiate(outputs)
            finally:
                torch.cuda.set_sync_debug_mode(before)
        return any("called a synchronizing" in str(each.message) for each in caught)

    def record(self, function: Function, pool: Any) -> None:
        with _capturing(self._forward, pool):
            outputs = function(self._inputs)
        if self._trained:
            with _capturing(self._backward, pool):
                self._grads = self._differentiate(outputs)
        self._outputs = [each.detach() for each in outputs]

    def _differentiate(self, outputs: Tensors) -> Tensors:
        pairs = [pair for pair in zip(outputs, self._output_grads, strict=True) if pair[0].requires_grad]
        if not pairs:
            return []
        reached, given = zip(*pairs, strict=True)
        with torch.autocast("cuda", enabled=False):
            return torch.autograd.grad(reached, self._trained, given, materialize_grads=True)

    def forward(self, inputs: Tensors) -> Tensors:
        with torch.no_grad():
            self._inputs[0].copy_(inputs[0])
            if inputs[1:]:
                torch._foreach_copy_(self._inputs[1:], list(inputs[1:]))
        self._forward.replay()
        return tuple(each.clone() for each in self._outputs)

    def backward(self, output_grads: Tensors) -> list[Tensor | None]:
        torch._foreach_copy_(self._output_grads, list(output_grads))
        self._backward.replay()
        copies = iter(torch._foreach_mul(list(self._grads), 1))
        return [next(copies) if each.requires_grad else None for each in self._inputs]


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    graph.capture_begin(pool, capture_error_mode="thread_local")  # the page's thread may read a frame meanwhile
    try:
        yield
    finally:
        graph.capture_end()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, keep: list[Tensor], *inputs: Tensor) -> Tensors:
        ctx.recording = recording
        ctx.save_for_backward(*keep)
        return recording.forward(inputs)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        recording, ctx.recording = ctx.recording, None
        if recording is None:
            raise RuntimeError("a pass on a GPU can be differentiated only once: add its losses up first")
        return None, None, *recording.backward(output_grads)
