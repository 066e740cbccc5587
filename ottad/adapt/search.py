"""Minimising with no gradient."""

import math

import torch
from torch import Generator, Tensor

from ottad.adapt.state import Stateful

_LEAST_STEP, _MOST_STEP = 1e-6, 1e3


class Evolution(Stateful):
    """CMA-ES from a mean of 0 and a step of 1, with the rates and positive weights of Hansen's 2016 tutorial.

    A Cholesky factor stands in for the covariance's root (Krause, Arbonès and Igel 2016).
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.mean, self.step_path, self.shape_path = (torch.zeros(size, device=device) for _ in range(3))
        self.factor, self.step, self.generations = torch.eye(size, device=device), 1.0, 0

    def ask(self, count: int, random: Generator) -> Tensor:
        draws = torch.randn(count, len(self.mean), generator=random).to(self.mean.device)
        return self.mean + self.step * draws @ self.factor.T

    def tell(self, points: Tensor, losses: Tensor) -> None:
        """A point that wasn't drawn counts as no further off than a drawn one could be (Hansen 2011)."""
        size, parents = len(self.mean), len(points) // 2
        weights = math.log((len(points) + 1) / 2) - torch.arange(1, parents + 1, device=points.device).log()
        weights /= weights.sum()
        mass = 1 / float(weights.square().sum())
        moves = (points[losses.argsort()[:parents]] - self.mean) / self.step
        draws = torch.linalg.solve_triangular(self.factor.T, moves, upper=True, left=False)
        shrunk = ((size**0.5 + 2 * size / (size + 2)) / draws.norm(dim=1, keepdim=True)).clamp(max=1)
        self.mean = self.mean + self.step * weights @ (moves * shrunk)
        self.generations += 1
        steady = self._adapt_step(weights @ (draws * shrunk), mass)
        self._adapt_shape(moves * shrunk, weights, mass, steady)

    def _adapt_step(self, draw: Tensor, mass: float) -> bool:
        """And say whether the step is near enough to what it should be for the shape to learn from the path."""
        size = len(draw)
        rate = (mass + 2) / (size + mass + 5)
        damping = 1 + rate + 2 * max(0, math.sqrt((mass - 1) / (size + 1)) - 1)
        self.step_path = (1 - rate) * self.step_path + math.sqrt(rate * (2 - rate) * mass) * draw
        length = float(self.step_path.norm()) / (size**0.5 * (1 - 1 / (4 * size) + 1 / (21 * size**2)))
        self.step = min(max(self.step * math.exp(rate / damping * (length - 1)), _LEAST_STEP), _MOST_STEP)
        return length / math.sqrt(1 - (1 - rate) ** (2 * self.generations)) < 1.4 + 2 / (size + 1)

    def _adapt_shape(self, moves: Tensor, weights: Tensor, mass: float, steady: bool) -> None:
        size = len(self.mean)
        rate = (4 + mass / size) / (size + 4 + 2 * mass / size)
        from_path = 2 / ((size + 1.3) ** 2 + mass)
        from_moves = min(1 - from_path, 2 * (mass - 2 + 1 / mass) / ((size + 2) ** 2 + mass))
        self.shape_path = (1 - rate) * self.shape_path + steady * math.sqrt(rate * (2 - rate) * mass) * weights @ moves
        kept = 1 - from_path * (1 - (not steady) * rate * (2 - rate)) - from_moves
        news = from_path * self.shape_path.outer(self.shape_path) + from_moves * (weights * moves.T) @ moves
        factor, failed = torch.linalg.cholesky_ex(news.addmm_(self.factor, self.factor.T, alpha=kept))
        if not failed:  # rounding, once the shape is very narrow
            self.factor = factor.contiguous()
