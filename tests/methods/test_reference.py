"""Agreement with the outputs of Marsden and Döbler's test-time-adaptation code."""

import csv

import numpy as np
import pytest

from ottad.backends.backbone import Backbone
from ottad.config.schema import ModelConfig
from ottad.engine import Engine
from tools.rig.playing import VIT, configured, play, tops

PAIRS = [(VIT, name) for name in ("source", "tent", "eta", "sar", "roid", "cmf", "lame")]
PAIRS += [("resnet18.a1_in1k", name) for name in ("source", "norm", "tent")]


@pytest.fixture(scope="module")
def frames(photos):
    return photos.shuffled(128, "pixelate", seed=4)[0]


@pytest.mark.parametrize(("model", "method"), PAIRS)
def test_top_classes_and_weight_distance_agree(shared, frames, vit, model, method):
    def column(file, name):
        with (shared / "reference" / file).open() as rows:
            return [float(r[name]) for r in csv.DictReader(rows) if (r["model"], r["method"]) == (model, method)]

    options = {"consistency": False} if method in ("roid", "cmf") else {}
    config = configured(adapt__method=method, adapt__lr=2.5e-4, adapt__options=options, watchdog__enabled=False)
    engine = Engine(vit if model == VIT else Backbone.load(ModelConfig(name=model, device="cpu")), config)
    said, distances = [], []
    for start in range(0, 128, 16):
        said += play(engine, frames[start : start + 16])
        distances.append(engine.adapter.student.distance())
    assert np.mean(tops(said) == column("predictions.csv", "top1")) >= 0.98
    assert distances == pytest.approx(column("steps.csv", "weight_shift_l2") or [0] * 8, rel=0.02)
