"""TeSLA's learnt augmentation. An edit takes frames and a strength from 0 to 1, and both get a gradient."""

import math
from collections.abc import Callable
from functools import partial
from itertools import combinations

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as image

from ottad.adapt import augment
from ottad.adapt.state import Stateful


def _slide(place: int, most: float, x: Tensor, strength: Tensor) -> Tensor:
    """One entry of an affine map: a shear or a shift."""
    entry = torch.arange(6, device=x.device) == place
    return augment.warp(x, torch.eye(2, 3, device=x.device).flatten() + entry * most * (2 * strength - 1), "zeros")


def _rotate(x: Tensor, strength: Tensor) -> Tensor:
    angle = math.radians(30) * (2 * strength - 1)
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    return augment.warp(x, torch.stack([cos, -sin, zero, sin, cos, zero]), "zeros")


def _enhance(without: augment.Edit, x: Tensor, strength: Tensor) -> Tensor:
    dull = without(x)
    return (dull + (x - dull) * (0.1 + 1.8 * strength)).clamp(0, 1)


def _straight_through(edit: Callable[[Tensor, float], Tensor], x: Tensor, strength: Tensor) -> Tensor:
    return edit(x.detach(), float(strength.detach())) + (x - x.detach()) + (strength - strength.detach())


def _fixed(edit: augment.Edit, x: Tensor, _: Tensor) -> Tensor:
    return edit(x.detach()) + (x - x.detach())


EDITS: list[Callable[[Tensor, Tensor], Tensor]] = [
    *(partial(_slide, place, 0.3) for place in (1, 3)),
    *(partial(_slide, place, 0.9) for place in (2, 5)),  # 0.45 of a side, where that runs from -1 to 1
    _rotate,
    partial(_enhance, lambda x: image.rgb_to_grayscale(x).mean((2, 3), keepdim=True)),
    partial(_enhance, image.rgb_to_grayscale),
    partial(_enhance, torch.zeros_like),
    partial(_enhance, partial(augment.blur, sigma=0.6, radius=1)),
    partial(_straight_through, image.solarize),
    partial(_straight_through, lambda x, strength: image.posterize(x, round(4 + 4 * strength))),
    partial(_fixed, image.autocontrast),
    lambda x, _: 1 - x,
    partial(_fixed, image.equalize),
]
PAIRS = list(combinations(EDITS, 2))


class Policy(Stateful):
    """How likely each pair of edits is, and the strengths of its two."""

    def __init__(self, device: torch.device) -> None:
        self.logits = torch.zeros(len(PAIRS), device=device).requires_grad_()
        self.strengths = torch.zeros(len(PAIRS), 2, device=device).requires_grad_()

    def draw(self, count: int, random: torch.Generator, *, evenly: bool = False) -> list[int]:
        chances = torch.ones(len(PAIRS)) if evenly else self.logits.detach().softmax(0).cpu()
        return torch.multinomial(chances, count, replacement=True, generator=random).tolist()

    def edited(self, x: Tensor, pairs: list[int]) -> Tensor:
        frames = []
        for frame, pair in zip(x.split(1), pairs, strict=True):
            (first, second), strengths = PAIRS[pair], self.strengths[pair].sigmoid()
            frames.append(second(first(frame, strengths[0]), strengths[1]))
        return torch.cat(frames)

    def loss(self, losses: Tensor, pairs: list[int]) -> Tensor:
        """The strengths descend each frame's loss, and a pair grows likelier the lower that is."""
        return (losses + losses.detach() * self.logits.log_softmax(0)[pairs]).mean()
