"""ottad beside plain PyTorch and ONNX Runtime, interleaved in one run, with the same threads.

    python -m tools.benchmark engine STREAM.csv CALIBRATION_PHOTOS
    python -m tools.benchmark daemon VIDEO

STREAM.csv is a replay manifest of varied, degraded frames, on which `auto` learns. It needs `pip install ".[bench]"`.
"""

import subprocess
import sys
import tempfile
import time
from itertools import islice, takewhile
from operator import itemgetter
from pathlib import Path
from statistics import median

import click
import cv2
import onnxruntime
import timm
import torch
from PIL import Image
from tabulate import tabulate
from torch import nn

from ottad import Prediction
from ottad.backends.kernels import PackedLinear
from ottad.bench import Step, engine_step, on_pixels, plain_loop, race
from ottad.calibrate import calibrate
from ottad.config.loader import load_config
from ottad.demo.show import listen_to_daemon
from ottad.engine import Engine, open_model
from ottad.stream.geometry import Cutter
from tools.common import FILE, rate_of, samples_of

MODELS = ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", "vit_small_patch16_224.augreg_in21k_ft_in1k", "resnet18.a1_in1k")
models_option = click.option("--model", "models", multiple=True, default=MODELS)


@click.group(help=__doc__)
def main() -> None:
    pass


def onnx_step(net: nn.Module, batch: int) -> Step:
    graph = torch.onnx.export(net, (torch.zeros(batch, 3, 224, 224),), input_names=["x"], verbose=False).model_proto
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow whoever runs next
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
    return on_pixels(net, lambda x: session.run(None, {"x": x.numpy()}))


def multiply_limit() -> dict[str, float]:
    """GFLOPs a second on 2048-square matrices."""
    a = torch.randn(2048, 2048)
    packed, half = PackedLinear(a, None), a.bfloat16()
    steps = {
        "float32, torch": lambda _: a @ a,
        "float32, oneDNN": lambda _: packed.multiply(a, torch.float32),
        "bfloat16": lambda _: half @ half,
    }
    return {name: round(rate * 2 * 2048**3 / 1e9) for name, rate in race(steps, [a.numpy()], 1, 5, 1).items()}


@main.command()
@click.argument("stream", type=FILE)
@click.argument("photos", type=FILE)
@models_option
@click.option("--rounds", default=5)
def engine(stream: Path, photos: Path, models: list[str], rounds: int) -> None:
    """Frames in memory to answers."""
    rows = []
    for name in models:
        model, net = open_model(load_config(None, {"model.name": name})), timm.create_model(name, True).eval()
        frames = [Cutter(model.input)(sample.load()) for sample in samples_of(stream, model)[:1000]]
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(calibrate(model, photos).to_bytes(model))
            for batch in (16, 1):
                settings = [{"adapt.method": "source"}, {"adapt.method": "tent"}, {"adapt.calibration": file.name}]
                source, tent, auto = (Engine(model, load_config(None, each)) for each in settings)
                race({"": engine_step(auto)}, frames[-448:], 16, 1, 14)  # past its trial, and into learning
                before = auto.updates, auto.allowance.flops, auto.allowance.frames
                steps = {
                    "source": engine_step(source),
                    "ONNX Runtime": onnx_step(net, batch),
                    "plain": on_pixels(net, plain_loop(net, tent=False)),
                    "auto": engine_step(auto),
                    "tent": engine_step(tent),
                    "plain Tent": on_pixels(net, plain_loop(net, tent=True)),
                }
                rates = race(steps, frames, batch, rounds, 32 // batch)
                cost = (auto.allowance.flops - before[1]) / (auto.allowance.frames - before[2]) / model.forward_flops
                ratios = {
                    "source/ONNX": rates["source"] / rates["ONNX Runtime"],
                    "auto/plain Tent": rates["auto"] / rates["plain Tent"],
                }
                state = {"auto's updates": auto.updates - before[0], "its cost": cost}
                rows.append({"model": name.partition(".")[0], "batch": batch, **rates, **ratios, **state})
    click.echo(tabulate(rows, "keys", "github", floatfmt=".2f"))
    click.echo(f"\nMatrix multiply, GFLOPs a second: {multiply_limit()}")


@main.command(hidden=True)
@click.argument("video")
@click.argument("name")
@click.argument("method")
def loop(video: str, name: str, method: str) -> None:
    """The baseline: read, transform, forward and maybe backward. Prints its rate after the first batch."""
    net = timm.create_model(name, pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    step, capture, times = plain_loop(net, tent=method == "tent"), cv2.VideoCapture(video), []
    frames = (
        transform(Image.fromarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)))
        for _, bgr in takewhile(itemgetter(0), iter(capture.read, None))
    )
    while batch := list(islice(frames, 16)):
        step(torch.stack(batch))
        times += [time.perf_counter()] * len(batch)
    click.echo(rate_of(times))


@main.command()
@click.argument("video", type=FILE)
@models_option
@click.option("--rounds", default=3)
def daemon(video: Path, models: list[str], rounds: int) -> None:
    """`ottad run`, from a video to a subscriber, beside a plain loop. Each is timed after its start-up."""
    rows = []
    for name in models:
        for method in ("source", "tent"):
            ours, plain = [], []
            for _ in range(rounds):
                with tempfile.TemporaryDirectory() as folder:
                    heard = listen_to_daemon(Path(folder), video, "--model", name, "--method", method)
                    ours.append(rate_of([time.perf_counter() for message in heard if isinstance(message, Prediction)]))
                plain.append(
                    float(
                        subprocess.check_output([sys.executable, "-m", "tools.benchmark", "loop", video, name, method])
                    )
                )
            rows.append([name.partition(".")[0], method, median(ours), median(plain), median(ours) / median(plain)])
    click.echo(tabulate(rows, ["model", "method", "ottad run", "plain loop", "ratio"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
