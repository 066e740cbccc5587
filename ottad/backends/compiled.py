"""Passes with no gradient, through OpenVINO once it is ready. Until then, and if it never is, they stay eager."""

import logging
import os
import shutil
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from ottad.backends import conversion
from ottad.backends.addition import Addition
from ottad.backends.conversion import ConversionError
from ottad.backends.eager import Pass
from ottad.budget.headroom import system_headroom
from ottad.model.network import Network
from ottad.model.program import Floats, Program, has_bfloat16, read_graph

_LEAST_FLOPS = 2e7  # a smaller network takes less time than calling it does
_FRAMES_BEFORE_CONVERTING = 256
_FRAMES_BEFORE_BUILDING = 128  # for each set of BatchNorm weights but the source's
_MOST_PROGRAMS, _MOST_COUNTED = 8, 64
_SPARE_BYTES, _COPIES_OF_WEIGHTS = 1e9, 6  # for the converter, and for the programs
_MOST_ERROR = {"f32": 0.002, "bf16": 0.03}  # relative, in logits and in features
_SLOWEST = 1.5  # over eager, with room for a busy machine
log = logging.getLogger(__name__)


class Compiled:
    """LayerNorm's weights and an addition's are inputs of one program.

    BatchNorm's are built into a program for each set that lasts.
    """

    def __init__(
        self, network: Network, addition: Addition, eager: Callable[[Tensor, Addition], Pass], *, half: bool
    ) -> None:
        """`eager` runs the source weights in float32, from any thread. `half` allows bfloat16 if it passes a check."""
        self._network, self._addition, self._eager, self._half = network, addition, eager, half
        self._inputs = conversion.inputs(network, addition)
        self._known, self._built_in = frozenset(self._inputs), bool(network.statistic_names)
        self.allowed = network.device.type == "cpu" and not network.opaque_flops
        self.precision: str | None = None  # once it is ready
        self._run_job: Callable[[Callable[[], None]], object] | None = None
        self._programs: OrderedDict[tuple[bytes, bool], Program] = OrderedDict()
        self._wanted: Counter[tuple[bytes, bool]] = Counter()
        self._frames, self._calls, self._threads = 0, 0, 1
        self._in_use = threading.RLock()

    def start(self, flops: float, sample: Tensor | None = None) -> None:
        """With a `sample` of frames, compile now and later wait for each program. Without, work in the background."""
        if not self.allowed or flops < _LEAST_FLOPS or self._run_job:
            return
        self._threads = torch.get_num_threads()
        if sample is None:
            worker = ThreadPoolExecutor(1, "compiler")
            self._run_job = lambda job: worker.submit(self._attempt, job)
        else:
            self._run_job = self._attempt
            self._run_job(partial(self._prepare, sample, may_convert=True))

    def __call__(self, images: Tensor, weights: Mapping[str, Tensor], *, stage_features: bool) -> Pass | None:
        """None if it can't run this pass, or not yet."""
        if not (self.allowed and self._run_job and self._known.issuperset(weights)) or (
            stage_features and self._built_in
        ):
            return None
        if self.precision is None:
            self._count_towards_start(images)
            return None
        if not self._in_use.acquire(blocking=False):
            return None
        try:
            program = self._program_for(weights, len(images))
            return self._run(program, images, stage_features=stage_features) if program else None
        finally:
            self._in_use.release()

    def _count_towards_start(self, images: Tensor) -> None:
        """A cached graph is loaded once the first answer is out. Making one waits until it is likely to pay."""
        before, self._frames = self._frames, self._frames + len(images)
        self._calls += 1
        if self._run_job and (self._calls == 2 or before < _FRAMES_BEFORE_CONVERTING <= self._frames):
            may_convert = self._frames >= _FRAMES_BEFORE_CONVERTING
            self._run_job(partial(self._prepare, images[-2:].detach().clone(), may_convert=may_convert))

    def _program_for(self, weights: Mapping[str, Tensor], frames: int) -> Program | None:
        # By their values, since weights are also changed in place.
        name = torch.cat([each.flatten() for each in weights.values()]).detach().numpy().tobytes() if weights else b""
        side_by_side = 1 < self._threads <= frames
        key = name if self._built_in else b"", side_by_side
        if key not in self._programs:
            self._ask_for(key, weights, frames)
        key = key if key in self._programs else (key[0], not side_by_side)
        if program := self._programs.get(key):
            self._programs.move_to_end(key)
            if not self._built_in:
                program.bind(name, partial(self._values, weights))
        return program

    def _ask_for(self, key: tuple[bytes, bool], weights: Mapping[str, Tensor], frames: int) -> None:
        if len(self._wanted) > _MOST_COUNTED:
            self._wanted.clear()
        before, self._wanted[key] = self._wanted[key], self._wanted[key] + frames
        if self._run_job and before <= (_FRAMES_BEFORE_BUILDING if key[0] else 0) < self._wanted[key]:
            self._run_job(partial(self._build, key, self._values(weights)))

    def _values(self, weights: Mapping[str, Tensor]) -> list[Floats]:
        return [weights.get(name, start).detach().numpy().copy() for name, start in self._inputs.items()]

    def _run(self, program: Program, images: Tensor, *, stage_features: bool = False) -> Pass:
        outputs, (logits, features) = program(images.detach().numpy()), self._widths
        stages = outputs[:, logits + features :] if stage_features else outputs[:, :0]
        parts = outputs[:, :logits][:, self._kept], outputs[:, logits : logits + features], stages
        return Pass(*map(torch.from_numpy, parts))

    def _attempt(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            self.allowed = False
            cause = error if isinstance(error, ConversionError) else repr(error)[:300]
            log.warning("%s stays in eager PyTorch, which is slower: %s", self._network.name, cause)

    def _prepare(self, sample: Tensor, *, may_convert: bool) -> None:
        network = self._network
        if self.precision:
            return
        self._file = conversion.graph_file(network, self._addition)
        if not (may_convert or self._file.exists()):
            return
        if system_headroom() < _SPARE_BYTES + _COPIES_OF_WEIGHTS * sum(each.nbytes for each in network.source.values()):
            raise ConversionError("there is too little free memory")
        if not self._file.exists():
            conversion.convert(network, self._addition, self._file)
        os.utime(self._file.parent)
        try:
            self._choose_precision(torch.cat([sample[:2], sample[:2] * 0.3 + 0.55]))  # and as in fog
        except RuntimeError:
            shutil.rmtree(self._file.parent, ignore_errors=True)  # it may be damaged
            raise
        log.info("%s now runs through OpenVINO, in %s", network.name, self.precision)

    def _choose_precision(self, sample: Tensor) -> None:
        expected, eager_s = _timed(lambda frame: self._eager(frame, self._addition), sample)
        kept = self._network.kept_classes
        self._kept = kept.numpy() if isinstance(kept, Tensor) else kept
        self._widths = max(self._network.net.num_classes, 2), expected.features.shape[1]
        for precision in ["bf16", "f32"] if self._half and has_bfloat16() else ["f32"]:
            program = self._new_program(self._values({}), precision, side_by_side=False)
            if not self._built_in:
                program.bind(b"", partial(self._values, {}))
            ours, seconds = _timed(partial(self._run, program), sample)
            if _error(ours, expected) <= _MOST_ERROR[precision]:
                if seconds > _SLOWEST * eager_s:
                    raise ConversionError("OpenVINO is no faster on it")
                self._programs[b"", False], self.precision = program, precision
                return
        raise ConversionError("OpenVINO's answers differ from PyTorch's")

    def _build(self, key: tuple[bytes, bool], values: list[Floats]) -> None:
        assert self.precision
        program = self._new_program(values, self.precision, side_by_side=key[1])
        with self._in_use:
            self._programs[key] = program
            if len(self._programs) > _MOST_PROGRAMS:
                del self._wanted[self._programs.popitem(last=False)[0]]

    def _new_program(self, values: list[Floats], precision: str, *, side_by_side: bool) -> Program:
        return Program(
            read_graph(self._file),
            values if self._built_in else [],
            precision,
            self._threads,
            side_by_side=side_by_side,
        )


def _timed(run: Callable[[Tensor], Pass], sample: Tensor) -> tuple[Pass, float]:
    """A frame at a time, and the quickest of them."""
    results, seconds = [], []
    for frame in sample.split(1):
        start = time.perf_counter()
        results.append(run(frame))
        seconds.append(time.perf_counter() - start)
    return Pass(*map(torch.cat, zip(*results, strict=True))), min(seconds)


def _error(ours: Pass, expected: Pass) -> float:
    logits = [each.logits - each.logits.mean(1, keepdim=True) for each in (ours, expected)]
    errors = [(a - b).norm() / b.norm() for a, b in (logits, (ours.features, expected.features))]
    return float(torch.stack(errors).max())
