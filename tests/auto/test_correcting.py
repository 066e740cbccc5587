"""`auto` with many classes, on a real model and real photos."""

import copy

import numpy as np
import pytest
import timm
import torch

from ottad.auto import filters
from ottad.auto.calibration import load_calibration
from ottad.auto.correcting import Correcting
from ottad.backends.backbone import Backbone
from ottad.budget.allowance import Ceiling
from ottad.config.schema import ModelConfig
from ottad.engine import Engine
from ottad.errors import UsageError
from tests.support import cli, toy_model, write_clip
from tools.rig.pictures import pictures
from tools.rig.playing import VIT, configured, play, tops

FROZEN = {}


def frozen_tops(model, frames):
    """Each frame's is computed once for each model."""
    known = FROZEN.setdefault(model, {})
    if new := [frame for frame in frames if frame.tobytes() not in known]:
        answers = tops(play(Engine(model, configured(adapt__method="source")), new))
        known.update(zip((frame.tobytes() for frame in new), answers, strict=True))
    return np.array([known[frame.tobytes()] for frame in frames])


def gain(model, said, frames, labels):
    return 100 * ((tops(said) == labels).mean() - (frozen_tops(model, frames) == labels).mean())


@pytest.fixture(scope="module")
def fog(photos):
    return photos.shuffled(384, "fog", seed=11)


@pytest.fixture(scope="module")
def clear(photos):
    return photos.shuffled(128, seed=12)


def test_gains_in_fog_within_its_budget_and_lets_go_when_it_clears_unless_frozen(vit, calibration, fog, clear):
    engine, said = Engine(vit, configured(adapt__calibration=calibration, budget__compute_ratio=1.5)), []
    for start in range(0, 384, 16):
        said += play(engine, fog[0][start : start + 16])
        assert start < 240 or engine.allowance.ratio_so_far <= 1.5
    assert gain(vit, said, *fog) > 25 and engine.activity()[0] == "learning" and not engine.rollbacks
    assert engine.adapter.beyond_weights()[0] == "the input correction `dehaze`"

    dark = engine.predict(covered := torch.rand(4, 3, 224, 224, device=vit.device) / 64, ["black"] * 4)
    assert not any(note.correction for note in dark.notes) and torch.equal(dark.logits, vit(covered).logits.cpu())
    paused = Engine(vit, configured(adapt__calibration=calibration))
    paused.restore(engine.adapter.state_dict())
    paused.paused = True
    play(paused, clear[0][:32], learn=False)
    assert paused.adapter.student.distance() == engine.adapter.student.distance() > 0
    assert np.array_equal(tops(play(engine, clear[0]))[16:], frozen_tops(vit, clear[0])[16:])
    assert engine.activity() == ("idle", "frames look normal")


def test_a_start_in_fog_with_no_calibration(vit, fog):
    engine, frames = Engine(vit, configured()), fog[0][:128]
    assert gain(vit, play(engine, frames), frames, fog[1][:128]) > 15 and engine.activity()[0] == "correcting"


def test_streaked_frames_are_not_sharpened(vit, photos):
    said = play(Engine(vit, configured(budget__compute_ratio=2)), photos.shuffled(48, "zoom_blur", seed=3)[0])
    assert "sharpen" not in [note.correction for note in said[-1].notes]


def test_clean_frames_get_the_frozen_models_answers_for_almost_nothing(vit, calibration, clear):
    engine = Engine(vit, configured(adapt__calibration=calibration))
    assert np.array_equal(tops(play(engine, clear[0])), frozen_tops(vit, clear[0]))
    assert engine.allowance.ratio_so_far < 1.02


def test_with_no_budget_it_is_the_frozen_model(vit, calibration, fog):
    engine = Engine(vit, configured(budget__compute_ratio=1))
    assert np.array_equal(tops(play(engine, fog[0][:32])), frozen_tops(vit, fog[0][:32]))
    assert engine.allowance.ratio_so_far == 1


@pytest.fixture(scope="module")
def features(vit, fog, clear):
    return vit(vit.to_images(clear[0][:48] + fog[0][:48])).features.cpu()


@pytest.mark.parametrize("labels", [["a", "b"], ["clear", "Foggy"]])
def test_a_model_that_tells_fog_from_clear_keeps_its_evidence(features, fog, labels):
    net = timm.create_model(VIT, pretrained=True, num_classes=2)
    net.pretrained_cfg["label_names"] = labels
    optimizer = torch.optim.Adam(net.head.parameters(), 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net.head(features), torch.arange(96) // 48).backward()
        optimizer.step()
    model = Backbone(copy.deepcopy(net), ModelConfig())
    engine, frames = Engine(model, configured()), fog[0][48:112]
    assert (tops(play(engine, frames)) == 1).mean() >= (frozen_tops(model, frames) == 1).mean() > 0.9
    assert engine.activity()[0] == "held back"


def test_a_narrow_calibration_is_not_trained_on_and_another_models_is_refused(toy, vit, tmp_path):
    write_clip(tmp_path / "a.avi", 30)
    out = tmp_path / "c.safetensors"
    assert "won't train" in cli("calibrate", tmp_path, "--model", toy, "--out", out)
    assert (
        Engine(Backbone.load(ModelConfig(name=toy)), configured(adapt__calibration=str(out))).adapter.calibration
        is None
    )
    with pytest.raises(UsageError, match="another model"):
        load_calibration(out, vit)
    out.write_bytes(out.read_bytes()[:-4])
    with pytest.raises(UsageError, match="can't be read"):
        load_calibration(out, vit)


def test_its_state_survives_saving(vit, calibration, fog):
    config = configured(adapt__calibration=calibration, budget__compute_ratio=3, watchdog__enabled=False)
    first, second = Engine(vit, config), Engine(vit, config)
    play(first, fog[0][:64])
    second.restore(first.adapter.state_dict())
    assert first.updates and all(
        torch.equal(a.logits, b.logits) for a, b in zip(*(play(e, fog[0][64:96]) for e in (first, second)), strict=True)
    )


def damaged(x, kind):
    random = torch.Generator().manual_seed(0)
    dice, noise = (draw(x.shape, generator=random).to(x.device) for draw in (torch.rand, torch.randn))
    return {
        "stretch": 0.4 + x / 10,
        "denoise": (x + 0.15 * noise).clamp(0, 1),
        "despeckle": x.where(dice > 0.1, (dice > 0.05).float()),
        "smooth": x[..., 2::4, 2::4].repeat_interleave(4, 2).repeat_interleave(4, 3),
    }[kind]


@pytest.mark.parametrize("kind", ["stretch", "denoise", "despeckle", "smooth"])
def test_a_filter_undoes_most_of_its_own_defect(kind):
    x = filters.stretch(toy_model().to_images(pictures(2, size=(96, 64))))
    assert (getattr(filters, kind)(damaged(x, kind)) - x).square().mean() < (damaged(x, kind) - x).square().mean() / 2


@pytest.mark.parametrize("name", ["stretch", "dehaze", "denoise", "despeckle", "smooth", "sharpen"])
@pytest.mark.parametrize("x", [torch.rand(1, 3, 37, 51), torch.zeros(2, 3, 28, 28)], ids=["odd", "blank"])
def test_filters_keep_shape_and_range_and_leave_their_input_alone(name, x):
    before, after = x.clone(), getattr(filters, name)(x)
    assert torch.equal(x, before) and after.shape == x.shape and after.min() >= 0 and after.max() <= 1 + 1e-6


def test_a_filter_that_overturns_sure_answers_on_the_raw_frames_is_rolled_back(monkeypatch):
    monkeypatch.setattr(Correcting, "corrected", lambda _, x, __: (1 - x, ["stretch"] * len(x)))
    said = play(Engine(toy_model(), configured()), pictures(160))
    assert any(answers.rollback for answers in said)


def test_a_trial_waits_for_passes_that_fit_the_latency_bound(vit, fog):
    engine = Engine(vit, configured())
    for start in range(0, 48, 4):
        before = vit.flops
        play(engine, fog[0][start : start + 4], ceiling=Ceiling(answering=9 * vit.forward_flops))
        assert vit.flops - before <= 9 * vit.forward_flops
    assert engine.allowance.ratio_so_far > 1.1
