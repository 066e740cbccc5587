"""Measure what the model and method need on this device, and fit that into the budgets."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ottad.adapt.state import tensors
from ottad.backends import footprint
from ottad.backends.backbone import Backbone
from ottad.config import uris
from ottad.config.schema import Config
from ottad.daemon import memory
from ottad.engine import Engine
from ottad.errors import OttadError, UsageError
from ottad.model import runtime
from ottad.stream.scheduler import WINDOW_S, Plan, Scheduler

_DECODER_BYTES = 110e6  # a process with Python, OpenCV and a 1080p decoder
_SPARE_BYTES = 40e6  # for sockets, threads, kernels compiled for other batch sizes, and the heap's holes
_IMAGE_COPIES = 6  # of each frame as floats: the input, its views and filters' workspaces
_MARGIN = 1.15
_SNAPSHOTS = 3  # the candidate, the trusted one, and the next or the one being written


@dataclass(frozen=True)
class Fit:
    plan: Plan
    limit_bytes: float
    resting_bytes: float
    peak_bytes: float


class Planner:
    def __init__(self, model: Backbone, config: Config) -> None:
        self._model = model
        self._adapter = adapter = Engine(model, config).adapter
        self._learns = adapter.cost(1).backward > 0
        adapter.flops(1, learn=True)  # counted now, before memory is measured

        def run(frames: int, grad: bool = False, low_precision: bool = False) -> torch.Tensor:
            x = torch.full((frames, 3, model.input.height, model.input.width), 0.5, device=model.device)
            return adapter.student(x, adapter.statistics, grad=grad, low_precision=low_precision).logits

        self._pixels = 3 * model.input.height * model.input.width
        self._frame_bytes = footprint.widest_bytes(run) + _IMAGE_COPIES * 4 * self._pixels
        self._graph_bytes = footprint.graph_bytes(lambda n: run(n, True, adapter.rationed)) if self._learns else 0
        run(1, low_precision=True)  # each precision and direction packs the weights once
        if self._learns:
            adapter.descent.gradients(run(1, True, adapter.rationed).sum())
        self._seconds_per_flop = min(self._time(run) for _ in range(3))
        trained = sum(parameter.nbytes for parameter in adapter.student.parameters)
        state = sum(tensor.nbytes for tensor in tensors(adapter.state_dict())) + adapter.reserved_bytes()
        moments, gradients = 2 * trained, 2 * trained
        self._lane_bytes = (state + moments) * (1 + _SNAPSHOTS) + gradients
        runtime.release_memory()
        self._base_bytes = runtime.used_bytes(model.device)
        self._available_bytes = self._base_bytes + memory.headroom_bytes(model.device)

    def _time(self, run: Callable[[int], torch.Tensor]) -> float:
        start = time.perf_counter()
        run(2).cpu()
        return (time.perf_counter() - start) / (2 * self._model.forward_flops)

    def _resting_bytes(self, config: Config) -> float:
        """Between batches."""
        sources = config.sources
        decoders = sum(uris.is_live(s.uri) or not Path(s.uri).is_dir() for s in sources) if sources else 1
        lanes = max(len(sources), 1) if config.adapt.per_source else 1
        return self._base_bytes + _SPARE_BYTES + decoders * _DECODER_BYTES + lanes * self._lane_bytes

    def _working_bytes(self, frames: int, learn: bool) -> float:
        cost = self._adapter.cost(frames)
        in_graph = (cost.backward if cost.graph is None else cost.graph) * learn
        return _MARGIN * (max(frames, in_graph) * self._frame_bytes + in_graph * self._graph_bytes)

    def _queue_bytes(self, config: Config, batch: int) -> int:
        return 2 * batch * self._pixels * max(len(config.sources), 1)

    def fit(self, config: Config) -> Fit:
        """A budget must allow one frame with an update: a method that can never adapt isn't what was asked for."""
        budget, resting = config.budget, self._resting_bytes(config) + self._queue_bytes(config, 1)
        guard = 0 if config.adapt.method == "source" else self._model.forward_flops
        plan = Plan(budget.max_batch, budget.max_batch, self._adapter.flops, guard, self._seconds_per_flop)
        # Start-up's memory and timing vary a little, so the advice leaves a margin that the test doesn't ask for.
        least = {
            "memory_mb": ((resting + self._working_bytes(1, True)) / 1e6, 1.01),
            "gflops_per_s": (plan.reserved_flops(1, True) / WINDOW_S / 1e9, 1.0),
            "latency_ms": (1000 * self._adapter.flops(1, False) * self._seconds_per_flop, 1.5),
        }
        for key, (needed, margin) in least.items():
            if (getattr(budget, key) or math.inf) < needed:
                advice = math.ceil(needed * margin * 100) / 100 if needed < 10 else math.ceil(needed * margin)
                raise UsageError(f"`budget.{key}` is too low for even one frame; the least that works is {advice}")
        if self._available_bytes < (needed := resting + self._working_bytes(1, True)):
            raise OttadError(  # not a usage error: other programs may give memory back
                f"the system or its cgroup leaves {self._available_bytes / 1e6:.0f} MB for `budget.memory_mb`; "
                f"the least that works is {needed / 1e6:.0f}"
            )
        limit = min((budget.memory_mb or math.inf) * 1e6, self._available_bytes)
        resting -= self._queue_bytes(config, 1)
        batch = next(
            n
            for n in range(budget.max_batch, 0, -1)
            if resting + self._queue_bytes(config, n) + max(self._working_bytes(n, False), self._working_bytes(1, True))
            <= limit
        )
        return self.shrunk(Fit(replace(plan, batch=batch), limit, 0, 0), resting + self._queue_bytes(config, batch))

    def shrunk(self, fit: Fit, resting_bytes: float) -> Fit:
        """`fit`, with batches small enough to run on top of `resting_bytes`."""

        def largest(most: int, learn: bool) -> int:
            room = fit.limit_bytes - resting_bytes
            return next((n for n in range(most, 0, -1) if self._working_bytes(n, learn) <= room), 0)

        batch = max(1, largest(fit.plan.batch, False))
        update_batch = largest(min(batch, fit.plan.update_batch), True)
        working = max(self._working_bytes(batch, False), self._working_bytes(update_batch, update_batch > 0))
        plan = replace(fit.plan, batch=batch, update_batch=update_batch)
        return Fit(plan, fit.limit_bytes, resting_bytes, resting_bytes + working)

    def describe(self, config: Config) -> dict[str, str]:
        """The plan, for a person."""
        model, fit = self._model, self.fit(config)
        scheduler = Scheduler(config.budget, fit.plan, time.monotonic)
        live = any(uris.is_live(source.uri) for source in config.sources)
        batch, update_batch = (scheduler.largest(learn, live=live) for learn in (False, True))
        flops_per_s = min(1 / self._seconds_per_flop, (config.budget.gflops_per_s or math.inf) * 1e9)
        serving = flops_per_s * batch / self._adapter.flops(batch, False)
        if self._adapter.rationed:
            updates = f"within {config.budget.compute_ratio:g} times inference, when they help"
            speed = f"{serving:.0f}, or {serving / config.budget.compute_ratio:.0f} while it spends all that"
        elif self._learns and update_batch:
            per_s = flops_per_s / self._adapter.flops(update_batch, True)
            updates = f"up to {per_s:.2g} a second, on up to {update_batch} frames"
            speed = f"{serving:.0f}, or {per_s * update_batch:.0f} with an update on every batch"
        else:
            updates, speed = "none fit the latency bound" if self._learns else "this method has none", f"{serving:.0f}"
        return {
            "model": f"{model.name} on {model.device}, {model.forward_flops / 1e9:.2f} GFLOPs a frame",
            "classes": f"{model.classes}: {', '.join(names[0] for names in model.aliases[:6])}"
            + ", ..." * (model.classes > 6),
            "sources": ", ".join(f"{s.name} ({uris.redact(s.uri)})" for s in config.sources) or "none yet",
            "method": config.adapt.method,
            "batch size": f"up to {batch}",
            "updates": updates,
            "memory": f"up to {fit.peak_bytes / 1e6:.0f} MB of {fit.limit_bytes / 1e6:.0f}",
            "frames/s": f"about {speed}",
        }
