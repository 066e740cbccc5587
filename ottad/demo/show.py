"""Runs the real daemon three times on made footage, and narrates what a real subscriber hears."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from ottad.bus.messages import Class, Event, Message, Prediction
from ottad.bus.subscriber import Gap, Subscriber
from ottad.demo import footage
from ottad.errors import OttadError

_SHOTS = 12
_FRAMES = _SHOTS * footage.SHOT_FRAMES
_RECKLESS_LR = 0.5


def listen_to_daemon(folder: Path, source: Path, *flags: str) -> Iterator[Message | Gap]:
    """Every message of one `ottad run`, which keeps its sockets and state in `folder`."""
    endpoint = f"ipc://{folder}/out"
    settings = {"publish.endpoint": endpoint, "control.endpoint": f"ipc://{folder}/control", "http.listen": "off"}
    settings |= {"state.dir": tempfile.mkdtemp(dir=folder), "publish.wait_for_subscriber": "true"}
    command = [sys.executable, "-m", "ottad", "run", "--source", str(source), *flags]
    command += [f"--set={key}={value}" for key, value in settings.items()]
    with Subscriber(endpoint, timeout_s=0.3) as subscriber, subprocess.Popen(command) as daemon:
        try:
            while daemon.poll() is None:
                yield from subscriber
            yield from subscriber
        finally:
            daemon.terminate()
    if daemon.returncode:
        raise OttadError(f"the daemon ended with status {daemon.returncode}")


def demo(model: str) -> None:
    with tempfile.TemporaryDirectory(prefix="ottad-") as name:
        folder, clear = Path(name), list(footage.shots(footage.sample_photos(), _SHOTS))
        footage.write_video(weather := folder / "weather.avi", [*clear, *footage.foggy(clear)])
        footage.write_video(sunny := folder / "sunny.avi", clear)

        _heading("1. The frozen model watches a clip twice: in clear weather, then in fog.")
        heard = listen_to_daemon(folder, weather, "--model", model, "--method", "source")
        frozen = [message.top[0] for message in heard if isinstance(message, Prediction)]
        right = [top.index for top in frozen[:_FRAMES]]
        kept = sum(top.index == index for top, index in zip(frozen[_FRAMES:], right, strict=True))
        click.echo(
            f"In fog it keeps {kept / _FRAMES:.0%} of its own clear-weather answers. Those count as right below."
        )

        _heading("2. The same clip with `auto`, the default. It is told nothing about the fog.")
        hits = _narrate(listen_to_daemon(folder, weather, "--model", model), frozen)
        click.echo(
            f"Right in fog: {sum(hits[_FRAMES:]) / _FRAMES:.0%}, against the frozen model's {kept / _FRAMES:.0%}."
        )

        _heading(f"3. A collapse, provoked on purpose: `tent` at a reckless learning rate of {_RECKLESS_LR}.")
        reckless = (
            "--method",
            "tent",
            f"--set=adapt.lr={_RECKLESS_LR}",
            "--batch-size=8",
            "--set=watchdog.probe_every=4",
        )
        hits = _narrate(listen_to_daemon(folder, sunny, "--model", model, *reckless), frozen)
        click.echo(f"With the watchdog on, {sum(hits) / _FRAMES:.0%} of the published answers were right.")


def _heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


def _narrate(heard: Iterator[Message | Gap], frozen: list[Class]) -> list[bool]:
    hits = []
    for message in heard:
        if isinstance(message, Event):
            click.secho(f"  {message.kind}: {message.reason}", fg="yellow")
        if not isinstance(message, Prediction):
            continue
        top, frame = message.top[0], message.frame
        hits.append(top.index == frozen[frame % _FRAMES].index)
        if frame % footage.SHOT_FRAMES == footage.SHOT_FRAMES // 2:
            doing = message.correction or (f"weights v{message.model_version}" if message.model_version else "")
            answer = click.style(f"{top.label[:18]:18} {top.score:4.0%}", fg="green" if hits[-1] else "red")
            weather = "fog" if frame >= _FRAMES else "clear"
            before = f"  {frame:3} {weather:5}  frozen: {frozen[frame].label[:18]:18}"
            click.echo(f"{before}  ottad: {answer}  {message.health:10} {doing}")
    return hits
