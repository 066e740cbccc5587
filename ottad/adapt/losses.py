"""Losses. Logits are (B, classes), and each loss is per frame, (B,), unless it says otherwise."""

import math

import torch
from torch import Tensor


def cross_entropy(target: Tensor, logits: Tensor) -> Tensor:
    """-sum softmax(target) ln softmax(logits). Detach `target` unless it should learn too."""
    return -(target.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def entropy(logits: Tensor) -> Tensor:
    return cross_entropy(logits, logits)


def symmetric_cross_entropy(a: Tensor, b: Tensor) -> Tensor:
    return (cross_entropy(a, b) + cross_entropy(b, a)) / 2


def divergence(a: Tensor, b: Tensor) -> Tensor:
    """KL(softmax(a) || softmax(b))."""
    return cross_entropy(a, b) - entropy(a)


def mean_prediction(views: Tensor) -> Tensor:
    """From (views, B, classes) logits, the logarithm of their mean softmax."""
    return views.log_softmax(-1).logsumexp(0) - math.log(len(views))


def marginal_entropy(logits: Tensor) -> Tensor:
    """The entropy of the batch's mean prediction, a scalar, in log space."""
    return entropy(mean_prediction(logits))


def sameness(logits: Tensor, labels: Tensor) -> Tensor:
    """The diversity term, a scalar. On one class it would only maximise entropy, so there it is 0."""
    return -marginal_entropy(logits) * (len(labels.unique()) > 1)


def soft_likelihood_ratio(logits: Tensor) -> Tensor:
    """Unlike entropy's, its gradient doesn't vanish on confident frames (Mummadi et al. 2021)."""
    q = logits.softmax(1).clamp(max=0.99)
    return -(q * (q / (1 - q) + 1e-5).log()).sum(1)


def conjugate_poly(logits: Tensor, epsilon: float) -> Tensor:
    """Poly-1's conjugate loss. y solves (I + e diag(p) - e p p')y = p in closed form."""
    p = logits.softmax(1)
    u = p / (1 + epsilon * p)
    y = u / u.sum(1, keepdim=True)
    return logits.logsumexp(1) - (y * logits).sum(1) + epsilon * (y * (1 - p)).sum(1)


def contrastive(query: Tensor, key: Tensor, queue: Tensor, negative: Tensor, temperature: float = 0.07) -> Tensor:
    """InfoNCE on unit vectors, against the rows of `queue` that `negative`, (B, queue), marks."""
    own = (query * key).sum(1, keepdim=True)
    others = (query @ queue.T).masked_fill(~negative, -math.inf)
    return -(torch.cat([own, others], 1) / temperature).log_softmax(1)[:, 0]
