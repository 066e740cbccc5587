"""Seeded views of a batch, made on its own device. Images are (B, 3, H, W) in [0, 1]."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Generator, Tensor
from torch.nn import functional
from torchvision.transforms.v2 import functional as image

Edit = Callable[[Tensor], Tensor]


def _uniform(random: Generator, low: float = 0.0, high: float = 1.0) -> float:
    return low + (high - low) * float(torch.rand((), generator=random))


def blur(x: Tensor, sigma: float, radius: int | None = None) -> Tensor:
    """A separable Gaussian, with the edges repeated."""
    radius, channels = radius or math.ceil(2.5 * sigma), len(x) * x.shape[1]
    bell = (-0.5 * (torch.arange(-radius, radius + 1, device=x.device) / sigma) ** 2).softmax(0)
    planes = functional.pad(x.reshape(1, channels, *x.shape[2:]), (radius,) * 4, "replicate")
    for kernel in (bell.view(-1, 1), bell.view(1, -1)):
        planes = functional.conv2d(planes, kernel.repeat(channels, 1, 1, 1), groups=channels)
    return planes.reshape(x.shape)


def _in_random_order(x: Tensor, edits: list[Edit], random: Generator) -> Tensor:
    for position in torch.randperm(len(edits), generator=random).tolist():
        x = edits[position](x)
    return x


def _colour(random: Generator, brightness: float, contrast: float, saturation: float, hue: float) -> list[Edit]:
    return [
        partial(image.adjust_brightness, brightness_factor=_uniform(random, 1 - brightness, 1 + brightness)),
        partial(image.adjust_contrast, contrast_factor=_uniform(random, 1 - contrast, 1 + contrast)),
        partial(image.adjust_saturation, saturation_factor=_uniform(random, 1 - saturation, 1 + saturation)),
        partial(image.adjust_hue, hue_factor=_uniform(random, -hue, hue)),
    ]


def warp(x: Tensor, matrices: Tensor, padding: str) -> Tensor:
    """Resample through one affine map, (2, 3), or one for each frame. Padding and cropping cost nothing extra."""
    matrices = matrices.view(-1, 2, 3).to(x.device)
    grid = functional.affine_grid(matrices, [len(matrices), *x.shape[1:]], align_corners=False)
    return functional.grid_sample(x, grid.expand(len(x), -1, -1, -1), padding_mode=padding, align_corners=False)


def turn(degrees: float, zoom: float = 1.0, right: float = 0.0, down: float = 0.0) -> Tensor:
    cos, sin = math.cos(math.radians(degrees)) / zoom, math.sin(math.radians(degrees)) / zoom
    return torch.tensor([[cos, -sin, right], [sin, cos, down]])


def flip(x: Tensor, random: Generator) -> Tensor:
    return x.flip(3) if _uniform(random) < 0.5 else x


def strong(x: Tensor, random: Generator, *, soft: bool = False) -> Tensor:
    """CoTTA's view, one draw for the batch. `soft` is ROID's: reflected edges, and no blur or noise."""
    gamma = _uniform(random, 0.7, 1.3)
    edits = [*_colour(random, 0.4, 0.3, 0.5, 0.06), lambda x: x.clamp(min=1e-8) ** gamma]
    x = _in_random_order(x, edits, random)
    # A sixteenth of the padded image, twice the side, is a quarter in coordinates that run from -1 to 1.
    draws = [_uniform(random, *span) for span in ((-15, 15), (0.9, 1.1), (-0.25, 0.25), (-0.25, 0.25))]
    x = flip(warp(x, turn(*draws), "reflection" if soft else "border"), random)
    if not soft:
        noise = torch.randn(x.shape[1:], generator=random).to(x.device)
        x = blur(x, _uniform(random, 0.001, 0.5), radius=2).add_(noise, alpha=0.005)
    return x.clamp_(0, 1)


def contrastive(x: Tensor, random: Generator, *, crop: bool = False) -> Tensor:
    """AdaContrast's strong view, which is MoCo v2's."""
    x = resized_crops(x, random, 0.2) if crop else x
    if _uniform(random) < 0.8:
        x = _in_random_order(x, _colour(random, 0.4, 0.4, 0.4, 0.1), random)
    if _uniform(random) < 0.2:
        x = image.rgb_to_grayscale(x, 3)
    if _uniform(random) < 0.5:
        x = blur(x, _uniform(random, 0.1, 2.0))
    return flip(x, random)


def resized_crops(x: Tensor, random: Generator, least_area: float) -> Tensor:
    """Each frame's own crop and flip."""
    area, ratio, right, down, mirror = torch.rand(5, len(x), generator=random)
    area, ratio = least_area + (1 - least_area) * area, (4 / 3) ** (2 * ratio - 1)
    width, height, zero = (area * ratio).sqrt().clamp(max=1), (area / ratio).sqrt().clamp(max=1), torch.zeros(len(x))
    across = [width * torch.where(mirror < 0.5, -1, 1), zero, (1 - width) * (2 * right - 1)]
    return warp(x, torch.stack([*across, zero, height, (1 - height) * (2 * down - 1)], 1), "border")


def _augmix_edits(random: Generator) -> list[Edit]:
    """AugMix's nine operations at its severity 1."""
    level = _uniform(random, 0.01, 0.1) * (1 if _uniform(random) < 0.5 else -1)
    shear, shift = 0.3 * level, level * 2 / 3
    maps = [[1, shear, 0, 0, 1, 0], [1, 0, 0, shear, 1, 0], [1, 0, shift, 0, 1, 0], [1, 0, 0, 0, 1, shift]]
    return [
        image.autocontrast,
        image.equalize,
        partial(image.posterize, bits=4),
        partial(image.solarize, threshold=1 - abs(level)),
        *(partial(warp, matrices=m, padding="zeros") for m in (turn(30 * level), *map(torch.tensor, maps))),
    ]


def one_edit(x: Tensor, random: Generator) -> Tensor:
    """RandAugment at its mildest: one of AugMix's operations for each frame."""
    return _edit_in_place(x.clone(), torch.ones(len(x), dtype=torch.bool), random)


def _edit_in_place(x: Tensor, wanted: Tensor, random: Generator) -> Tensor:
    """Each `wanted` frame draws an operation. Those that drew the same are edited together."""
    edits = _augmix_edits(random)
    drawn = torch.randint(len(edits), (len(x),), generator=random)
    for number, edit in enumerate(edits):
        if (chosen := (drawn == number) & wanted).any():
            x[chosen] = edit(x[chosen])
    return x


def quarter_turns(frame: Tensor, views: int, random: Generator, shift: int = 4) -> Tensor:
    """DUA's views of one frame: shifted by whole pixels, perhaps mirrored, and turned."""
    matrices = torch.stack([turn(90 * each) for each in torch.randint(4, (views,), generator=random).tolist()])
    matrices[:, 0] *= torch.randint(2, (views, 1), generator=random) * 2 - 1
    pixel = 2 / torch.tensor([frame.shape[3], frame.shape[2]])
    matrices[:, :, 2] = torch.randint(-shift, shift + 1, (views, 2), generator=random) * pixel
    return warp(frame.expand(views, -1, -1, -1), matrices, "zeros")


def without_some_low_frequencies(x: Tensor, random: Generator, chance: float, side: float = 0.2) -> Tensor:
    """SPA's view. Within the middle `side` of the spectrum, each wave about mid-grey is dropped by `chance`."""
    height, width = x.shape[2:]
    low = (torch.fft.fftfreq(height).abs()[:, None] < side / 2) & (torch.fft.rfftfreq(width) < side / 2)
    dropped = low & (torch.rand(*x.shape[:2], *low.shape, generator=random) < chance)
    above = torch.arange(1, (height + 1) // 2)
    dropped[..., -above, 0] = dropped[..., above, 0]  # this column holds both halves of its waves
    spectrum = torch.fft.rfft2(x - 0.5).masked_fill(dropped.to(x.device), 0)
    return torch.fft.irfft2(spectrum, (height, width)).add_(0.5)


def augmix(frame: Tensor, views: int, random: Generator) -> Tensor:
    """MEMO's views of one frame."""
    crops = resized_crops(frame.expand(views, -1, -1, -1), random, 0.08)
    shares = functional.normalize(torch.empty(3, views, 1, 1, 1).exponential_(generator=random), p=1, dim=0)
    mixed = torch.zeros_like(crops)
    for share in shares.to(frame.device):
        chain, depth = crops.clone(), torch.randint(1, 4, (views,), generator=random)
        for step in range(3):
            _edit_in_place(chain, depth > step, random)
        mixed += share * chain
    return crops.lerp(mixed, torch.rand(views, 1, 1, 1, generator=random).to(frame.device))


def shuffle_tiles(x: Tensor, random: Generator, tiles: int = 4) -> Tensor:
    """Each frame's tiles in an order of its own. A remainder at the right and bottom stays."""
    height, width = x.shape[2] // tiles, x.shape[3] // tiles
    shuffled = x.clone()
    source, target = (each.unfold(2, height, height).unfold(3, width, width) for each in (x, shuffled))
    order = torch.rand(len(x), tiles**2, generator=random).argsort(1).to(x.device)
    target.copy_(source.flatten(2, 3).take_along_dim(order[:, None, :, None, None], 2).view(target.shape))
    return shuffled
