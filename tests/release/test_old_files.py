"""Files written by release 0.1.0, for the three-class toy model."""

from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ottad.adapt.state import tensors
from ottad.auto.calibration import load_calibration
from ottad.engine import Engine
from ottad.engine.store import Store, owner
from tests.support import toy_model
from tools.rig.pictures import pictures
from tools.rig.playing import configured, play

FOLDER = Path(__file__).parent / "version1"


def test_a_version_1_calibration_opens_whole(tmp_path):
    model, path = toy_model(classes=3, device="cpu"), tmp_path / "calibration.safetensors"
    stored = load_file(FOLDER / path.name)
    with safe_open(FOLDER / path.name, "pt") as file:  # the toy's last digits differ between processors
        save_file(stored, path, file.metadata() | {"fingerprint": model.fingerprint})
    calibration = load_calibration(path, model)
    assert all(torch.equal(getattr(calibration, name), value) for name, value in stored.items())
    assert play(Engine(model, configured(adapt__calibration=str(path))), pictures(16))[0].logits.isfinite().all()


def test_a_version_1_state_opens_whole():
    model = toy_model(classes=3, device="cpu")
    expected = owner(model, configured(adapt__calibration=str(FOLDER / "calibration.safetensors")).adapt)
    state = Store(FOLDER, {key: expected[key] for key in ("method", "settings")}).load("state")
    engine = Engine(model, configured())
    engine.restore(state)
    restored = engine.adapter.state_dict()
    kept = [restored[name] for name in state if name not in engine.adapter.shared]
    assert tensors(state) and all(torch.equal(*pair) for pair in zip(tensors(state), tensors(kept), strict=True))
    assert (restored["steps"], restored["updates"]) == (state["steps"], state["updates"])
    assert play(engine, pictures(16))[0].logits.isfinite().all()
