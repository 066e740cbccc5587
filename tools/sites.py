"""`auto` beside the frozen model on recorded sites, with and without a calibration.

    python -m tools.sites MODEL_FOLDER...

A site is a folder with `train/`, a manifest for each stream, and timm model folders. Each model's calibration is left
in its folder, and used again. A site whose `normal.csv` is a video can also be played with `--lead-in`.
"""

from collections.abc import Iterator
from pathlib import Path

import click

from ottad.backends.backbone import Backbone
from ottad.calibrate import calibrate
from ottad.engine import open_model
from ottad.replay.footage import Pictures
from ottad.replay.layouts import read_dataset
from ottad.replay.protocols import Stream
from ottad.replay.run import Replay
from ottad.replay.samples import Dataset
from ottad.replay.scores import Result
from ottad.replay.scoring import FrozenAnswers
from ottad.stream.geometry import Cutter
from ottad.views import WHOLE
from tools.common import FILE
from tools.rig.playing import configured

_ACCURACY = ["Site", "Model", "Stream", "Calibrated", "Frozen", "auto"]
_SAFETY = ["Worst class", "Balanced", "Reliable", "Wrong and reliable", "Cost", "Rollbacks"]


def play(model: Backbone, dataset: Dataset, protocol: str, calibration: Path | None, frozen: FrozenAnswers) -> Result:
    config = configured(adapt__calibration=calibration and str(calibration))
    stream = Stream(dataset, config.replay, config.adapt.seed)
    footage = Pictures({WHOLE: Cutter(model.input)}, protocol, None, stream.length, stream)
    return Replay(model, config, footage, frozen).run(progress=False)


def figures(result: Result) -> list[object]:
    """`Worst class` and `Balanced` are changes in recall. All but the cost and rollbacks are percentages."""
    gains = [each.recall - each.source_recall for each in result.classes]
    wrong_and_reliable = result.reliable_share * (1 - (result.reliable_accuracy or 0) / 100)
    shares = [result.source_accuracy, result.accuracy, min(gains), sum(gains) / len(gains)]
    shares += [result.reliable_share, wrong_and_reliable]
    return [*(f"{share:.1f}" for share in shares), f"{result.peak_compute_ratio:.2f}", result.rollbacks]


def each_alone(model: Backbone, folder: Path, protocol: str) -> Iterator[list[object]]:
    if not (calibration := folder / "site.calibration").exists():
        calibration.write_bytes(calibrate(model, folder.parent / "train").to_bytes(model))
    for manifest in sorted(folder.parent.glob("*.csv")):
        dataset, frozen = read_dataset(manifest, model), FrozenAnswers()
        for file in (calibration, None):
            yield [manifest.stem, "yes" if file else "no", *figures(play(model, dataset, protocol, file, frozen))]


def after_good_days(model: Backbone, folder: Path, protocol: str, days: int) -> Iterator[list[object]]:
    """With no calibration: `normal` some times over, then one condition, which alone is scored."""
    datasets = {manifest.stem: read_dataset(manifest, model) for manifest in sorted(folder.parent.glob("*.csv"))}
    good = datasets.pop("normal").domains * days
    for name, dataset in datasets.items():
        if len(dataset.domains) == 1:
            last = play(model, Dataset(good + dataset.domains, in_order=True), protocol, None, {}).domains[-1]
            yield [name, "no", f"{last.source_accuracy:.1f}", f"{last.accuracy:.1f}"]


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, type=FILE)
@click.option("--lead-in", default=0, help="Play `normal.csv` this many times before each stream, with no calibration.")
@click.option("--protocol", type=click.Choice(["camera", "continual"]), default="camera", show_default=True)
def main(folders: list[Path], lead_in: int, protocol: str) -> None:
    columns = _ACCURACY if lead_in else _ACCURACY + _SAFETY
    click.echo(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for folder in folders:
        model = open_model(configured(model__name=f"local-dir:{folder}"))
        for row in (
            after_good_days(model, folder, protocol, lead_in) if lead_in else each_alone(model, folder, protocol)
        ):
            click.echo(f"| {' | '.join(map(str, [folder.parent.name, folder.name, *row]))} |")


if __name__ == "__main__":
    main()
