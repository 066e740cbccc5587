"""What each method needs, trains and costs, as counted on untrained networks."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm

from ottad import methods
from ottad.adapt.adapter import Adapter
from ottad.backends.backbone import Backbone
from ottad.calibrate import calibration_of
from ottad.config.schema import AdaptConfig, BudgetConfig, ModelConfig
from ottad.errors import UnsuitedError

_FRAMES = 64


class Entry(NamedTuple):
    method: str
    paper: str
    needs: str
    trains: str | None = None
    cost: float | None = None


def catalogue(*architectures: str) -> list[Entry]:
    """Each method is counted on the first of the `architectures` that suits it."""

    @cache
    def calibrated(architecture: str) -> tuple[Backbone, Path]:
        model, file = Backbone(timm.create_model(architecture), ModelConfig(device="cpu")), Path(folder, architecture)
        blank = np.zeros((model.input.height, model.input.width, 3), np.uint8)
        file.write_bytes(calibration_of(model, [blank], lambda *_: None).to_bytes(model))
        return model, file

    def suited(name: str) -> Iterator[Adapter]:
        for model, file in map(calibrated, architectures):
            with suppress(UnsuitedError):
                yield methods.find(name)(model, AdaptConfig(method=name, calibration=file))

    with tempfile.TemporaryDirectory() as folder:
        return [_entry(name, next(suited(name), None)) for name in methods.names()]


def _entry(name: str, adapter: Adapter | None) -> Entry:
    kind = methods.find(name)
    entry = Entry(name, kind.paper + " (approximation)" * kind.approximate, kind.needs)
    if adapter is None:
        return entry
    trains: list[str] = [adapter.trains] if adapter.trains != "none" else []
    if len(adapter.descent.parameters) > len(adapter.student.trained) - len(adapter.student.added):
        trains.append("added")
    cost = adapter.flops(_FRAMES, learn=True) / (_FRAMES * adapter.model.forward_flops)
    return entry._replace(
        trains=", ".join(trains) or "none", cost=BudgetConfig().compute_ratio if adapter.keeps_ratio else cost
    )
