import math

import cv2
import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

from ottad import Adaptive
from ottad.backends.backbone import Backbone
from ottad.config.schema import ModelConfig, WatchdogConfig
from ottad.engine import Engine
from ottad.watchdog.detectors import Probe
from ottad.watchdog.policy import RECOVERY_FRAMES, Watchdog
from ottad.watchdog.runs import Runs
from tests import yard
from tests.support import toy_model
from tools.rig.pictures import pictures
from tools.rig.playing import VIT, configured, play, tops


def watchdog(**config):
    return Watchdog(WatchdogConfig(**config), classes=1000)


def test_one_class_for_ever_is_fine_if_the_frozen_model_agrees():
    assert watchdog().observe([Probe(7, 7, 0.99)] * 5000) is None


def test_one_class_for_frames_that_an_unsure_frozen_model_tells_apart_is_a_collapse():
    assert watchdog().observe(Probe(7, other, 0.2) for other in range(16)).startswith("collapse")


@pytest.mark.parametrize(("sure", "overturned", "alarm"), [(0.8, 0.01, False), (0.8, 0.25, True), (0.15, 0.15, False)])
def test_drift_is_judged_by_how_well_the_frozen_model_copes(sure, overturned, alarm):
    random = np.random.default_rng(0)
    probes = (Probe(n + (random.random() < overturned), n, 0.9 if random.random() < sure else 0.2) for n in range(600))
    assert bool(watchdog().observe(probes)) == alarm


def test_repeated_rollbacks_back_off_for_longer_each_time():
    dog, holds = watchdog(patience=2, backoff_frames=100), []
    for _ in range(4):
        dog.rolled_back(strike=True)
        state, frames = dog.state, 0
        while dog.holding:
            dog.served(1)
            frames += 1
        holds.append((state, frames))
    assert holds == [("recovering", RECOVERY_FRAMES), ("backoff", 100), ("backoff", 200), ("backoff", 400)]
    for _ in range(4):
        dog.served(100)
    dog.rolled_back(strike=True)
    assert dog.state == "recovering"


@given(
    st.lists(
        st.integers(1, 300) | st.booleans() | st.builds(Probe, st.integers(0, 3), st.integers(0, 3), st.floats(0, 1))
    )
)
def test_any_history_leaves_a_sound_state(history):
    dog = watchdog(backoff_frames=32)
    for event in history:
        if isinstance(event, bool) or (isinstance(event, Probe) and not dog.holding and dog.observe([event])):
            dog.rolled_back(strike=bool(event))
            assert dog.holding
        elif isinstance(event, int):
            assert 0 <= dog.probes_due(event) <= event
            dog.served(event)
        assert dog.holding == (dog.state in ("recovering", "backoff"))
    dog.served(32 * 2**8)
    assert not dog.holding


@pytest.mark.parametrize("enabled", [True, False])
def test_a_non_finite_output_is_never_published(enabled):
    model, frames = toy_model(), pictures(4)
    engine = Engine(model, configured(adapt__method="tent", watchdog__enabled=enabled))
    engine.adapter.student.parameters[0].data.fill_(math.nan)
    (answers,) = play(engine, frames)
    assert torch.equal(answers.logits, model(model.to_images(frames)).logits)
    assert (answers.rollback or "").startswith("non-finite") == enabled


def test_flagged_frames_are_answered_but_never_learned_from():
    model = toy_model()
    first, second = (Engine(model, configured(adapt__method="tent", adapt__lr=0.01)) for _ in range(2))
    x = model.to_images(pictures(5))
    answers = first.predict(x, ["ok", "frozen", "black", "ok", "noise"])
    second.predict(x[[0, 3]], ["ok", "ok"])
    first.update(), second.update()
    assert first.adapter.student.distance() == second.adapter.student.distance() > 0
    assert [note.health for note in answers.notes] == ["ok", "frozen", "black", "ok", "noise"]
    assert torch.equal(answers.logits[1], answers.logits[0])
    assert torch.allclose(answers.logits[[2, 4]], model(x[[2, 4]]).logits)


def test_a_real_collapse_is_rolled_back_and_never_trusted(photos):
    def right(said):
        return (tops(said) == labels[: 16 * len(said)]).sum()

    vit, (frames, labels) = Backbone.load(ModelConfig(name=VIT, input_size=128)), photos.shuffled(1000)
    frames = [cv2.resize(frame, (128, 128), interpolation=cv2.INTER_AREA) for frame in frames]
    engine, said = Engine(vit, configured(adapt__method="tent", adapt__lr=0.5), keep_trusted=True), []
    while engine.watchdog.state != "backoff":
        said += play(engine, frames[16 * len(said) :][:16])
        assert engine.trusted is None or engine.trusted["updates"] <= 1
    frozen = play(Engine(vit, configured(adapt__method="source")), frames[: 16 * len(said)])
    assert engine.rollbacks == 3 and right(frozen) - right(said) < 0.05 * len(frames)
    assert torch.equal(play(engine, frames[:16])[0].logits, frozen[0].logits)  # as for the rest of the thousand
    unguarded = Engine(vit, configured(adapt__method="tent", adapt__lr=0.5, watchdog__enabled=False))
    assert right(play(unguarded, frames[:80])) < right(frozen[:5]) / 2


def test_a_slow_slide_into_one_answer_is_caught_while_it_is_under_half_of_them():
    random = np.random.default_rng(0)
    probes = [Probe(7 if random.random() < frame / 400 else frame, frame, 0.2) for frame in range(8, 200)]
    assert watchdog().observe(probes).startswith("collapse")


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("method", ["norm", "tent", "roid", "t3a", "rotta"])
def test_on_a_fixed_camera_no_method_falls_far_under_the_frozen_model(yard_name, method, batch):
    frames, labels = yard.day(96, run=32)
    net = timm.create_model(yard_name, pretrained=True)
    frozen, ours = (Adaptive(net, name) for name in ("source", method))
    said = [
        torch.cat([model(frames[start : start + batch]) for start in range(0, 96, batch)]).argmax(1).numpy()
        for model in (frozen, ours)
    ]
    assert (said[1] == labels).mean() >= (said[0] == labels).mean() - 0.03


def test_batch_statistics_of_one_frame_are_rolled_back_at_once(photos):
    net = timm.create_model("mobilenetv3_small_100.lamb_in1k", pretrained=True)
    frozen, ours = Adaptive(net, "source"), Adaptive(net, "tent")
    assert sum(ours([frame]).argmax() != frozen([frame]).argmax() for frame in photos.shuffled(40)[0]) <= 1
    assert ours.engine.rollbacks


@pytest.mark.parametrize(("run", "present"), [(1, False), (12, True)])
def test_runs_are_told_from_shuffled_frames_even_when_one_class_draws_most_answers(run, present):
    random, runs = np.random.default_rng(0), Runs(1000)
    for label in np.repeat(random.integers(1, 1000, 120 // run), run):
        logits = random.normal(0, 1, 1000)
        logits[[0, label]] += 6, 4
        runs.observe("", logits, 0.2, unmixed=False)
    assert runs.present == present
