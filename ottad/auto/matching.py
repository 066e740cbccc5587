"""A simulated condition with the stream's own colours, blur and noise."""

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from ottad.auto import look, restyle
from ottad.auto.bank import Bank
from ottad.auto.filters import OPPONENT

_COARSE = 4  # cycles across the frame. Below this, differences are the scene's, not the condition's.
_VARIATION = 0.15
_HIDDEN_FADE = 0.5
_TILES = 7


class Match:
    """Restyles good frames to look like `seen`. Only statistics and flicker are copied, so no object comes along.

    Each seen frame is compared with the bank's most similar one, so the mix of classes in view cancels out.
    """

    def __init__(self, seen: Tensor, bank: Bank) -> None:
        self._weather = _passing_weather(seen) if bank.fixed_view else torch.zeros_like(seen)
        seen = seen - self._weather
        twins = bank.images((look.layouts(seen).cpu() @ bank.layouts.T).argmax(1), seen.device)
        self._from_colour, self._to_colour = twins.mean((0, 2, 3)), seen.mean((0, 2, 3))
        self._mixing = _colour_map(_covariance(twins), _covariance(seen)).to(seen.device)
        self._good, self._wanted = _power(self._recoloured(twins)), _power(seen)
        down = torch.fft.fftfreq(seen.shape[2], 1 / seen.shape[2], device=seen.device)
        across = torch.fft.rfftfreq(seen.shape[3], 1 / seen.shape[3], device=seen.device)
        self._cycles = torch.hypot(down[:, None], across)

    def _recoloured(self, x: Tensor) -> Tensor:
        mixed = torch.einsum("ij,bjhw->bihw", self._mixing, x - self._from_colour.view(3, 1, 1))
        return mixed + self._to_colour.view(3, 1, 1)

    def __call__(self, x: Tensor, random: Generator) -> Tensor:
        """Detail that the stream lacks is filtered out, and what it has in excess is added as noise."""
        draws = x.new_tensor(random.uniform(-1, 1, (4, len(x), 1, 1, 1)))
        fine = self._cycles > _COARSE
        # Noise may hide a blur, so some frames get one.
        hidden_blur = (-((self._cycles * draws[0].clamp(min=0) / 30) ** 2)).exp()
        kept = (self._wanted / self._good).clamp(max=1).sqrt().where(fine, 1) * hidden_blur
        excess = (self._wanted - self._good * kept**2).clamp(min=0).sqrt() * fine
        white = x.new_tensor(random.standard_normal(x.shape, dtype="float32"))
        # So may weather hide a loss of contrast.
        scene = self._recoloured(x).lerp(self._to_colour.view(3, 1, 1), _HIDDEN_FADE * draws[3].clamp(min=0))
        spectrum = _spectrum(scene) * kept + _spectrum(white) * excess * (1 + 2 * _VARIATION * draws[1])
        styled = _rotated(torch.fft.irfft2(spectrum, x.shape[2:], norm="ortho"), OPPONENT.T)
        styled += torch.stack([self._draw_weather(random) for _ in x])
        return restyle.to_eight_bits(styled * (1 + _VARIATION * draws[2]))

    def _draw_weather(self, random: Generator) -> Tensor:
        """Half a turn keeps the slant of streaks. With a shift, it leaves no trace of the scene in its place."""
        weather = self._weather[random.integers(len(self._weather))].flip(1, 2)
        return weather.roll(random.integers(weather.shape[1:]).tolist(), (1, 2))


def _passing_weather(seen: Tensor) -> Tensor:
    """What flickers all over a fixed view: rain, snow or noise. Something that moves in one part of it is left out."""
    nearby = (torch.arange(len(seen))[:, None] + torch.arange(-2, 3)) % len(seen)
    flicker = seen - torch.stack([seen[rows].median(0).values for rows in nearby])
    energy = functional.adaptive_avg_pool2d(flicker.square().mean(1, keepdim=True), _TILES)
    usual = energy.flatten(1).median(1).values.view(-1, 1, 1, 1)
    return flicker * functional.interpolate((2 * usual / (energy + 1e-9)).clamp(max=1), seen.shape[2:])


def _rotated(x: Tensor, basis: Tensor) -> Tensor:
    return torch.einsum("ij,bjhw->bihw", basis.to(x.device), x)


def _spectrum(x: Tensor) -> Tensor:
    """Of luma and two colour differences, whose noise is nearly independent."""
    spectrum: Tensor = torch.fft.rfft2(_rotated(x, OPPONENT), norm="ortho")
    return spectrum


def _power(x: Tensor) -> Tensor:
    """Smoothed, and tapered so that the frame's edges add none."""
    taper = torch.outer(*(torch.hann_window(side, device=x.device).sqrt() for side in x.shape[2:]))
    power = _spectrum((x - x.mean((2, 3), keepdim=True)) * taper).abs().square().mean(0) / taper.square().mean()
    return functional.avg_pool2d(power, 3, 1, 1, count_include_pad=False) + 1e-8


def _covariance(x: Tensor) -> Tensor:
    x = look.thumbnails(x)
    centred = (x - x.mean((2, 3), keepdim=True)).transpose(0, 1).flatten(1)
    return (centred @ centred.T / centred.shape[1]).double().cpu() + 1e-7 * torch.eye(3)


def _root(matrix: Tensor, power: float = 0.5) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    root: Tensor = vectors * values.clamp(min=1e-16) ** power @ vectors.T
    return root


def _colour_map(source: Tensor, target: Tensor) -> Tensor:
    """The linear map that turns one covariance into the other and moves colours least (Pitié and Kokaram 2007)."""
    root, inverse = _root(source), _root(source, -0.5)
    return (inverse @ _root(root @ target @ root) @ inverse).float()
