"""Simulated conditions, drawn afresh for each frame. Each effect maps (1, 3, H, W) in about [0, 1] to the same."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from ottad.adapt.augment import blur, turn, warp

Restyle = Callable[[Tensor, Generator], Tensor]

_AS_IT_IS = 0.15
_FIXED_VIEW_MOVEMENT = 0.15  # more would push things at the edge out of view


def _normal(x: Tensor, random: Generator, *shape: int) -> Tensor:
    return torch.from_numpy(random.standard_normal(shape, dtype=np.float32)).to(x.device)


def field(x: Tensor, random: Generator, cells: int) -> Tensor:
    """A smooth random pattern over the frame, with a deviation near 1."""
    coarse = _normal(x, random, 1, 1, cells, cells)
    return functional.interpolate(coarse, x.shape[2:], mode="bilinear", align_corners=True)


def _tint(x: Tensor, random: Generator) -> Tensor:
    return x * _normal(x, random, 3, 1, 1).mul_(0.18).exp_()


def _grey(x: Tensor, random: Generator) -> Tensor:
    mix = x.new_tensor(random.dirichlet([1.5] * 3)).view(3, 1, 1)
    return x.lerp((x * mix).sum(1, keepdim=True), min(1.0, random.uniform(0.5, 2)))


def _gamma(x: Tensor, random: Generator) -> Tensor:
    return x.clamp(min=1e-4) ** math.exp(random.uniform(-0.6, 0.6))


def _tones(x: Tensor, random: Generator) -> Tensor:
    """A tone curve that may even turn back, as if things were made of other stuff. Hues stay."""
    grey, pieces = x.mean(1, keepdim=True), int(random.integers(3, 7))
    curve = x.new_tensor(np.linspace(0, 1, pieces + 1) + random.normal(0, 0.3, pieces + 1)).clamp_(0, 1)
    place = grey.clamp(0, 0.999) * pieces
    toned = torch.lerp(curve[place.long()], curve[place.long() + 1], place.frac())
    return toned + (x - grey) * random.uniform(0.5, 2.5)


def _poster(x: Tensor, random: Generator) -> Tensor:
    """Flat tones with dark outlines, as heavy processing leaves them."""
    smooth, tones = blur(x, random.uniform(0.5, 2)), int(random.integers(3, 9))
    edges = (smooth - blur(smooth, 2.0)).abs().mean(1, keepdim=True)
    outline = (edges * random.uniform(0, 0.3) / (edges.mean() + 1e-4)).clamp_(0, 1)
    return (smooth * tones).round_().div_(tones) * (1 - outline)


def _uneven_light(x: Tensor, random: Generator) -> Tensor:
    return x * field(x, random, int(random.integers(2, 5))).mul_(random.uniform(0.1, 0.5)).exp_()


def _beam(x: Tensor, random: Generator) -> Tensor:
    """One lamp, or a lens's dark corners."""
    down, across = (torch.linspace(-1, 1, side, device=x.device) - random.uniform(-0.5, 0.5) for side in x.shape[2:])
    glow = (-(down[:, None] ** 2 + across**2) / random.uniform(0.3, 1.5)).exp()
    return x * (glow + random.uniform(0.15, 0.6))


def _shadow(x: Tensor, random: Generator) -> Tensor:
    return x * (1 - random.uniform(0.2, 0.7) * field(x, random, 4).mul_(random.uniform(4, 30)).sigmoid_())


def _spots(x: Tensor, random: Generator) -> Tensor:
    """Drops, flakes or dirt."""
    cover = (field(x, random, int(random.integers(12, 56))) - random.uniform(0.8, 1.5)).mul_(4).clamp_(0, 1)
    return x.lerp(x.new_tensor(random.uniform()), cover * random.uniform(0.4, 1))


def _streaks(x: Tensor, random: Generator) -> Tensor:
    """Rain: a fine pattern, stretched along one direction."""
    pattern = _normal(x, random, 1, 1, int(random.integers(6, 20)), x.shape[3])
    pattern = functional.interpolate(pattern, x.shape[2:], mode="bilinear")
    slanted = warp(pattern, turn(random.uniform(-50, 50)), "reflection")
    cover = (slanted - random.uniform(0.3, 1.0)).mul_(3).clamp_(0, 1)
    return x.lerp(x.new_tensor(random.uniform(0.6, 1)), cover * random.uniform(0.3, 0.9))


def _blocks(x: Tensor, random: Generator) -> Tensor:
    """What a starved encoder leaves."""
    cells = int(random.integers(28, 80))
    return functional.interpolate(functional.interpolate(x, (cells, cells), mode="area"), x.shape[2:])


def _defocus(x: Tensor, random: Generator) -> Tensor:
    return blur(x, random.uniform(0.002, 0.011) * x.shape[3])


def _veil(x: Tensor, random: Generator) -> Tensor:
    thickness = field(x, random, 4).mul_(random.uniform(0, 0.1)).add_(random.uniform(0.2, 0.85)).clamp_(0, 0.95)
    return x.lerp(x.new_tensor(random.uniform(0.4, 0.95)), thickness)


def _exposure(x: Tensor, random: Generator) -> Tensor:
    return x * math.exp(random.uniform(-3.2, 0.7))


def _noise(x: Tensor, random: Generator) -> Tensor:
    grain, channels = int(random.choice([1, 2, 3])), int(random.choice([1, 3]))
    noise = _normal(x, random, 1, channels, x.shape[2] // grain, x.shape[3] // grain)
    strength = min(math.exp(random.uniform(-5.8, -2.8)), float(x.std()) / 2)
    return x.add(functional.interpolate(noise, x.shape[2:], mode="bilinear"), alpha=strength)


# In the order that light meets them, each with its chance.
EFFECTS: dict[str, tuple[Restyle, float]] = {
    "tones": (_tones, 0.25),
    "poster": (_poster, 0.15),
    "tint": (_tint, 0.5),
    "grey": (_grey, 0.3),
    "gamma": (_gamma, 0.5),
    "uneven light": (_uneven_light, 0.4),
    "beam": (_beam, 0.2),
    "shadow": (_shadow, 0.2),
    "spots": (_spots, 0.15),
    "streaks": (_streaks, 0.08),
    "defocus": (_defocus, 0.4),
    "veil": (_veil, 0.3),
    "exposure": (_exposure, 0.6),
    "noise": (_noise, 0.7),
    "blocks": (_blocks, 0.08),
}


def as_it_is(x: Tensor, _: Generator) -> Tensor:
    return x


def at_random(x: Tensor, random: Generator, *, fixed_view: bool = False) -> Tensor:
    """On a fixed view, things keep their tones, and a faint one is often all that there is to see."""
    effects = [effect for name, effect in EFFECTS.items() if not (fixed_view and name == "tones")]
    frames = []
    for frame in x.split(1):
        if random.uniform() > _AS_IT_IS:
            for effect, chance in effects:
                frame = effect(frame, random) if random.uniform() < chance else frame
        frames.append(frame)
    return to_eight_bits(torch.cat(frames))


def to_eight_bits(x: Tensor) -> Tensor:
    return x.clamp(0, 1).mul_(255).round_().div_(255)


def moved(x: Tensor, random: Generator, *, fixed_view: bool) -> Tensor:
    """From a slightly different viewpoint. Never mirrored: left and right may be what the classes mean."""
    amount = _FIXED_VIEW_MOVEMENT if fixed_view else 1.0
    draws = random.uniform(-amount, amount, (len(x), 4))
    views = [turn(10 * angle, math.exp(0.2 * zoom), 0.15 * right, 0.15 * down) for angle, zoom, right, down in draws]
    return warp(x, torch.stack(views).float(), "reflection")
