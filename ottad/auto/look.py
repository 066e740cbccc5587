"""How a frame looks, apart from what it shows, and the range of looks that is normal at a site."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ottad.types import Light, Pixels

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
_UNBIASED = (1 - 1 / _THUMBNAIL**2) ** -0.5
_TINTS_AND_GREY = np.vstack([np.eye(3) - 1 / 3, np.full(3, 1 / 3)])
_MOST_GAIN = 24.0
_SAME_VIEW = 0.75  # the median frame's correlation with the mean frame
_TINY = 0.002  # half a grey level, to keep logarithms finite
_DARK, _FLAT, _VEILED, _NOISY, _GREY = 0.14, 0.04, 0.12, 0.4, 0.05


def thumbnails(x: Tensor) -> Tensor:
    """Small enough for sensor noise to average out."""
    return functional.adaptive_avg_pool2d(x, _THUMBNAIL)


def layouts(x: Tensor) -> Tensor:
    """Unit vectors whose product is near 1 for frames of the same scene, in any light."""
    grey = thumbnails(x).mean(1).flatten(1)
    return functional.normalize(grey - grey.mean(1, keepdim=True))


def share_a_background(layouts: Tensor) -> bool:
    return bool((layouts @ functional.normalize(layouts.mean(0), dim=0)).median() > _SAME_VIEW)


def as_pixels(x: Tensor) -> list[Pixels]:
    planes = (x * 255).clamp_(0, 255).round_().byte().cpu().numpy()
    return [np.asarray(cv2.merge(tuple(frame))) for frame in planes]


def measure(frames: Sequence[Pixels]) -> Tensor:
    """(B, measures), from the bytes, so that nothing is read back from a GPU."""
    return torch.from_numpy(np.log([*map(_measure, frames)], dtype=np.float32))


def _measure(pixels: Pixels) -> list[float]:
    coarse = _halved(_halved(pixels * np.uint16(256))).astype(np.float32) / (256 * 255)
    small = cv2.resize(coarse, (_THUMBNAIL, _THUMBNAIL), interpolation=cv2.INTER_AREA)
    tones = cv2.transform(small, _TINTS_AND_GREY)
    *tints, contrast = (cv2.meanStdDev(tones)[1][:, 0] * _UNBIASED).tolist()
    contrast += _TINY
    red, green, blue = (mean + _TINY for mean in cv2.mean(small)[:3])
    light = [(red + green + blue) / 3, contrast, red / green, blue / green, sum(tints) / 3 / contrast + 0.03]
    fine, coarse = cv2.extractChannel(pixels, 1), cv2.extractChannel(coarse, 1)
    across, down = (_mean_step(lines) / 255 for lines in (fine[::4], cv2.transpose(fine)[::4]))
    coarse_steps = _mean_step(coarse) + _mean_step(cv2.transpose(coarse)) + _TINY / 4
    return light + [(steps + _TINY / 4) / contrast for steps in (across, down, coarse_steps)]


def _halved(image: Any) -> Any:
    rows, columns = (side // 2 for side in image.shape[:2])
    return cv2.resize(image[: 2 * rows, : 2 * columns], (columns, rows), interpolation=cv2.INTER_AREA)


def _mean_step(lines: Any) -> float:
    return float(cv2.norm(lines[:, 1:], lines[:, :-1], cv2.NORM_L1) / max(lines[:, 1:].size, 1))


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

    def holds(self, looks: Tensor) -> list[bool]:
        least, most, margin, seen = self.least.numpy(), self.most.numpy(), self.steps.numpy() / 2, looks.numpy()
        return [*map(bool, np.all((seen > least - margin) & (seen < most + margin), axis=1))]

    def distances(self, looks: Sequence[Tensor], look: Tensor) -> Any:
        """Of each of `looks` from `look`, in steps."""
        return (np.abs(np.array([each.numpy() for each in looks]) - look.numpy()) / self.steps.numpy()).max(1)

    def level(self, x: Tensor, looks: Tensor | None = None) -> Tensor:
        """Bring a dark, washed out or veiled frame to the site's usual brightness and contrast."""
        if looks is None:
            grey = thumbnails(x).mean(1).flatten(1).cpu().numpy()
            brightness, contrast = grey.mean(1), grey.std(1, ddof=1) + _TINY
        else:
            brightness, contrast = np.exp(looks.numpy()[:, 0]) - _TINY, np.exp(looks.numpy()[:, 1])
        (darkest, flattest), brightest = np.exp(self.lower.numpy()[:2]), np.exp(self.upper.numpy()[0])
        gain = np.clip(flattest / contrast, 1, _MOST_GAIN)
        offset = np.clip(brightness, darkest, brightest) - brightness * gain
        gains, offsets = torch.from_numpy(np.stack([gain, offset])[..., None, None, None]).to(x.device)
        return (x * gains).add_(offsets).clamp_(0, 1)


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
