"""Where `auto` must be no worse than the frozen model, and what it does for models with few classes.

    python -m tools.safety PHOTOS CALIBRATION_PHOTOS [CHECK]...

PHOTOS has a folder for each ImageNet class, named by wnid. The checks are listed in `CHECKS`.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import timm
import torch
from imagecorruptions import corrupt
from torch import nn

from ottad.backends.backbone import Backbone
from ottad.calibrate import calibrate
from ottad.config.schema import ModelConfig
from ottad.engine import Engine, open_model
from ottad.replay.samples import CORRUPTIONS
from ottad.types import Pixels
from tools.common import FILE
from tools.rig.pictures import Photos
from tools.rig.playing import VIT, configured, play, tops

Case = tuple[str, Backbone, list[Pixels], np.ndarray, np.ndarray | None]
"""A name, a model, frames, their labels, and which frames to score if not all."""

WEATHERS = ("fog", "snow", "frost")


def spoiled(photos: Photos, numbers: np.ndarray, name: str, severity: int = 5) -> list[Pixels]:
    return [corrupt(photos.one(number), corruption_name=name, severity=severity) for number in numbers]


def shaken(frames: list[Pixels], random: np.random.Generator) -> list[Pixels]:
    padded = (np.pad(frame, ((16, 16), (16, 16), (0, 0)), "reflect") for frame in frames)
    cuts = random.integers(0, [33, 33, 2], (len(frames), 3))
    return [
        p[y : y + 224, x : x + 224][:, :: 2 * flip - 1].copy() for p, (y, x, flip) in zip(padded, cuts, strict=True)
    ]


def with_head(weight: torch.Tensor, bias: torch.Tensor) -> Backbone:
    net = timm.create_model(VIT, pretrained=True, num_classes=len(weight))
    net.head.load_state_dict({"weight": weight, "bias": bias})
    return Backbone(net, ModelConfig())


def alone(model: Backbone, photos: Photos, random: np.random.Generator) -> Iterator[Case]:
    for name in CORRUPTIONS:
        for severity in (1, 5):
            numbers = random.permutation(len(photos.files))[:320]
            yield f"{name} {severity}", model, spoiled(photos, numbers, name, severity), photos.labels[numbers], None


def orders(model: Backbone, photos: Photos, random: np.random.Generator) -> Iterator[Case]:
    numbers = random.permutation(len(photos.files))[:750]
    mixed = [spoiled(photos, [number], random.choice(CORRUPTIONS))[0] for number in numbers]
    yield "mixed frame by frame", model, mixed, photos.labels[numbers], None
    numbers = np.repeat(np.sort(numbers[:60]), 12)
    for name in ("fog", "pixelate"):
        yield (
            f"sorted by class, {name}",
            model,
            shaken(spoiled(photos, numbers, name), random),
            photos.labels[numbers],
            None,
        )


def conditions(model: Backbone, photos: Photos, random: np.random.Generator) -> Iterator[Case]:
    """A head fitted to tell fog from clear, with labels that don't give that away."""
    numbers = random.permutation(len(photos.files))[:400]
    clear = [photos.one(number) for number in numbers]
    foggy = [spoiled(photos, [number], "fog", int(random.integers(1, 6)))[0] for number in numbers]
    features = torch.cat([model(model.to_images(frames[:80])).features for frames in (clear, foggy)])
    optimizer = torch.optim.AdamW((head := nn.Linear(features.shape[1], 2, device=model.device)).parameters(), 0.003)
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(features), torch.arange(160, device=model.device) // 80).backward()
        optimizer.step()
    fitted, places = with_head(head.weight, head.bias), np.arange(320)
    for name, labels in {
        "in spells": places // 80 % 2,
        "at random": random.integers(0, 2, 320),
        "always": places * 0 + 1,
    }.items():
        frames = [(foggy if label else clear)[80 + place] for place, label in enumerate(labels)]
        yield f"fog-or-clear head, fog {name}", fitted, frames, labels, None


def three_classes(model: Backbone, photos: Photos, random: np.random.Generator) -> Iterator[Case]:
    common = [label for label, _ in Counter(photos.labels).most_common(18)]
    for classes in random.permutation(common).reshape(-1, 3):
        cut = with_head(*(part[classes] for part in model.head()))
        numbers = random.choice(np.flatnonzero(np.isin(photos.labels, classes)), 256)
        labels = np.array([list(classes).index(label) for label in photos.labels[numbers]])
        yield f"classes {classes}, clear", cut, shaken([photos.one(n) for n in numbers], random), labels, None
        yield f"classes {classes}, fog", cut, shaken(spoiled(photos, numbers, "fog"), random), labels, None


def rare_class(model: Backbone, photos: Photos, random: np.random.Generator) -> Iterator[Case]:
    """Five common classes, and five that each make up 2% of the frames. Only the rare ones are scored."""
    ranked = [label for label, _ in Counter(photos.labels).most_common(40)]
    for name in (*WEATHERS, "spatter"):
        rare = random.random(1600) < 0.1
        pools = [np.flatnonzero(np.isin(photos.labels, c)) for c in (ranked[:5], random.choice(ranked[5:], 5, False))]
        numbers = np.array([random.choice(pools[int(flag)]) for flag in rare])
        made = dict(zip(np.unique(numbers), spoiled(photos, np.unique(numbers), name), strict=True))
        yield (
            f"recall of 2% classes, {name}",
            model,
            shaken([made[n] for n in numbers], random),
            photos.labels[numbers],
            rare,
        )


CHECKS = {check.__name__: check for check in (alone, orders, conditions, three_classes, rare_class)}


@click.command(help=__doc__)
@click.argument("folder", type=FILE)
@click.argument("good", type=FILE)
@click.argument("checks", nargs=-1, type=click.Choice(list(CHECKS)))
@click.option("--seed", default=0)
def main(folder: Path, good: Path, checks: list[str], seed: int) -> None:
    torch.manual_seed(seed)
    base, photos = open_model(configured(model__name=VIT)), Photos(folder)
    click.echo("| Stream | Frozen | Gain, calibrated | Gain, uncalibrated |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for check in checks or CHECKS:
            for name, model, frames, labels, scored in CHECKS[check](base, photos, np.random.default_rng(seed)):
                if not (file := Path(scratch, model.fingerprint)).exists():
                    file.write_bytes(calibrate(model, good).to_bytes(model))
                configs = [configured(adapt__method="source"), configured(adapt__calibration=str(file)), configured()]
                hits = [tops(play(Engine(model, config), frames)) == labels for config in configs]
                frozen, *ours = (100 * each[slice(None) if scored is None else scored].mean() for each in hits)
                click.echo(f"| {name} | {frozen:.1f} | {ours[0] - frozen:+.1f} | {ours[1] - frozen:+.1f} |")


if __name__ == "__main__":
    main()
