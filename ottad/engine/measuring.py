"""Measuring what a model and method need on this device, for the planner."""

import time

import torch
from torch import Tensor

from ottad.adapt.state import tensors
from ottad.backends import footprint
from ottad.backends.backbone import Backbone
from ottad.budget.headroom import system_headroom
from ottad.budget.planner import Memory, Needs
from ottad.config.schema import Config
from ottad.engine.step import Engine
from ottad.model import runtime

_IMAGE_COPIES = 6  # of each frame as floats: the input, its augmented forms and filters' workspaces
_SNAPSHOTS = 3  # the candidate, the trusted one, and the next or the one being written
_TIMINGS = 3  # the first one chooses kernels


def measure_needs(model: Backbone, config: Config) -> Needs:
    adapter = Engine(model, config).adapter
    learns, low_precision = adapter.cost(1).backward > 0, adapter.keeps_ratio
    adapter.flops(1, learn=True)  # counted now, before memory is measured

    def run(frames: int, grad: bool = False, low_precision: bool = False) -> Tensor:
        x = torch.full((frames, 3, model.input.height, model.input.width), 0.5, device=model.device)
        x.requires_grad_(grad and adapter.through_input)
        return adapter.student(x, adapter.statistics, grad=grad, low_precision=low_precision).logits

    def seconds(frames: int) -> float:
        start = time.perf_counter()
        run(frames).cpu()
        return time.perf_counter() - start

    def frames_in_graph(frames: int) -> float:
        cost = adapter.cost(frames)
        return cost.backward if cost.graph is None else cost.graph

    pixel_bytes = 3 * model.input.height * model.input.width
    with model.graphs.paused():  # the measuring hooks must see every layer
        pass_bytes = footprint.widest_bytes(run) + _IMAGE_COPIES * 4 * pixel_bytes
        graph_bytes = footprint.graph_bytes(lambda frames: run(frames, True, low_precision)) if learns else 0
    run(1, low_precision=True)  # each precision and direction packs the weights once
    if learns:
        adapter.descent.gradients(run(1, True, low_precision).sum())
    trained = sum(parameter.nbytes for parameter in adapter.student.parameters)
    state = sum(tensor.nbytes for tensor in tensors(adapter.state_dict()))
    moments, gradients, scratch = 2 * trained, 2 * trained, adapter.scratch_bytes()
    one, two = (min(seconds(frames) for _ in range(_TIMINGS)) for frames in (1, 2))
    each_s = min(max(two - one, two / 8), two / 2)  # the scheduler corrects it as it runs
    return Needs(
        flops=adapter.flops,
        guard_flops=0 if config.adapt.method == "source" else model.forward_flops,
        seconds_per_flop=each_s / model.forward_flops,
        launch_s=two - 2 * each_s,
        probes_all=config.watchdog.enabled and not adapter.keeps_ratio,
        pixel_bytes=pixel_bytes,
        pass_bytes=pass_bytes,
        graph_bytes=graph_bytes,
        frames_in_graph=frames_in_graph,
        state_bytes=(state + adapter.reserved_bytes() + moments) * (1 + _SNAPSHOTS) + gradients + scratch,
        keeps_ratio=adapter.keeps_ratio,
        gains_from_large_batches=model.device.type == "cuda" or not adapter.reuses,  # published methods learn by batch
    )


def measure_memory(device: torch.device) -> Memory:
    """Call it once every model is loaded and measured."""
    runtime.release_memory()
    used = runtime.used_bytes(device)
    return Memory(used, available=used + min(system_headroom(), runtime.free_gpu_bytes(device)))
