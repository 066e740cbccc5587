"""Toy models that suit each method, with the calibrations that some need."""

import atexit
import shutil
import string
import tempfile
from functools import cache
from pathlib import Path

import torch

from ottad import methods
from ottad.backends.backbone import Backbone
from ottad.calibrate import calibration_of
from ottad.config.schema import ModelConfig
from tests.support import toy_model
from tools.rig.pictures import SIDE, pictures
from tools.rig.playing import configured

KINDS = "layer", "batch", "group"
ONLY = {"foa": ["layer"], "dept": ["layer"], "vida": ["layer"], "ecotta": ["batch", "group"], "tpt": ["clip"]}
PAIRS = [(name, kind) for name in methods.BUILT_IN for kind in ONLY.get(name, KINDS)]
NAMES = ["open gate", "shut_gate", "van", "car", "dog", "cat", "person", "parcel", "snow", "nothing"]


@cache
def _folder():
    atexit.register(shutil.rmtree, folder := Path(tempfile.mkdtemp(prefix="ottad-")))
    return folder


@cache
def clip_folder():
    """A small random CLIP that reads a letter at a time, with `NAMES` in labels.txt."""
    import transformers

    torch.manual_seed(0)
    letters = [letter + end for end in ("", "</w>") for letter in string.ascii_lowercase + "."]
    vocabulary = {token: number for number, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    size = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    ends = {"bos_token_id": len(letters), "eos_token_id": len(letters) + 1}
    config = transformers.CLIPConfig(
        text_config=size | ends | {"vocab_size": len(vocabulary), "initializer_factor": 3.0},
        vision_config=size | {"image_size": SIDE, "patch_size": 8},
        projection_dim=16,
    )
    folder = _folder() / "clip"
    transformers.CLIPModel(config).save_pretrained(folder)
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    transformers.CLIPImageProcessor(size={"shortest_edge": SIDE}, crop_size=SIDE).save_pretrained(folder)
    (folder / "labels.txt").write_text("\n".join(NAMES))
    return folder


def new_model(kind, **config):
    if kind == "clip":
        return Backbone.load(ModelConfig(name=str(clip_folder()), labels=clip_folder() / "labels.txt", **config))
    return toy_model(kind, **config)


@cache
def calibration_file(model):
    """Of `pictures(32, seed=9)`."""
    with tempfile.NamedTemporaryFile(dir=_folder(), delete=False) as file:
        file.write(calibration_of(model, pictures(32, seed=9), lambda *_: None).to_bytes(model))
    return file.name


def config_for(model, name, **more):
    calibration = calibration_file(model) if name in ("foa", "cfa") else None
    return configured(**{"adapt__method": name, "adapt__calibration": calibration} | more)
