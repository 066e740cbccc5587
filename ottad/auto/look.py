"""How a frame looks, apart from what it shows, and the range of looks that is normal at a site."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ottad.types import Light

# Each measure is a logarithm. Beside it stands the least difference that counts, however steady the site is.
_LEAST_STEPS = {
    "brightness": 0.2,
    "contrast": 0.2,
    "redness": 0.1,
    "blueness": 0.1,
    "colourfulness": 0.3,
    "detail across": 0.2,
    "detail down": 0.2,
    "coarse detail": 0.15,
}
_STEPS = torch.tensor(list(_LEAST_STEPS.values()))
_QUANTILES = (0.01, 0.25, 0.75, 0.99)
_THUMBNAIL = 28
_MOST_GAIN = 24.0
_TINY = 0.002  # half a grey level, to keep logarithms finite
_DARK, _FLAT, _VEILED, _NOISY, _GREY = 0.14, 0.04, 0.12, 0.4, 0.05


def thumbnails(x: Tensor) -> Tensor:
    """Small enough for sensor noise to average out."""
    return functional.adaptive_avg_pool2d(x, _THUMBNAIL)


def layouts(x: Tensor) -> Tensor:
    """Unit vectors whose product is near 1 for frames of the same scene, in any light."""
    grey = thumbnails(x).mean(1).flatten(1)
    return functional.normalize(grey - grey.mean(1, keepdim=True))


def measure(x: Tensor) -> Tensor:
    """(B, measures) on the CPU."""
    fine = x[:, 1]
    coarse = functional.avg_pool2d(fine, 4)
    steps = [(fine[:, ::4], 2), (fine[:, :, ::4], 1), (coarse, 1), (coarse, 2)]
    parts = [each.diff(dim=dim).abs_().mean((1, 2))[:, None] for each, dim in steps]
    return _from_summary(torch.cat([*parts, thumbnails(x).flatten(1)], 1).cpu().numpy())


@np.errstate(all="ignore")
def _from_summary(summary: Any) -> Tensor:
    """In NumPy, which is far quicker on so few numbers."""
    across, down, *coarse = summary[:, :4].T + _TINY / 4
    small = summary[:, 4:].reshape(len(summary), 3, -1)
    grey = small.mean(1)
    contrast = grey.std(1, ddof=1) + _TINY
    red, green, blue = small.mean(2).T + _TINY
    colour = (small - grey[:, None]).std(2, ddof=1).mean(1)
    light = [(red + green + blue) / 3, contrast, red / green, blue / green, colour / contrast + 0.03]
    detail = [across / contrast, down / contrast, sum(coarse) / contrast]
    return torch.from_numpy(np.log(np.stack(light + detail, 1))).nan_to_num_(0)


class Normal(NamedTuple):
    """Quantiles of the looks of frames in good conditions. Every class counts, so a run of one stays inside them."""

    least: Tensor
    lower: Tensor
    upper: Tensor
    most: Tensor

    @classmethod
    def of(cls, looks: Tensor) -> "Normal":
        return cls(*looks.quantile(torch.tensor(_QUANTILES), dim=0))

    @property
    def steps(self) -> Tensor:
        """The unit in which looks are compared."""
        return torch.maximum(self.upper - self.lower, _STEPS)

    def holds(self, looks: Tensor) -> Tensor:
        margin = self.steps / 2
        return ((looks > self.least - margin) & (looks < self.most + margin)).all(1)

    def level(self, x: Tensor) -> Tensor:
        """Bring a dark, washed out or veiled frame to the site's usual brightness and contrast."""
        grey = thumbnails(x).mean(1).flatten(1)
        brightness, contrast = grey.mean(1).view(-1, 1, 1, 1), grey.std(1).view(-1, 1, 1, 1) + _TINY
        darkest, flattest = self.lower[:2].exp().tolist()
        gain = (flattest / contrast).clamp(1, _MOST_GAIN)
        wanted = brightness.clamp(darkest, float(self.upper[0].exp()))
        return torch.addcmul(wanted - brightness * gain, x, gain).clamp_(0, 1)


def lights(looks: Tensor) -> list[Light]:
    """By standards that hold at any site."""
    verdicts: list[Light] = []
    for brightness, contrast, *_, across, down, _ in looks.exp().tolist():
        spoiled = contrast < max(_FLAT, _VEILED * brightness) or (across + down) / 2 > _NOISY
        verdicts.append("dark" if brightness < _DARK else "flat or noisy" if spoiled else "good")
    return verdicts


def daylight(looks: Tensor) -> Tensor:
    """Whether each frame has good light and colour. A camera loses its colour when it switches to infrared."""
    coloured = looks[:, list(_LEAST_STEPS).index("colourfulness")].exp() > _GREY
    return coloured & torch.tensor([light == "good" for light in lights(looks)])
