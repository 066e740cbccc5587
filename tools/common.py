"""What the tools share."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import click
import torch

from ottad.auto import look
from ottad.auto.bank import Bank
from ottad.backends.backbone import Backbone
from ottad.engine import Engine
from ottad.model import norms
from ottad.replay.layouts import read_dataset
from ottad.replay.samples import Sample
from ottad.types import Pixels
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


def rehearsed(engine: Engine, days: list[Pixels]) -> Engine:
    """Random weights pass no exam, so the source's norm layers, nudged, stand in for rehearsed ones."""
    model, x = engine.model, engine.model.to_images(days).cpu()
    logits = 9 * torch.eye(model.classes).repeat(len(days) // model.classes, 1)
    bank = Bank.choose([*(255 * x).byte()], logits, logits, look.measure(days), len(days))
    weights = {name: model.source[name] * 1.01 for name in norms.trainable_names(model.net, "norm")}
    engine.adapter.repertoire.adopt(weights, bank, gathered=False)
    return engine
