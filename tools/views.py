"""Many regions on one camera, and replay beside the live daemon.

    python -m tools.views bays BAYS.csv MODEL
    python -m tools.views agreement MANIFEST.csv MODEL [--fps N]

BAYS.csv has the columns `path`, `bay`, `left`, `top`, `width` and `height`. Both manifests name JPEG files.
"""

import csv
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import click
import cv2

from ottad.replay.run import Replay
from tools.common import FILE, running
from tools.rig.camera import MjpegCamera
from tools.rig.playing import configured


@click.group(help=__doc__)
def main() -> None:
    pass


def rows_of(manifest: Path) -> list[dict[str, str]]:
    with manifest.open() as file:
        return list(csv.DictReader(file))


def camera_showing(files: list[Path], fps: float) -> MjpegCamera:
    """Frame N of its stream is file N, and then it starts again."""
    if other := next((file for file in files if file.suffix.lower() not in (".jpg", ".jpeg")), None):
        raise click.UsageError(f"{other} is not a JPEG file")
    camera = MjpegCamera(fps)
    camera.jpegs = [file.read_bytes() for file in files[-1:] + files[:-1]]
    return camera


def watch(config: dict[str, Any], frames: int) -> tuple[dict[tuple[str, int], Any], int]:
    """The top class for each view and frame, and the process tree's peak memory."""
    with running(config) as run:
        peak = 0
        while not (run.predictions() and run.predictions()[-1].frame >= frames):
            peak = max(peak, run.resident_bytes())
            assert run.process.poll() is None, run.log
            time.sleep(0.1)
        return {(each.region or each.source, each.frame): each.top[0] for each in run.predictions()}, peak


@main.command()
@click.argument("manifest", type=FILE)
@click.argument("model")
@click.option("--method", default="auto")
@click.option("--calibration", type=FILE)
@click.option("--fps", default=1.0)
@click.option("--alone", default=4, help="How many bays to run as sources of their own, for their answers.")
def bays(manifest: Path, model: str, method: str, calibration: Path | None, fps: float, alone: int) -> None:
    """All bays as regions, beside one of them, and beside some as sources."""
    rows = rows_of(manifest)
    files = [manifest.parent / path for path in dict.fromkeys(row["path"] for row in rows)]
    boxes = {row["bay"]: [float(row[key]) for key in ("left", "top", "width", "height")] for row in rows}
    regions = [{"name": f"bay{name}", "roi": box} for name, box in boxes.items()]
    base = {"model": {"name": model}, "adapt": {"method": method, "calibration": calibration}}
    click.echo(f"{len(files)} frames of {cv2.imread(str(files[0])).shape[1::-1]} at {fps:g} a second")
    for count in (1, len(regions)):
        with camera_showing(files, fps) as camera:
            source = {"name": "lot", "uri": camera.url, "regions": regions[:count]}
            together, peak = watch(base | {"sources": [source]}, len(files))
        click.echo(f"{count} bays: {camera.connections} connection, {peak / 1e6:.0f} MB, {len(together)} answers")
    with camera_showing(files, fps) as camera:
        chosen = regions[:: max(1, len(regions) // alone)]
        apart, _ = watch(base | {"sources": [region | {"uri": camera.url} for region in chosen]}, len(files))
    pairs = [(together[key], top) for key, top in apart.items() if key in together]
    same, gap = sum(a.index == b.index for a, b in pairs), max(abs(a.score - b.score) for a, b in pairs)
    click.echo(f"{len(chosen)} as sources: {same} of {len(pairs)} classes are the same, and scores within {gap:.1e}")


@main.command()
@click.argument("manifest", type=FILE)
@click.argument("model")
@click.option("--fps", default=10.0)
@click.option("--limit", default=300)
def agreement(manifest: Path, model: str, fps: float, limit: int) -> None:
    """Accuracy live, in a replay at the same rate, and in a replay with full batches."""
    rows = rows_of(manifest)[:limit]
    for method in ("auto", "norm", "tent"):
        with camera_showing([manifest.parent / row["path"] for row in rows], fps) as camera:
            config = {"model": {"name": model}, "adapt": {"method": method}, "sources": [camera.url]}
            config["watchdog"] = {"overturn_share": 1}
            tops, _ = watch(config, len(rows))
        scored = [(top, rows[frame]["label"]) for (_, frame), top in tops.items() if frame < len(rows)]
        figures = [100 * fmean(top.label == label for top, label in scored if label)]
        for how in ({"replay__fps": fps}, {"replay__protocol": "continual"}):
            settings = configured(
                model__name=model, adapt__method=method, replay__limit=limit, watchdog__overturn_share=1, **how
            )
            figures.append(Replay.open(manifest, settings).run(progress=False).accuracy)
        click.echo(f"{method}: live {figures[0]:.1f}, replay {figures[1]:.1f}, in full batches {figures[2]:.1f}")


if __name__ == "__main__":
    main()
