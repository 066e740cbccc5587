"""A model as people make one: tuned on pictures that were all taken by day."""

from pathlib import Path

import numpy as np

from ottad.config.schema import ModelConfig
from ottad.demo import gate
from ottad.model.saving import save_for_timm
from ottad.stream.geometry import Cutter
from ottad.train.fitting import Fitting
from ottad.train.run import starting_point
from ottad.train.variety import Variety

_SIDE, _PICTURES, _STEPS = 64, 108, 50


def save_daytime_model(base: str, folder: Path) -> None:
    model = starting_point(base, [*gate.CLASSES], ModelConfig(input_size=_SIDE))
    frames, names = zip(*gate.film(_PICTURES, seed=2), strict=True)
    labels = np.array([*map(gate.CLASSES.index, names)])
    variety = Variety(fixed_view=True, conditions=False, normal=None)
    fitting = Fitting(model, [*map(Cutter(model.input), frames)], labels, np.zeros_like(labels), variety)
    fitting.run(np.arange(_PICTURES), _STEPS, 1, lambda: None)
    save_for_timm(model, folder, {})
