"""Every method under the watchdog, on streams that break the papers' assumptions.

    python -m tools.guarded PHOTOS --model NAME

PHOTOS has a folder for each ImageNet class, named by wnid. Each cell is the gain over the frozen model, in points.
"""

from collections import Counter
from pathlib import Path

import click
import cv2
import numpy as np

from ottad import methods
from ottad.backends.backbone import Backbone
from ottad.config.schema import Config
from ottad.engine import Engine, open_model
from ottad.errors import UnsuitedError
from ottad.types import Pixels
from tools.common import FILE
from tools.rig.pictures import Photos
from tools.rig.playing import VIT, configured, play, tops
from tools.safety import shaken

_CLASSES, _STAY = 8, 12


def streams(photos: Photos, frames: int, weather: str | None, seed: int) -> dict[str, tuple[list[Pixels], np.ndarray]]:
    random = np.random.default_rng(seed)
    common = random.permutation([label for label, _ in Counter(photos.labels).most_common(3 * _CLASSES)])[:_CLASSES]
    by_class = [random.choice(np.flatnonzero(photos.labels == label), frames // _CLASSES) for label in common]
    scenes = np.repeat(random.choice(len(photos.files), frames // _STAY, replace=False), _STAY)
    made = {number: photos.one(number, weather) for number in {*scenes, *np.concatenate(by_class)}}
    noisy = [(made[n] + random.normal(0, 3, made[n].shape)).clip(0, 255).astype(np.uint8) for n in scenes]
    sorted_numbers = np.concatenate(by_class)
    return {
        "sorted": (shaken([made[number] for number in sorted_numbers], random), photos.labels[sorted_numbers]),
        "fixed": (noisy, photos.labels[scenes]),
    }


def accuracy(model: Backbone, config: Config, frames: list[Pixels], labels: np.ndarray, batch: int) -> float:
    engine = Engine(model, config)
    return 100 * float((tops(play(engine, frames, batch)) == labels).mean())


@click.command(help=__doc__)
@click.argument("folder", type=FILE)
@click.option("--model", "name", default=VIT)
@click.option("--size", type=int, help="A smaller input, to save time.")
@click.option("--method", "chosen", multiple=True)
@click.option("--calibration", type=FILE, help="For the methods that need one.")
@click.option("--frames", default=192)
@click.option("--weather")
@click.option("--seed", default=0)
def main(
    folder: Path,
    name: str,
    size: int | None,
    chosen: list[str],
    calibration: Path | None,
    frames: int,
    weather: str,
    seed: int,
) -> None:
    model, cases = open_model(configured(model__name=name, model__input_size=size)), {}
    for stream, (pixels, labels) in streams(Photos(folder), frames, weather, seed).items():
        pixels = [
            cv2.resize(each, (model.input.width, model.input.height), None, 0, 0, cv2.INTER_AREA) for each in pixels
        ]
        frozen = accuracy(model, configured(adapt__method="source"), pixels, labels, 16)
        cases |= {f"{stream} ({frozen:.1f}), batch {batch}": (pixels, labels, batch, frozen) for batch in (1, 16)}
    click.echo(" | ".join(["method", *cases]))
    for method in chosen or methods.names():
        config = configured(adapt__method=method, adapt__calibration=calibration and str(calibration))
        try:
            gains = [accuracy(model, config, *case) - frozen for *case, frozen in cases.values()]
        except UnsuitedError as error:
            click.echo(f"{method} | {error}")
        else:
            click.echo(" | ".join([method, *(f"{gain:+.1f}" for gain in gains)]))


if __name__ == "__main__":
    main()
