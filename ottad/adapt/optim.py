"""The optimiser step, plain and sharpness-aware."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from ottad.adapt.state import Stateful

_KINDS: dict[str, tuple[Any, dict[str, Any]]] = {
    "sgd": (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    "heavy-ball-sgd": (torch.optim.SGD, {"momentum": 0.9}),
    "plain-sgd": (torch.optim.SGD, {}),
    "adam": (torch.optim.Adam, {}),
    "decaying-adam": (torch.optim.AdamW, {}),
    "quick-adam": (torch.optim.Adam, {"betas": (0.5, 0.99)}),
    "rehearsal-adam": (torch.optim.Adam, {"betas": (0.8, 0.95)}),
}


class Descent(Stateful):
    """Never lets a non-finite number reach the weights or the optimiser."""

    shared = ("parameters", "lr", "lr_batch", "loss_scale")

    def __init__(
        self,
        parameters: list[Tensor],
        kind: str,
        lr: float,
        lr_batch: int | None,
        decay: float,
        loss_scale: float,
        factors: Sequence[float] = (),
    ) -> None:
        """`factors` multiply the rate of the last parameters, one each."""
        self.parameters, self.lr, self.lr_batch, self.loss_scale = parameters, lr, lr_batch, loss_scale
        build, settings = _KINDS[kind]
        pairs = zip([*[1] * (len(parameters) - len(factors)), *factors], parameters, strict=True)
        runs = groupby(pairs, key=lambda pair: pair[0])
        groups = [{"params": [parameter for _, parameter in run], "factor": factor} for factor, run in runs]
        self.optimizer = build(groups or [{"params": []}], lr, weight_decay=decay, foreach=True, **settings)
        self.gathered: list[Tensor] = []
        self.gathered_frames = 0

    def gradients(self, loss: Tensor) -> bool:
        """Fill each parameter's `grad`, and say whether all went well."""
        if not (loss.requires_grad and loss.isfinite()):
            return False
        grads = torch.autograd.grad(loss * self.loss_scale, self.parameters, allow_unused=True, materialize_grads=True)
        for parameter, grad in zip(self.parameters, grads, strict=True):
            parameter.grad = grad if self.loss_scale == 1 else grad / self.loss_scale
        return bool(get_total_norm(grads).isfinite())

    def gather(self, total_loss: Tensor, frames: int, at_least: int) -> bool:
        """Add up gradients until they come from `at_least` frames, then step on their mean."""
        if not self.gradients(total_loss):
            return False
        if self.gathered:
            torch._foreach_add_(self.grads, self.gathered)
        self.gathered, self.gathered_frames = self.grads, self.gathered_frames + frames
        if self.gathered_frames < at_least:
            return False
        torch._foreach_div_(self.grads, frames := self.gathered_frames)
        self.gathered, self.gathered_frames = [], 0
        return self.step(frames)

    @property
    def grads(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def step(self, frames: int) -> bool:
        for group in self.optimizer.param_groups:
            group["lr"] = self.lr * group.get("factor", 1) * (frames / self.lr_batch if self.lr_batch else 1)
        self.optimizer.step()
        return True

    def forget(self) -> None:
        self.optimizer.state.clear()
        self.gathered, self.gathered_frames = [], 0

    @contextmanager
    def uphill(self, radius: float) -> Iterator[None]:
        """Stand `radius` up the current gradient for a while (Foret et al. 2021)."""
        before = [parameter.detach().clone() for parameter in self.parameters]
        scale = radius / (get_total_norm(self.grads) + 1e-12)
        for parameter, grad in zip(self.parameters, self.grads, strict=True):
            parameter.data.addcmul_(grad, scale)
        try:
            yield
        finally:
            for parameter, value in zip(self.parameters, before, strict=True):
                parameter.data.copy_(value)
