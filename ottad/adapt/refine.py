"""Corrections to the output that need no gradient."""

import torch
from torch import Tensor
from torch.nn import functional


def with_batch_prior(logits: Tensor) -> Tensor:
    """ROID's smoothed class prior, over its largest value: the same ranking, without flattening the scores."""
    prior = logits.softmax(1).mean(0)
    prior = prior + max(1 / len(logits), 1 / logits.shape[1]) / prior.max()
    return logits * prior / prior.max()


def laplacian(logits: Tensor, features: Tensor, neighbours: int) -> Tensor:
    """LAME: log probabilities that agree among frames with like features."""
    unit = functional.normalize(features)
    distances = torch.cdist(unit, unit, compute_mode="donot_use_mm_for_euclid_dist")
    sigma = distances.kthvalue(min(neighbours, len(unit))).values.mean()
    if not sigma > 1e-4:
        return logits
    affinity = torch.exp(-(distances**2) / (2 * sigma**2))
    unary = (logits.softmax(1) + 1e-10).log()
    smoothed, energy = logits.log_softmax(1), torch.inf
    for _ in range(100):
        pull = unary + affinity @ smoothed.exp()
        smoothed = pull.log_softmax(1)
        before, energy = energy, float((smoothed.exp() * (smoothed - pull)).sum())
        if abs(energy - before) <= 1e-8 * abs(energy):
            break
    return smoothed
