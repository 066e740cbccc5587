"""What the tools share."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import click

from tests.support import VIT, Daemon

FILE = click.Path(exists=True, resolve_path=True, path_type=Path)


@contextmanager
def running(config: dict[str, Any]) -> Iterator[Daemon]:
    """`ottad run`, on ViT-Ti unless `config` names a model."""
    with (
        tempfile.TemporaryDirectory(prefix="ottad-") as folder,
        closing(Daemon(Path(folder), {"model": {"name": VIT}} | config)) as run,
    ):
        yield run


def rate_of(times: list[float]) -> float:
    """Frames a second from each frame's time of answer, after the first batch of 16."""
    return (len(times) - 16) / (times[-1] - times[15])
