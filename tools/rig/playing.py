"""Frames through an engine, with no daemon."""

import numpy as np

from ottad.config.loader import load_config
from ottad.stream.splitter import UNHURRIED_FPS
from ottad.stream.stillness import Stillness

VIT = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"


def configured(**dotted):
    """`adapt__lr=1` stands for the key `adapt.lr`."""
    return load_config(None, {key.replace("__", "."): value for key, value in dotted.items()})


def play(engine, frames, batch=16, **how):
    """Each batch's answers."""
    said, scenes, stillness = [], [], Stillness()
    for number, frame in enumerate(frames):
        stillness.unchanged(frame, number / UNHURRIED_FPS)
        scenes.append(stillness.scene)
    for start in range(0, len(frames), batch):
        some = frames[start : start + batch]
        said.append(engine.predict(some, ["ok"] * len(some), scenes=scenes[start : start + batch], **how))
        engine.update()
    return said


def tops(said):
    return np.concatenate([answers.logits.argmax(1).numpy() for answers in said])
