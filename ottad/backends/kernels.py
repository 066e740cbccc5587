"""Faster CPU layers.

Torch multiplies float32 matrices through MKL, which leaves AVX-512 unused on AMD, and repacks the
weights on every call. These go through oneDNN with frozen weights packed once for each precision.
Gradients may pass through them in a cheaper type than predictions do.
"""

from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional

_onednn = torch.ops.mkldnn


def compute_type() -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32


class PackedLinear:
    """A frozen linear map."""

    def __init__(self, weight: Tensor, bias: Tensor | None, gradient_type: torch.dtype = torch.float32) -> None:
        self.weight, self.bias, self.gradient_type = weight, bias, gradient_type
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
        return ctx.linear.multiply(grad, ctx.linear.gradient_type, transposed=True), None


def is_plain_convolution(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    return type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


class _ThroughConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any, kind: torch.dtype) -> Tensor:
        ctx.geometry, ctx.bias = geometry, None if bias is None else bias.shape
        # The input's own gradient needs only its shape.
        kept = x.to(kind) if weight.requires_grad else x.new_empty(1, dtype=kind).expand(x.shape)
        ctx.save_for_backward(kept, weight.to(kind))
        return functional.conv2d(x, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        settings = ctx.bias, *ctx.geometry, False, [0], 1, ctx.needs_input_grad[:3]
        return *torch.ops.aten.convolution_backward(grad.to(x.dtype), x, weight, *settings), None, None


class _ThroughOneDnn(torch.autograd.Function):
    """A linear layer whose weights are learning, and so can't be packed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, gradient_type: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.gradient_type = gradient_type
        return _onednn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        x, weight, grad = (each.to(ctx.gradient_type) for each in (*ctx.saved_tensors, grad))
        rows = grad.flatten(0, -2)
        return (
            _onednn._linear_pointwise(grad, weight.T, None, "none", [], ""),
            _onednn._linear_pointwise(rows.T, x.flatten(0, -2).T, None, "none", [], ""),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
            None,
        )


class Kernels:
    """Reroutes a network's layers. They fall back to torch's own while `enabled` is false."""

    def __init__(self, net: nn.Module, *, enabled: bool, gradient_type: torch.dtype) -> None:
        self.enabled, self.gradient_type = enabled, gradient_type
        self._packed: dict[nn.Module, PackedLinear] = {}
        for module in net.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                self._packed[module] = PackedLinear(module.weight, module.bias, gradient_type)
            if is_plain_convolution(module) and module.groups == 1 and gradient_type != torch.float32:
                module.forward = partial(self._convolve, module)  # type: ignore[method-assign]
            if type(module) is nn.Linear:
                module.forward = partial(self._linear, module)  # type: ignore[method-assign]

    def packed(self, layer: nn.Module) -> PackedLinear | None:
        """The packed form of a layer, unless other weights stand in for its own just now."""
        packed = self._packed.get(layer)
        return packed if self.enabled and packed and layer.weight is packed.weight else None

    def _convolve(self, layer: nn.Conv2d, x: Tensor) -> Tensor:
        if x.requires_grad and self.enabled:
            geometry = layer.stride, layer.padding, layer.dilation
            return _ThroughConvolution.apply(x, layer.weight, layer.bias, geometry, self.gradient_type)
        return nn.Conv2d.forward(layer, x)

    def _linear(self, layer: nn.Linear, x: Tensor) -> Tensor:
        if packed := self.packed(layer):
            return packed(x)
        if self.enabled and not torch.is_autocast_enabled("cpu"):
            return _ThroughOneDnn.apply(x, layer.weight, layer.bias, self.gradient_type)
        return functional.linear(x, layer.weight, layer.bias)
