"""Closed-form image filters. Each maps (B, 3, H, W) in [0, 1] to the same, one frame at a time."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ottad.adapt.augment import blur

OPPONENT = functional.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))  # luma, two colour differences
_BLOCK = 8
_STEPS = torch.arange(_BLOCK)
_COSINES = functional.normalize(torch.cos((_STEPS + 0.5) * _STEPS[:, None] * math.pi / _BLOCK))
_DCT = torch.kron(_COSINES, _COSINES)


def extremes(x: Tensor, tail: float = 0.01) -> tuple[Tensor, Tensor]:
    """Each channel's black and white points, as (B, C, 1, 1)."""
    step = max(1, x.shape[2] // 44)
    sample = x[..., ::step, ::step].flatten(2)
    rank = math.ceil(tail * sample.shape[2])
    low, high = (sample.topk(rank, largest=largest).values[..., -1:, None] for largest in (False, True))
    return low, high


def stretch(x: Tensor) -> Tensor:
    """Use each channel's whole range: against dim light, glare, colour casts and an even veil."""
    low, high = extremes(x)
    span = (high - low).clamp(min=0.025)
    return (x - (low + high - span) / 2).div_(span).clamp_(0, 1)


def tiles(x: Tensor, side: int) -> Tensor:
    """A view, (B, C, rows, columns, side, side). A remainder at the right and bottom is left out."""
    return x.unfold(2, side, side).unfold(3, side, side)


def dehaze(x: Tensor) -> Tensor:
    """Subtract the veil that the dark channel shows (He et al. 2009): against patchy fog and smoke."""
    dark = -functional.max_pool2d(-x.amin(1, keepdim=True), 2)
    veil = blur(-functional.max_pool2d(-dark, 3, 1, 1), 2.0)
    clear = x - 0.95 * functional.interpolate(veil, x.shape[2:], mode="bilinear")
    return clear.div_(extremes(clear)[1].amax(1, keepdim=True).clamp(min=0.03)).clamp_(0, 1)


def grain(x: Tensor) -> Tensor:
    """The finest diagonal detail, which is nearly all noise: a quarter of the pixels, at the noise's own scale."""
    x = x[..., : x.shape[2] // 2 * 2, : x.shape[3] // 2 * 2]
    return (x[..., ::2, ::2] - x[..., 1::2, ::2] - x[..., ::2, 1::2] + x[..., 1::2, 1::2]) / 2


def denoise(x: Tensor) -> Tensor:
    """Drop the block-DCT coefficients that noise alone would explain (Yu and Sapiro 2011): against sensor noise."""
    power = functional.avg_pool2d(grain(x).square().mean(1, keepdim=True), 4)  # local: sensor noise grows with light
    halve = 2 if power.mean() > 0.1**2 else 1  # noise this strong has buried the finest octave anyway
    basis, dct = OPPONENT.to(x.device), _DCT.to(x.device)
    small = torch.einsum("oc,bchw->bohw", basis, functional.avg_pool2d(x, halve))
    height, width = small.shape[2:]
    padded = functional.pad(small, (_BLOCK, -width % _BLOCK + _BLOCK, _BLOCK, -height % _BLOCK + _BLOCK), "replicate")
    blocks = (padded.shape[2] // _BLOCK - 1, padded.shape[3] // _BLOCK - 1)
    sigma = functional.adaptive_avg_pool2d(power, blocks).sqrt()[..., None] / halve
    threshold = 2.3 * sigma * (torch.arange(_BLOCK**2, device=x.device) > 0)
    total = torch.zeros_like(padded)
    shifts = range(0, _BLOCK, 2 // halve)
    for shift in shifts:
        down, across = shift, shift * 3 % _BLOCK
        window = (..., slice(down, down - _BLOCK), slice(across, across - _BLOCK))
        source, target = (tiles(image[window], _BLOCK) for image in (padded, total))
        coefficients = source.flatten(4) @ dct.T
        target += (coefficients.mul_(coefficients.abs() > threshold) @ dct).view(target.shape)
    small = total[..., _BLOCK : _BLOCK + height, _BLOCK : _BLOCK + width] / len(shifts)
    rgb = torch.einsum("oc,bohw->bchw", basis, small)
    return (functional.interpolate(rgb, x.shape[2:], mode="bicubic") if halve > 1 else rgb).clamp(0, 1)


def despeckle(x: Tensor) -> Tensor:
    """Two rounds of a separable median of three: against hot pixels, drizzle and dust."""
    for dim in (2, 3, 2, 3):
        side = x.shape[dim] - 2
        before, here, after = (x.narrow(dim, start, side) for start in range(3))
        middle = here.clamp(torch.minimum(before, after), torch.maximum(before, after))
        x = torch.cat([middle.narrow(dim, 0, 1), middle, middle.narrow(dim, side - 1, 1)], dim)
    return x


def smooth(x: Tensor) -> Tensor:
    """Against false edges: blocks, jaggies and ringing."""
    return blur(x, 1.2)


def sharpen(x: Tensor) -> Tensor:
    """An unsharp mask: against defocus and shake."""
    soft = functional.interpolate(blur(functional.avg_pool2d(x, 2), 1.9), x.shape[2:], mode="bilinear")
    return stretch(soft.lerp_(x, 2.75).clamp_(0, 1))
