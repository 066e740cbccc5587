"""What the tools share."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import click

from ottad.backends.backbone import Backbone
from ottad.replay.layouts import read_dataset
from ottad.replay.samples import Sample
from tools.rig.daemon import Daemon
from tools.rig.playing import VIT

FILE = click.Path(exists=True, resolve_path=True, path_type=Path)


@contextmanager
def running(config: dict[str, Any]) -> Iterator[Daemon]:
    """`ottad run`, on ViT-Ti unless `config` names a model."""
    with (
        tempfile.TemporaryDirectory(prefix="ottad-") as folder,
        closing(Daemon(Path(folder), {"model": {"name": VIT}} | config)) as run,
    ):
        yield run


def samples_of(manifest: Path, model: Backbone) -> list[Sample]:
    return [sample for domain in read_dataset(manifest, model).domains for sample in domain.samples(0)]


def rate_of(times: list[float]) -> float:
    """Frames a second from each frame's time of answer, after the first batch of 16."""
    return (len(times) - 16) / (times[-1] - times[15])
