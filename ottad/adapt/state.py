"""State that can be copied out and put back, without pickle."""

from typing import Any

import torch
from torch import Tensor

Tree = dict[str, Any]
"""Nested dicts and lists of tensors and JSON scalars."""


class Stateful:
    """Every attribute is state, so none can be forgotten. Name settings and other exceptions in `shared`."""

    shared: tuple[str, ...] = ("model",)
    on_cpu = False  # whether its tensors stay there, whatever the model's device

    def state_dict(self) -> Tree:
        return {name: _copy(value) for name, value in vars(self).items() if name not in self.shared}

    def load_state_dict(self, saved: Tree, device: torch.device) -> None:
        device = torch.device("cpu") if self.on_cpu else device
        for name, value in saved.items():
            if name not in self.shared:
                setattr(self, name, _restore(getattr(self, name, None), value, device))


def _copy(value: Any) -> Any:
    if isinstance(value, Stateful):
        return value.state_dict()
    if isinstance(value, torch.optim.Optimizer):
        return [_copy(value.state.get(parameter, {})) for parameter in _parameters(value)]
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, dict):
        return {name: _copy(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_copy(item) for item in value]
    return value.detach().clone() if isinstance(value, Tensor) else value


def _restore(current: Any, saved: Any, device: torch.device) -> Any:
    if isinstance(current, Stateful):
        current.load_state_dict(saved, device)
    elif isinstance(current, torch.optim.Optimizer):
        current.load_state_dict({**current.state_dict(), "state": dict(enumerate(_copy(saved)))})
    elif isinstance(current, torch.Generator):
        current.set_state(saved)
    elif isinstance(current, Tensor) and current.shape == saved.shape:
        current.data.copy_(saved)  # in place: it keeps its layout, and an optimiser may hold it
    elif isinstance(saved, dict):
        return {name: _restore((current or {}).get(name), item, device) for name, item in saved.items()}
    elif isinstance(saved, list):
        return [_restore(None, item, device) for item in saved]
    else:
        return saved.to(device, copy=True) if isinstance(saved, Tensor) else saved
    return current


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, dict | list):
        return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in tensors(item)]
    return [tree] if isinstance(tree, Tensor) else []
