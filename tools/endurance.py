"""The checks that take too long for the test suite. They use real processes and cameras on loopback."""

import random
import signal
import subprocess
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from timeit import repeat

import click
import psutil
import zmq
from tabulate import tabulate

from ottad.demo import footage
from tools.common import FILE, running
from tools.rig.camera import MjpegCamera
from tools.rig.daemon import OTTAD, Daemon
from tools.rig.pictures import pictures, sample_photos
from tools.rig.playing import VIT


@click.group(help=__doc__)
def main() -> None:
    pass


def accounted_for(run: Daemon) -> str:
    """Stops the daemon, and compares its final counts with what the subscriber heard."""
    status = run.stop()
    sources = run.statuses()[-1].sources.values()
    read, dropped = sum(s.read for s in sources), sum(sum(s.drops.values()) for s in sources)
    heard = len(run.predictions())
    return (
        f"exit status {status}; {read} read = {heard} heard + {dropped} dropped + {read - heard - dropped} unaccounted"
    )


@main.command()
@click.option("--minutes", default=60.0)
@click.option("--fps", default=2.0)
@click.option("--calibration", help="So that `auto` also learns.")
def soak(minutes: float, fps: float, calibration: str | None) -> None:
    """Four cameras under `auto`, with a random fault about every 20 s."""
    dice, clear = random.Random(0), list(footage.shots(sample_photos(), 12))
    scenes = [clear, list(footage.foggy(clear)), [clear[0]], [clear[0] * 0], pictures(40, size=(320, 180))]
    with ExitStack() as stack:
        cameras = [stack.enter_context(MjpegCamera(fps, frames=scenes[number % 2])) for number in range(4)]
        sources = [{"uri": camera.url, "timeout_s": 10} for camera in cameras]
        config = {"sources": sources, "adapt": {"calibration": calibration}, "state": {"save_every_s": 60}}
        run = stack.enter_context(running(config | {"model": {"name": VIT, "threads": 1}}))
        run.until(run.statuses, 300)
        daemon, samples, end = psutil.Process(run.process.pid), [], time.monotonic() + 60 * minutes
        faults = [
            lambda camera: camera.stop(),
            lambda camera: camera.hang(),
            lambda camera: camera.show(dice.choice(scenes)),
            lambda _: dice.choice(daemon.children()).send_signal(dice.choice([signal.SIGKILL, signal.SIGSTOP])),
            lambda _: daemon.send_signal(signal.SIGHUP),
            lambda _: run.ask("rollback"),
        ]
        while time.monotonic() < end:
            dice.choice(faults)(camera := dice.choice(cameras))
            time.sleep(dice.uniform(2, 25))
            camera.stop()
            camera.start()
            time.sleep(6)
            samples.append((run.resident_bytes() / 1e6, daemon.num_fds(), daemon.num_threads()))
        sixths = [samples[len(samples) * part // 6 : len(samples) * (part + 1) // 6] for part in range(6)]
        rows = [[part + 1, *map(median, zip(*each, strict=True))] for part, each in enumerate(sixths) if each]
        click.echo(tabulate(rows, ["sixth", "memory, MB", "descriptors", "threads"], floatfmt=".0f"))
        counts = {kind: len(run.events(kind)) for kind in ("source_lost", "source_restored", "rollback", "reloaded")}
        click.echo(f"{len(samples)} faults, {counts}\n{accounted_for(run)}")


@main.command()
@click.option("--minutes", default=5)
@click.option("--fps", default=50.0, help="Of each of the eight cameras.")
@click.option("--model", default=VIT)
def overload(minutes: int, fps: float, model: str) -> None:
    """Eight cameras that offer far more than the machine can do."""
    with ExitStack() as stack:
        cameras = [stack.enter_context(MjpegCamera(fps, size=(224, 224))) for _ in range(8)]
        run = stack.enter_context(running({"sources": [camera.url for camera in cameras], "model": {"name": model}}))
        run.until(run.predictions, 300)
        rows = []
        for minute in range(minutes):
            seen = len(run.predictions())
            time.sleep(60)
            latencies = [prediction.latency_ms for prediction in run.predictions()[seen:]]
            rows.append(
                [minute + 1, len(latencies) / 60, median(latencies), max(latencies), run.resident_bytes() / 1e6]
            )
        click.echo(tabulate(rows, ["minute", "frames/s", "median ms", "worst ms", "memory, MB"], floatfmt=".0f"))
        click.echo(accounted_for(run))
        shares = [len(run.predictions(f"cam{number}")) * 8 / len(run.predictions()) for number in range(8)]
        click.echo(f"each source's share, over an equal one: {min(shares):.3f} to {max(shares):.3f}")


@main.command()
@click.argument("video", type=FILE)
def memory(video: Path) -> None:
    """Peak memory of the process tree at `max_batch: 128`, under `budget.memory_mb`."""
    rows = []
    for method, model, limit in [
        ("tent", VIT, 1300),
        ("roid", "resnet18.a1_in1k", 1900),
        ("eta", "vit_small_patch16_224.augreg_in21k_ft_in1k", 1700),
        ("i-consistency", "mobilenetv3_small_100.lamb_in1k", 1400),
    ]:
        budget = {"max_batch": 128, "max_wait_ms": 2000, "memory_mb": limit}
        with running(
            {"sources": [video], "model": {"name": model}, "adapt": {"method": method}, "budget": budget}
        ) as run:
            peak, status = run.peak_bytes() / 1e6, run.finish()
            updates = sum(source.updates for source in run.statuses()[-1].sources.values()) if not status else run.log
            rows.append([method, model.partition(".")[0], limit, peak, updates, status])
    click.echo(tabulate(rows, ["method", "model", "limit, MB", "peak", "updates", "exit"], "github", floatfmt=".0f"))


@main.command()
@click.argument("video", type=FILE)
@click.option("--gflops", default=40.0)
def flops(video: Path, gflops: float) -> None:
    """Counted GFLOPs a second over 10 s windows, from a file and from a camera."""
    rows = []
    with MjpegCamera(60, frames=list(footage.foggy(footage.shots(sample_photos(), 12)))) as camera:
        for method in ("auto", "cotta"):
            for kind, source in {"file": video, "camera": camera.url}.items():
                config = {"sources": [source], "adapt": {"method": method}, "budget": {"gflops_per_s": gflops}}
                with running(config) as run:
                    run.until(lambda: len(run.statuses()) >= 35, 120)
                    used = [status.budget["gflops_per_s"].used / gflops for status in run.statuses()]
                    rows.append([method, kind, min(used[13:]), max(used)])
    click.echo(tabulate(rows, ["method", "source", "least share", "greatest share"], "github", floatfmt=".2f"))


@main.command()
def idle() -> None:
    """The processor time of a daemon whose camera doesn't answer, and how long clients take."""
    with running({"sources": [MjpegCamera().url]}) as run:
        run.until(lambda: len(run.statuses()) > 10)
        tree = [daemon := psutil.Process(run.process.pid), *daemon.children()]
        before = sum(sum(each.cpu_times()[:2]) for each in tree)
        time.sleep(20)
        click.echo(f"idle: {(sum(sum(each.cpu_times()[:2]) for each in tree) - before) / 20:.2%} of a core")
        for name in ("--help", "status"):
            click.echo(f"ottad {name}: {median(repeat(partial(run.ask, name), number=1, repeat=15)):.2f} s")
    with zmq.Context() as context, context.socket(zmq.XPUB) as socket:
        endpoint = f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"
        seconds = [seconds_to_subscribe(socket, endpoint) for _ in range(15)]
        click.echo(f"ottad subscribe: {median(seconds):.2f} s")


def seconds_to_subscribe(socket: zmq.Socket, endpoint: str) -> float:
    start = time.perf_counter()
    with subprocess.Popen([*OTTAD, "subscribe", f"--set=publish.endpoint={endpoint}"]) as client:
        socket.recv()
        seconds = time.perf_counter() - start
        client.kill()
    socket.recv()  # the subscription's end
    return seconds


if __name__ == "__main__":
    main()
