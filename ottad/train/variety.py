"""How else a picture might have looked, without changing its class."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from ottad.auto import look, restyle

_RESTYLED, _LEVELLED = 0.6, 0.75
_CLOSER, _HIDDEN = 0.5, 0.35
_MOST_ZOOM = 0.5  # as a logarithm
_CLEAR = -0.2  # of a random field: what is over this may be hidden
_DARKER = 0.7  # a logarithm too


@dataclass(frozen=True)
class Variety:
    fixed_view: bool
    conditions: bool  # false if they are what the classes mean
    normal: look.Normal | None  # what dark frames will be brought to in serving, if they will

    def __call__(self, x: Tensor, random: Generator) -> Tensor:
        x = restyle.moved(x, random, fixed_view=self.fixed_view)
        if not self.fixed_view:  # on a fixed view, what matters may be small and anywhere
            x = torch.cat([_from_elsewhere(frame, x, random) for frame in x.split(1)])
        if self.conditions:
            some = round(_RESTYLED * len(x))
            x[:some] = restyle.at_random(self._in_good_light(x[:some]), random, fixed_view=self.fixed_view)
        if self.normal and (rows := torch.from_numpy(random.uniform(size=len(x)) < _LEVELLED)).any():
            x[rows] = self.normal.level(x[rows])
        return x

    def _in_good_light(self, x: Tensor) -> Tensor:
        """A picture that was taken at night would show nothing after a simulated one."""
        if self.normal is None:
            return x
        dark = x.mean((1, 2, 3), keepdim=True) < float((self.normal.least - self.normal.steps / 2)[0].exp())
        return self.normal.level(x).where(dark, x) if dark.any() else x


def _from_elsewhere(frame: Tensor, others: Tensor, random: Generator) -> Tensor:
    """Closer up, or with something in the way."""
    if random.uniform() < _CLOSER:
        frame = _part(frame, np.exp(-random.uniform(0, _MOST_ZOOM) + random.uniform(-0.1, 0.1, 2)), random)
    if random.uniform() < _HIDDEN:
        cover = (restyle.field(frame, random, 4) - random.uniform(_CLEAR, 1)).mul_(6).clamp_(0, 1)
        frame = frame.lerp(_part(others[None, random.integers(len(others))], (0.25, 0.25), random), cover)
    return frame


def _part(frame: Tensor, shares: Any, random: Generator) -> Tensor:
    sides = np.array(frame.shape[2:])
    height, width = size = (sides * shares).clip(1, sides).astype(int)
    top, left = random.integers(sides - size + 1)
    return functional.interpolate(frame[..., top : top + height, left : left + width], frame.shape[2:], mode="bilinear")


def differ_in_light(looks: Tensor, labels: Tensor) -> bool:
    """Whether nearly every picture of one class is far darker than nearly every one of another, as with a lamp."""
    ranges = torch.stack([looks[labels == label, 0].quantile(torch.tensor([0.1, 0.9])) for label in labels.unique()])
    return bool(ranges[:, 0].max() - ranges[:, 1].min() > _DARKER)
