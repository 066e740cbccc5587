"""Shortcuts through timm's vision transformer that leave its output as it is."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from timm.layers import Attention, Mlp
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from ottad.backends.kernels import Kernels, compute_type, is_plain_convolution


def reads_class_token(net: Any) -> bool:
    return type(net) is VisionTransformer and net.global_pool == "token" and net.attn_pool is None


def shorten(net: Any, kernels: Kernels, tokens_read: Callable[[], int]) -> None:
    """With a head that reads the class token alone, the last block gives only the first `tokens_read`."""
    if type(net) is not VisionTransformer:
        return
    for block in net.blocks:
        if type(block) is Block and type(block.attn) is Attention and getattr(block.attn, "gate", None) is None:
            last = reads_class_token(net) and block is net.blocks[-1]
            block.forward = partial(_block, block, kernels, tokens_read if last else None)


def embed_by_product(net: Any) -> None:
    """Without AVX-512, a CPU embeds patches about three times as fast by a matrix product as by a convolution."""
    layer = getattr(net.patch_embed, "proj", None) if type(net) is VisionTransformer else None
    if layer and is_plain_convolution(layer) and layer.stride == layer.kernel_size and not any(layer.padding):
        layer.forward = partial(_patches, layer)  # type: ignore[method-assign]


def _patches(layer: nn.Conv2d, x: Tensor) -> Tensor:
    height, width = layer.kernel_size
    x = x[..., : x.shape[2] // height * height, : x.shape[3] // width * width]
    rows = x.unflatten(3, (-1, width)).unflatten(2, (-1, height)).permute(0, 2, 4, 3, 5, 1).flatten(3)
    return functional.linear(rows, layer.weight.permute(0, 2, 3, 1).flatten(1), layer.bias).permute(0, 3, 1, 2)


def _block(block: Any, kernels: Kernels, tokens_read: Callable[[], int] | None, x: Tensor) -> Tensor:
    queries = tokens_read() if tokens_read else None
    x = x[:, :queries] + block.ls1(_attention(block.attn, kernels, block.norm1(x), queries))
    return x + block.ls2(_mlp(block.mlp, kernels, block.norm2(x)))


def _attention(layer: Any, kernels: Kernels, x: Tensor, queries: int | None) -> Tensor:
    q, k, v = layer.qkv(x).unflatten(2, (3, layer.num_heads, -1)).permute(2, 0, 3, 1, 4)
    q, k = layer.q_norm(q[:, :, :queries]), layer.k_norm(k)
    cheaper = v.requires_grad and kernels.enabled and v.dtype != kernels.gradient_type
    mixed = _ThroughAttention.apply(q, k, v, kernels.gradient_type) if cheaper else _mix(q, k, v)
    return layer.proj(layer.norm(mixed.transpose(1, 2).flatten(2)))


def _mix(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if v.is_cpu and v.dtype == torch.bfloat16:  # twice as fast as the fused kernel, which has no bfloat16 path
        return ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v
    return functional.scaled_dot_product_attention(q, k, v)


class _ThroughAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, gradient_type: torch.dtype) -> Tensor:
        ctx.save_for_backward(*(each.to(gradient_type) for each in (q, k, v)))
        return _mix(q, k, v)

    @staticmethod
    @torch.enable_grad()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        given = [each.detach().requires_grad_() for each in ctx.saved_tensors]
        return *torch.autograd.grad(_mix(*given), given, grad.to(given[0].dtype)), None


def _mlp(layer: Any, kernels: Kernels, x: Tensor) -> Tensor:
    exact_gelu = type(layer) is Mlp and isinstance(layer.act, nn.GELU) and layer.act.approximate == "none"
    if exact_gelu and not x.requires_grad and (packed := kernels.packed(layer.fc1)):
        return layer.fc2(layer.norm(packed.multiply(x, compute_type(), then="gelu")))
    return layer(x)
