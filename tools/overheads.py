"""What the wrapper, the optional outputs and a second source cost. Contenders take turns, and medians are shown.

FOGGY.csv and CLEAN.csv are replay manifests of 224-pixel frames.
"""

import json
import shutil
import subprocess
import tempfile
import time
import urllib.request
from collections import defaultdict
from contextlib import ExitStack
from operator import truediv
from pathlib import Path
from statistics import fmean, median
from typing import Any

import click
import psutil
import timm
import torch
from tabulate import tabulate

from ottad import Adaptive, Prediction
from ottad.bench import on_pixels
from ottad.engine import open_model
from ottad.replay.footage import feed_for, open_footage
from ottad.replay.run import Replay
from tests.support import save_toy
from tools.common import FILE, rate_of, running, samples_of
from tools.rig.camera import MjpegCamera, free_port
from tools.rig.pictures import write_images
from tools.rig.playing import VIT, configured

rounds_option = click.option("--rounds", default=3)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("foggy", type=FILE)
@rounds_option
def wrapper(foggy: Path, rounds: int) -> None:
    """`Adaptive` on 256 frames, as images and as normalised tensors, beside replay's `frames_per_s`."""
    model, net = open_model(config := configured(model__name=VIT, replay__limit=256)), timm.create_model(VIT, True)
    frames, rates = [sample.load() for sample in samples_of(foggy, model)], defaultdict(list)
    images = [frames[start : start + 16] for start in range(0, len(frames), 16)]
    tensors: list[Any] = list(map(on_pixels(net, torch.clone), images))
    for _ in range(rounds):
        rates["replay"].append(Replay(model, config, open_footage(foggy, model, feed_for(config))).run().frames_per_s)
        for name, batches in {"images": images, "tensors": tensors}.items():
            adaptive, start = Adaptive(net), time.perf_counter()
            for batch in batches:
                adaptive(batch)
            rates[name].append(len(frames) / (time.perf_counter() - start))
    show(rates)


def show(rates: dict[str, list[float]]) -> None:
    first = next(iter(rates.values()))
    rows = [[name, median(each), median(map(truediv, each, first))] for name, each in rates.items()]
    click.echo(tabulate(rows, ["", "frames/s", "ratio"], "github", floatfmt=".2f"))


def published_rate(predictions: list[Prediction]) -> float:
    return rate_of([each.captured_at + each.latency_ms / 1000 for each in predictions])


def cpu_ms_a_second(config: dict[str, Any], page: str | None) -> float:
    """Of the daemon's own process, over ten seconds. A `page` is asked for twice a second, as a browser would."""
    with running(config) as run:
        run.until(lambda: len(run.predictions()) > 20)
        process, token = psutil.Process(run.process.pid), page and (run.folder / "state/page-token").read_text()
        spent, start = sum(process.cpu_times()[:2]), time.monotonic()
        for _ in range(20):
            if page:
                json.load(urllib.request.urlopen(f"http://{page}/live.json?token={token}"))
            time.sleep(0.5)
        return 1000 * (sum(process.cpu_times()[:2]) - spent) / (time.monotonic() - start)


@main.command()
@rounds_option
def outputs(rounds: int) -> None:
    """MQTT with a change at nearly every frame, and the page. The model is tiny, so that it hides neither."""
    port, listen, spent = free_port(), f"127.0.0.1:{free_port()}", defaultdict(list)
    extras = {
        "neither": {},
        "MQTT": {"mqtt": {"host": "127.0.0.1", "port": port}},
        "page": {"http": {"listen": listen}},
    }
    mosquitto = shutil.which("mosquitto") or "/usr/sbin/mosquitto"
    with subprocess.Popen([mosquitto, "-p", str(port)], stderr=subprocess.DEVNULL) as broker, ExitStack() as stack:
        stack.callback(broker.kill)
        camera = stack.enter_context(MjpegCamera(fps=10, size=(1280, 720)))
        base = {"model": {"name": save_toy(Path(stack.enter_context(tempfile.TemporaryDirectory()))), "threads": 1}}
        base |= {"sources": [camera.url], "adapt": {"method": "source"}, "publish": {"change_frames": 1}}
        for _ in range(rounds):
            for name, extra in extras.items():
                spent[name].append(cpu_ms_a_second(base | extra, listen if name == "page" else None))
    rows = [[name, median(each), min(each), max(each)] for name, each in spent.items()]
    click.echo(tabulate(rows, ["", "CPU ms a second", "least", "most"], "github", floatfmt=".0f"))


@main.command()
@click.argument("foggy", type=FILE)
@click.argument("clean", type=FILE)
@click.option("--calibration", type=FILE)
def sources(foggy: Path, clean: Path, calibration: Path | None) -> None:
    """A foggy and a clean source, each alone and then together."""
    model, labels, rows = open_model(configured(model__name=VIT)), {}, []
    with tempfile.TemporaryDirectory() as folder:
        for name, manifest in {"foggy": foggy, "clean": clean}.items():
            samples = samples_of(manifest, model)
            write_images(Path(folder, name), [sample.load() for sample in samples])
            labels[name] = [sample.label for sample in samples]
        for names in (["foggy"], ["clean"], ["foggy", "clean"]):
            with running({"sources": [Path(folder, n) for n in names], "adapt": {"calibration": calibration}}) as run:
                run.finish(600)
                hits = {n: 100 * fmean(p.top[0].index == labels[n][p.frame] for p in run.predictions(n)) for n in names}
                rows.append({"sources": " and ".join(names), "frames/s": published_rate(run.predictions()), **hits})
    click.echo(tabulate(rows, "keys", "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
