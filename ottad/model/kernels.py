"""Faster CPU layers for weights that never change.

Torch multiplies float32 matrices through MKL, which leaves AVX-512 unused on AMD, and repacks the
weights on every call. These go through oneDNN with weights packed once for each precision.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_onednn = torch.ops.mkldnn


def compute_type() -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32


class PackedLinear:
    """A frozen linear map."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias
        self._packed: dict[tuple[torch.dtype, bool], Tensor] = {}

    def multiply(self, x: Tensor, dtype: torch.dtype, *, transposed: bool = False, then: str = "none") -> Tensor:
        if (dtype, transposed) not in self._packed:
            weight = self.weight.flatten(1).to(dtype)
            self._packed[dtype, transposed] = _onednn._reorder_linear_weight(weight.T if transposed else weight, 1024)
        bias = None if transposed or self.bias is None else self.bias.to(dtype)
        return _onednn._linear_pointwise(x.to(dtype), self._packed[dtype, transposed], bias, then, [], "none")

    def __call__(self, x: Tensor) -> Tensor:
        return _ThroughPacked.apply(x, self) if x.requires_grad else self.multiply(x, compute_type())


class _ThroughPacked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, linear: PackedLinear) -> Tensor:
        ctx.linear = linear
        return linear.multiply(x, compute_type())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.linear.multiply(grad, grad.dtype, transposed=True), None


class _ThroughOneDnn(torch.autograd.Function):
    """A linear layer whose weights are learning, and so can't be packed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        rows = grad.flatten(0, -2)
        return (
            _onednn._linear_pointwise(grad, weight.T, None, "none", [], ""),
            _onednn._linear_pointwise(rows.T, x.flatten(0, -2).T, None, "none", [], ""),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


class Kernels:
    """Reroutes a network's linear layers. They fall back to torch's own while `enabled` is false."""

    def __init__(self, net: nn.Module, *, enabled: bool) -> None:
        self.enabled = enabled
        self._packed: dict[nn.Module, PackedLinear] = {}
        for module in net.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                self._packed[module] = PackedLinear(module.weight, module.bias)
            if type(module) is nn.Linear:
                module.forward = partial(self._linear, module)  # type: ignore[method-assign]

    def packed(self, layer: nn.Module) -> PackedLinear | None:
        """The packed form of a layer, unless other weights stand in for its own just now."""
        packed = self._packed.get(layer)
        return packed if self.enabled and packed and layer.weight is packed.weight else None

    def _linear(self, layer: nn.Linear, x: Tensor) -> Tensor:
        if packed := self.packed(layer):
            return packed(x)
        if self.enabled and not torch.is_autocast_enabled("cpu"):
            return _ThroughOneDnn.apply(x, layer.weight, layer.bias)
        return functional.linear(x, layer.weight, layer.bias)
