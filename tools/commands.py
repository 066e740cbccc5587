"""Each command and each source of single pictures, on a usual input and on ten times as much, in seconds and MB.

    python -m tools.commands [NAME...]

Pictures are the demo's, and the model is MobileNetV3-S. A source is timed from its first answer to its last.
"""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import click
import cv2
import psutil
import timm
import zmq
from tabulate import tabulate

from ottad import Adaptive, Subscriber
from ottad.cli.options import BASE_MODEL
from ottad.demo import gate
from ottad.types import Pixels
from tools.common import running
from tools.rig.daemon import OTTAD, Daemon
from tools.rig.snapshots import SnapshotCamera, encoded

Cost = tuple[float, float | None]
USUAL_PICTURES, USUAL_REGIONS = 300, 40
scratch = tempfile.TemporaryDirectory(prefix="ottad-")


def cost_of(*arguments: object) -> Cost:
    """Memory is sampled, since the kernel's own peak would start at this process's size."""
    start, peak = time.perf_counter(), 0
    child = psutil.Popen([*OTTAD, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while child.poll() is None:
        peak = max(peak, child.memory_info().rss)
        time.sleep(0.01)
    if child.returncode:
        raise click.ClickException(f"ottad {arguments[0]} failed")
    return time.perf_counter() - start, peak / 1e6


def fresh() -> Path:
    return Path(tempfile.mkdtemp(dir=scratch.name), "out")


@cache
def class_folders(times: int) -> Path:
    gate.write_class_folders(folder := fresh(), USUAL_PICTURES * times)
    return folder


@cache
def trained() -> Path:
    cost_of("train", class_folders(1), "--out", folder := fresh())
    return folder


def regions(times: int) -> dict[str, Any]:
    boxes = [{"name": f"r{n}", "roi": [n % 20 / 25, n // 20 / 25, 0.2, 0.2]} for n in range(USUAL_REGIONS * times)]
    return {"model": {"name": BASE_MODEL}, "sources": [{"name": "lot", "uri": "/dev/video999", "regions": boxes}]}


def on_regions(command: list[str], times: int) -> Cost:
    (config := fresh()).write_text(json.dumps(regions(times)))
    return cost_of(*command, *([fresh()] if command == ["init"] else []), "--config", config)


def of_a_daemon(command: list[str], times: int) -> Cost:
    with running(regions(times)) as run:
        run.until(run.statuses)
        return cost_of(*command, "--config", run.file)


def on_pictures(command: str, times: int) -> Cost:
    model = [] if command == "train" else ["--model", trained()]
    more = {"replay": [], "sweep": ["--set", "sweep.grid={adapt.method: [source, auto]}", "--out", fresh()]}
    return cost_of(command, class_folders(times), *model, *more.get(command, ["--out", fresh()]))


def export(times: int) -> Cost:
    name = BASE_MODEL if times == 1 else "resnet50.a1_in1k"
    with running(
        {"model": {"name": name}, "sources": [next(class_folders(1).iterdir())], "adapt": {"method": "tent"}}
    ) as run:
        run.finish()
        return cost_of("export", fresh(), "--config", run.file)


def frames(count: int) -> list[Pixels]:
    return [frame for frame, _ in gate.film(count)]


@contextmanager
def serving(source: dict[str, Any], **more: Any) -> Iterator[Daemon]:
    with running({"model": {"name": str(trained())}, "sources": [source], **more}) as run:
        yield run


def answering(run: Daemon, count: int) -> Cost:
    while len(answers := run.predictions()) < count:
        assert run.process.poll() is None, run.log
        time.sleep(0.25)
    last = answers[count - 1]
    return last.captured_at + last.latency_ms / 1000 - answers[0].captured_at, run.resident_bytes() / 1e6


def snapshots(times: int) -> Cost:
    """Of one megapixel, and of ten."""
    size = round(1280 * times**0.5), round(800 * times**0.5)
    with (
        SnapshotCamera([encoded(cv2.resize(each, size)) for each in frames(8)]) as camera,
        serving({"uri": camera.url, "max_fps": 1000}) as run,
    ):
        return answering(run, 100)


def watch(times: int) -> Cost:
    with serving({"uri": class_folders(times), "watch": True}) as run:
        run.until(run.predictions)
        start, megabytes = time.perf_counter(), answering(run, USUAL_PICTURES * times)[1]
        return time.perf_counter() - start, megabytes


def pushes(times: int, **more: Any) -> Cost:
    endpoint, count = f"ipc://{fresh()}", USUAL_PICTURES * times
    with (
        serving({"uri": endpoint}, **more) as run,
        zmq.Context.instance().socket(zmq.PUSH) as socket,
        Subscriber(run.endpoint, newest=True),
    ):
        socket.connect(endpoint)
        for number, image in enumerate([*map(encoded, frames(count))]):
            socket.send_multipart([b"%d" % number, image])
        return answering(run, count)


def adaptive(times: int) -> Cost:
    model, pictures = Adaptive(timm.create_model(BASE_MODEL, pretrained=True)), frames(USUAL_PICTURES * times)
    start = time.perf_counter()
    for picture in pictures:
        model([picture])
    return time.perf_counter() - start, None


JOBS: dict[str, Callable[[int], Cost]] = {
    **{name: partial(on_pictures, name) for name in ("train", "calibrate", "replay", "sweep")},
    **{name: partial(on_regions, [name]) for name in ("init", "check", "fetch")},
    **{name: partial(of_a_daemon, [name]) for name in ("status", "freeze", "resume", "rollback")},
    "subscribe": partial(of_a_daemon, ["subscribe", "--count", "1"]),
    "export": export,
    "snapshots": snapshots,
    "watch": watch,
    "pushes": pushes,
    "review": partial(pushes, review={"enabled": True}),
    "Adaptive": adaptive,
}
WITH_NO_INPUT = {
    "methods": [],
    "schema": ["config"],
    "keys": ["a", "--dir", fresh()],
    "bench": ["--model", BASE_MODEL],
    "demo": [],
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([*JOBS, *WITH_NO_INPUT]))
def main(names: list[str]) -> None:
    rows = []
    for name in names or [*JOBS, *WITH_NO_INPUT]:
        costs = [JOBS[name](1), JOBS[name](10)] if name in JOBS else [cost_of(name, *WITH_NO_INPUT[name])]
        rows.append([name, *(figure for cost in costs for figure in cost)])
        click.echo(rows[-1], err=True)
    click.echo(tabulate(rows, ["", "s", "MB", "ten times: s", "MB"], "github", floatfmt=["", *[".1f", ".0f"] * 2]))


if __name__ == "__main__":
    main()
