"""Timing the engine beside plain PyTorch on the device at hand."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from statistics import median
from typing import Any

import numpy as np
import torch
from timm.data import resolve_model_data_config
from torch import Tensor, nn

from ottad.adapt.losses import entropy
from ottad.config.schema import AdaptConfig, Config
from ottad.demo import footage
from ottad.engine import Engine, open_model
from ottad.model import norms
from ottad.model.loading import load_network
from ottad.stream.geometry import Cutter
from ottad.types import Pixels

_SETTLING_S = 0.05  # for the last contender's threads to stop spinning
Step = Callable[[Sequence[Pixels]], object]
"""Answers one batch."""


def engine_step(engine: Engine) -> Step:
    """Like its rivals, it computes every frame."""

    def step(frames: Sequence[Pixels]) -> None:
        engine.predict(frames, ["ok"] * len(frames))
        engine.update()

    return step


def plain_loop(net: nn.Module, *, tent: bool) -> Callable[[Tensor], Tensor]:
    """Eager timm on a normalised batch, as anyone would write it: inference, or Tent."""
    net = copy.deepcopy(net).train(tent).requires_grad_(False)
    if not tent:
        return torch.inference_mode()(lambda x: net(x).argmax(1).cpu())
    parameters = [net.get_parameter(name).requires_grad_() for name in norms.trainable_names(net, "norm")]
    optimizer = torch.optim.SGD(parameters, 2.5e-4, momentum=0.9)

    def step(x: Tensor) -> Tensor:
        optimizer.zero_grad()
        entropy(logits := net(x)).mean().backward()
        optimizer.step()
        return logits.argmax(1).cpu()

    return step


def on_pixels(net: Any, run: Callable[[Tensor], object]) -> Step:
    data, device = resolve_model_data_config(net), next(net.parameters()).device
    mean, std = (255 * torch.tensor(data[name], device=device).view(-1, 1, 1) for name in ("mean", "std"))
    return lambda frames: run(
        ((torch.from_numpy(np.stack(frames)).to(device).permute(0, 3, 1, 2) - mean) / std).contiguous()
    )


def race(
    steps: Mapping[str, Step], frames: Sequence[Pixels], batch: int, rounds: int, per_round: int
) -> dict[str, float]:
    """Frames a second: the median over rounds in which each takes its turn on the same batches. One more warms up."""
    supply, rates = cycle(frames), {name: list[float]() for name in steps}
    for _ in range(rounds + 1):
        batches = [[next(supply) for _ in range(batch)] for _ in range(per_round)]
        for name, step in steps.items():
            time.sleep(_SETTLING_S)
            start = time.perf_counter()
            for each in batches:
                step(each)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            rates[name].append(batch * per_round / (time.perf_counter() - start))
    return {name: median(measured[1:]) for name, measured in rates.items()}


def bench(config: Config, rounds: int) -> list[list[object]]:
    """Rows of batch size, contender, frames a second, and speed over the plain Tent loop. The footage is foggy."""
    model, rows = open_model(config), []
    net = load_network(config.model).to(model.device)
    frames = list(map(Cutter(model.input), footage.foggy(footage.shots(footage.patterns(4), 8))))
    model.compile(model.to_images(frames[:2]))
    for batch in sorted({1, config.budget.max_batch}):
        steps = {}
        for method in dict.fromkeys(["source", "tent", config.adapt.method]):
            adapt = config.adapt if method == config.adapt.method else AdaptConfig(method=method)
            steps[f"ottad {method}"] = engine_step(Engine(model, config.model_copy(update={"adapt": adapt})))
        steps["plain inference"] = on_pixels(net, plain_loop(net, tent=False))
        steps["plain Tent"] = on_pixels(net, plain_loop(net, tent=True))
        rates = race(steps, frames, batch, rounds, max(1, 8 // batch))
        rows += [[batch, name, rate, rate / rates["plain Tent"]] for name, rate in rates.items()]
    return rows
