"""ottad beside OpenVINO and plain PyTorch, taking turns in one run, with the same threads.

    GOMP_SPINCOUNT=10000 python -m tools.benchmark engine STREAM.csv CALIBRATION_PHOTOS
    python -m tools.benchmark daemon VIDEO... [--bays BAYS.csv]

STREAM.csv is a replay manifest of varied, degraded frames, on which `auto` learns. BAYS.csv has the columns `bay`,
`left`, `top`, `width` and `height`. OpenVINO gets the precision that passed ottad's check.
"""

import csv
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import click
import psutil
import timm
import zmq
from tabulate import tabulate

from ottad.backends.backbone import Backbone
from ottad.bench import engine_step, on_pixels, plain_loop, race
from ottad.calibrate import calibrate
from ottad.engine import Engine, open_model
from ottad.stream.geometry import Cutter
from ottad.types import Pixels
from tools import plain
from tools.common import FILE, rehearsed, samples_of
from tools.rig.daemon import OTTAD
from tools.rig.pictures import pictures
from tools.rig.playing import VIT, configured

MODELS = (VIT, "vit_small_patch16_224.augreg_in21k_ft_in1k", "resnet18.a1_in1k", "mobilenetv3_small_100.lamb_in1k")
models_option = click.option("--model", "models", multiple=True, default=MODELS)
scratch = tempfile.TemporaryDirectory(prefix="ottad-")


@click.group(help=__doc__)
def main() -> None:
    pass


def compiled(name: str, sample: list[Pixels], **settings: Any) -> Backbone:
    model = open_model(configured(model__name=name, **settings))
    model.compile(model.to_images(sample))
    return model


def plain_graph(name: str, batch: int) -> Path:
    plain.write_graph(
        timm.create_model(name, pretrained=True), batch, file := Path(scratch.name, f"{time.time_ns()}.xml")
    )
    return file


def show(rows: Iterator[dict[str, Any]]) -> None:
    click.echo(tabulate(list(rows), "keys", "github", floatfmt=".2f"))


def with_few_classes(name: str, sample: list[Pixels]) -> Engine:
    """`auto` on adapted weights. A head of four classes is no quicker than the real one."""
    from safetensors.torch import save_file

    save_file(
        timm.create_model(name, pretrained=True, num_classes=4).state_dict(), file := f"{scratch.name}/few.safetensors"
    )
    engine = Engine(compiled(name, sample, model__checkpoint=file), configured(budget__compute_ratio=1.3))
    return rehearsed(engine, pictures(64, size=(224, 224)))


@main.command()
@click.argument("stream", type=FILE)
@click.argument("photos", type=FILE)
@models_option
@click.option("--rounds", default=5)
def engine(stream: Path, photos: Path, models: list[str], rounds: int) -> None:
    """Frames in memory to answers, every one different."""

    def rows() -> Iterator[dict[str, Any]]:
        for name in models:
            model = open_model(configured(model__name=name))
            frames = [Cutter(model.input)(sample.load()) for sample in samples_of(stream, model)[:1000]]
            (file := Path(scratch.name, "site")).write_bytes(calibrate(model, photos).to_bytes(model))
            model.compile(model.to_images(frames[:2]))
            adapted, net = with_few_classes(name, frames[:2]), timm.create_model(name, pretrained=True)
            for batch in (1, 16):
                learning = Engine(model, configured(adapt__calibration=str(file)))
                for each in (learning, adapted):  # past the trial, and onto compiled weights
                    race({"": engine_step(each)}, frames[-448:], batch, 1, 224 // batch)
                steps = {
                    "OpenVINO": plain.classifier(plain_graph(name, batch), model.compiled.precision or "f32"),
                    "source": engine_step(Engine(model, configured(adapt__method="source"))),
                    "adapted": engine_step(adapted),
                    "plain Tent": on_pixels(net, plain_loop(net, tent=True)),
                    "learning": engine_step(learning),
                }
                before, rates = learning.updates, race(steps, frames, batch, rounds, 48 // batch)
                ratios = {f"{each}/OpenVINO": rates[each] / rates["OpenVINO"] for each in ("source", "adapted")}
                ratios["learning/Tent"] = rates["learning"] / rates["plain Tent"]
                about = {"model": name.partition(".")[0], "in": model.compiled.precision, "batch": batch}
                yield about | rates | ratios | {"updates": learning.updates - before}

    show(rows())


def run_daemon(config: dict[str, Any], views: int) -> tuple[float, float, float]:
    """Pictures a second and CPU seconds a picture, from the 16th on, and the share of answers that were reused."""
    folder = Path(tempfile.mkdtemp(dir=scratch.name))
    publish = {"endpoint": f"ipc://{folder}/out", "wait_for_subscriber": True}
    own = {"publish": publish, "state": {"dir": str(folder)}, "control": {"endpoint": f"ipc://{folder}/c"}}
    (folder / "c.yaml").write_text(json.dumps(config | own | {"http": {"listen": "off"}}))
    with zmq.Context.instance().socket(zmq.SUB) as socket:
        socket.connect(publish["endpoint"])
        socket.subscribe("prediction/")
        process = psutil.Popen([*OTTAD, "run", "--config", folder / "c.yaml"], stderr=subprocess.DEVNULL)
        count = reused = 0
        while socket.poll(200) or process.status() != psutil.STATUS_ZOMBIE:
            with suppress(zmq.Again):
                reused += b'"reused":true' in socket.recv_multipart(zmq.NOBLOCK)[1]
                count, end = count + 1, time.perf_counter()
                if count == 16 * views:
                    start, spent = end, sum(sum(each.cpu_times()[:4]) for each in [process, *process.children()])
        spent = sum(process.cpu_times()[:4]) - spent
        process.wait()
    timed = count / views - 16
    return timed / (end - start), spent / timed, reused / count


def run_loop(video: Path, graph: Path, precision: str, boxes: list[list[float]]) -> tuple[float, float]:
    said = subprocess.check_output([sys.executable, "-m", "tools.plain", video, graph, precision, json.dumps(boxes)])
    count, seconds, cpu_s = map(float, said.split())
    return count / seconds, cpu_s / count


@main.command()
@click.argument("videos", nargs=-1, type=FILE)
@models_option
@click.option("--bays", type=FILE)
@click.option("--calibration", type=FILE)
@click.option("--rounds", default=3)
def daemon(videos: list[Path], models: list[str], bays: Path | None, calibration: Path | None, rounds: int) -> None:
    """`ottad run` with `auto` and a warm cache, from a video to a subscriber, beside a plain loop."""
    table = csv.DictReader(bays.read_text().splitlines()) if bays else []
    boxes = {row["bay"]: [float(row[key]) for key in ("left", "top", "width", "height")] for row in table}
    regions = [{"name": f"bay{name}", "roi": box} for name, box in boxes.items()]
    views = [*boxes.values()] or [[0, 0, 1, 1]]

    def rows() -> Iterator[dict[str, Any]]:
        for name in models:
            precision = compiled(name, pictures(2, size=(224, 224))).compiled.precision or "f32"
            graph = plain_graph(name, len(views))
            for video in videos:
                config = {"model": {"name": name}, "sources": [{"uri": str(video), "regions": regions}]}
                config["adapt"] = {"calibration": calibration and str(calibration)}
                turns = [
                    (*run_daemon(config, len(views)), *run_loop(video, graph, precision, views)) for _ in range(rounds)
                ]
                ours, our_cpu, reused, theirs, their_cpu = map(median, zip(*turns, strict=True))
                about = {"model": name.partition(".")[0], "video": video.name, "reused": reused}
                yield about | {"ottad": ours, "loop": theirs, "speed": ours / theirs, "CPU saving": their_cpu / our_cpu}

    show(rows())


if __name__ == "__main__":
    main()
