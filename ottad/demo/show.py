"""Runs the real daemon twice on drawn footage, and narrates what a real subscriber hears."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import numpy as np

from ottad.bus.messages import Message, Prediction
from ottad.bus.subscriber import Gap, Subscriber
from ottad.demo import footage, gate
from ottad.errors import OttadError

_OTTAD = [sys.executable, "-m", "ottad"]
_ROUND = gate.SPELL_FRAMES * len(gate.CLASSES)
_DARKNESS = np.interp(range(4 * _ROUND), [_ROUND, 2 * _ROUND], [0, 1]).tolist()  # day, dusk, and a long night
_CALIBRATION_FRAMES = 4 * _ROUND


def listen_to_daemon(folder: Path, source: Path, *flags: str) -> Iterator[Message | Gap]:
    """Every message of one `ottad run`, which keeps its sockets and state in `folder`."""
    endpoint = f"ipc://{folder}/out"
    settings = {"publish.endpoint": endpoint, "control.endpoint": f"ipc://{folder}/control", "http.listen": "off"}
    settings |= {"state.dir": tempfile.mkdtemp(dir=folder), "publish.wait_for_subscriber": "true"}
    command = [*_OTTAD, "run", "--source", str(source), *flags]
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


def demo(base: str) -> None:
    from ottad.demo.daytime import save_daytime_model

    with tempfile.TemporaryDirectory(prefix="ottad-") as name:
        folder = Path(name)
        model, video, days, calibration = (folder / each for each in ("gate-model", "gate.avi", "days", "site"))
        _heading(
            f"1. A fixed camera watches a drawn gate. A model learns {', '.join(gate.CLASSES)} from daytime frames."
        )
        save_daytime_model(base, model)
        frames, truth = zip(*gate.film(len(_DARKNESS), _DARKNESS), strict=True)
        footage.write_video(video, frames)

        _heading("2. Night falls on the frozen model.")
        frozen = _narrate(listen_to_daemon(folder, video, "--model", str(model), "--method", "source"), truth)

        _heading("3. `ottad calibrate` rehearses daytime frames, with no labels. Then night falls on `auto`.")
        gate.write_class_folders(days, _CALIBRATION_FRAMES)
        if subprocess.run(
            [*_OTTAD, "calibrate", days, "--model", model, "--out", calibration], stdout=subprocess.DEVNULL, check=False
        ).returncode:
            raise OttadError("`ottad calibrate` failed")
        heard = listen_to_daemon(folder, video, "--model", str(model), f"--set=adapt.calibration={calibration}")
        ours = _narrate(heard, truth)
        _heading(f"Right at night: {ours:.0%}, against the frozen model's {frozen:.0%}.")
        click.echo("For your own site, put pictures in a folder for each class, and run `ottad train`.")


def _heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


def _narrate(heard: Iterator[Message | Gap], truth: Sequence[str]) -> float:
    """The share of the night's frames that were answered rightly."""
    at_night = []
    for message in heard:
        if not isinstance(message, Prediction):
            continue
        top, frame = message.top[0], message.frame
        right, time = top.label == truth[frame], {0.0: "day", 1.0: "night"}.get(_DARKNESS[frame], "dusk")
        at_night += [right] if time == "night" else []
        if frame % gate.SPELL_FRAMES == gate.SPELL_FRAMES // 2:
            answer = click.style(f"{top.label:6} {top.score:4.0%}", fg="green" if right else "red")
            notes = ", ".join(filter(None, [message.correction, None if message.reliable else "unreliable"]))
            click.echo(f"  {frame:3} {time:5}  it is: {truth[frame]:6}  it says: {answer}  {notes}")
    return sum(at_night) / len(at_night)
