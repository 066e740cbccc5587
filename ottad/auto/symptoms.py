"""What is wrong with a frame, read from its pixels alone."""

import torch
from torch import Tensor
from torch.nn import functional

from ottad.auto import filters

# Each symptom's mean and standard deviation over everyday photos at 224 pixels.
NORMAL = {
    "narrow": (0.17, 0.16),  # little of the range is used
    "veiled": (-1.5, 1.0),  # shadows are lifted, and local relief is weak
    "noisy": (-4.9, 0.4),  # even the calm parts have grain
    "gritty": (-0.43, 0.32),  # fine edges outweigh coarse ones
    "soft": (0.43, 0.32),  # the reverse, unless blocks explain it
    "blocky": (-1.97, 0.37),  # edges line up along rows and columns
}
NAMES = tuple(NORMAL)
_MOST = 6.0


def measure(x: Tensor) -> Tensor:
    """(B, symptoms), in standard deviations above normal."""
    low, high = filters.extremes(x)
    sparse = x[..., ::2, ::2].contiguous()
    dark = -functional.max_pool2d(-sparse.amin(1), 4).flatten(1)
    relief = functional.max_pool2d(sparse.amax(1), 4).flatten(1) - dark
    luma = x.mean(1, keepdim=True)
    fine, coarse = _edges(luma), _edges(functional.avg_pool2d(luma, 4))
    grit = ((fine.mean(1) + 5e-5) / (coarse.mean(1) + 1e-4)).log()
    raw = [
        -((high - low).mean((1, 2, 3)) + 0.02).log(),
        ((dark.quantile(0.25, dim=1) + 0.03) / (relief.mean(1) + 0.02)).log(),
        (filters.grain(luma).flatten(1)[:, ::11].abs().quantile(0.35, dim=1) + 0.004).log(),
        grit,
        -grit,
        ((fine.diff().abs().mean(1) + 1e-5) / (fine.mean(1) + 1e-4)).log(),
    ]
    mean, deviation = x.new_tensor(list(NORMAL.values())).T
    scores = ((torch.stack(raw, 1) - mean) / deviation).nan_to_num(0).clamp(-_MOST, _MOST)
    scores[:, NAMES.index("soft")] -= (scores[:, NAMES.index("blocky")] - 2).clamp(min=0)
    return scores


def _edges(luma: Tensor) -> Tensor:
    """The mean step between each pair of columns, then of rows."""
    return torch.cat([luma.diff(dim=3).abs_().mean(2), luma.diff(dim=2).abs_().mean(3)], 2).flatten(1)
