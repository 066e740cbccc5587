"""One suite for every method, on LayerNorm, BatchNorm and GroupNorm models."""

import math
from functools import cache

import pytest
import torch

from ottad import methods
from ottad.adapt.state import tensors
from ottad.engine import Engine
from ottad.engine.store import Store
from ottad.errors import UsageError
from tests.methods.suited import KINDS, ONLY, PAIRS, config_for, new_model
from tools.rig.pictures import pictures
from tools.rig.playing import play

SMALL = {
    "views": 2,
    "memory": 8,
    "queue": 64,
    "warm_up": 8,
    "fisher_frames": 8,
    "drop": 0.0,
    "margin": 1.0,
    "threshold": 0,
    "accumulate": 8,
    "steps": 2,
    "window": 2,
    "candidates": 3,
    "crops": 1,
    "rank": 4,
}
NEVER_LEARN = {"source", "norm", "lame", "auto"}  # `auto` needs a calibration: it has tests of its own
ONLY_BATCH_NORM = {"dua", "mixnorm"}
model_with = cache(new_model)

each_method = pytest.mark.parametrize("name", methods.BUILT_IN)
each_model = pytest.mark.parametrize(("name", "kind"), PAIRS)
# GroupNorm takes LayerNorm's way through the engine, so it is left out where that is all that a test adds.
each_way = pytest.mark.parametrize(("name", "kind"), [pair for pair in PAIRS if pair[1] != "group"])


@pytest.fixture
def model(kind):
    return model_with(kind)


def first_kind(name):
    return ONLY.get(name, KINDS)[0]


def engine_for(model, name, watchdog=False, **more):
    options = {key: value for key, value in SMALL.items() if key in methods.find(name).options()}
    options |= {"views": 1} if name == "pad" else {}  # a random network's views seldom agree
    return Engine(model, config_for(model, name, adapt__options=options, watchdog__enabled=watchdog, **more))


def all_finite(engine):
    return all(tensor.isfinite().all() for tensor in tensors(engine.adapter.state_dict()))


def own_output(engine, x):
    """Past the engine, which would hide a non-finite output."""
    steps = engine.adapter.step(x, True)
    logits = next(steps).logits
    next(steps, None)
    return logits


@each_model
def test_learns_within_its_declared_cost_and_leaves_the_source_alone(model, name):
    source = {key: value.clone() for key, value in model.source.items()}
    engine = engine_for(model, name)
    play(engine, pictures(32), 8)
    assert (engine.updates > 0) == (
        name not in NEVER_LEARN and (name not in ONLY_BATCH_NORM or bool(model.statistic_names))
    )
    assert engine.adapter.keeps_ratio or engine.allowance.flops <= 4 * engine.adapter.flops(8, learn=True)
    assert all(torch.equal(value, model.source[key]) for key, value in source.items())


@each_model
def test_batch_of_one(model, name):
    engine = engine_for(model, name)
    for frame in pictures(10):
        logits = own_output(engine, model.to_images([frame]))
        assert logits.shape == (1, 10) and logits.isfinite().all()
    assert all_finite(engine)


@each_way
def test_identical_frames(model, name):
    engine, x = engine_for(model, name), model.to_images(pictures(1) * 8)
    assert all(own_output(engine, x).isfinite().all() for _ in range(3))
    assert all_finite(engine)


@each_method
def test_every_frame_filtered_out(name):
    model = new_model(first_kind(name))
    for parameter in model.head():
        parameter.mul_(1e-4)  # so every prediction is nearly uniform
    engine = engine_for(model, name)
    assert own_output(engine, model.to_images(pictures(8))).isfinite().all()
    assert all_finite(engine)
    if name in ("eta", "eata", "rdumb", "sar", "deyo"):
        assert engine.adapter.student.distance() == 0 and not engine.adapter.descent.optimizer.state


@each_way
def test_non_finite_input(model, name):
    engine, x = engine_for(model, name), model.to_images(pictures(8))
    x[2, 0, 3, 3], x[5] = math.nan, math.inf
    answers = engine.predict(x, ["ok"] * 8)
    engine.update()
    assert answers.logits.isfinite().all()
    assert all_finite(engine)
    assert own_output(engine, model.to_images(pictures(8, seed=1))).isfinite().all()


@each_way
def test_without_leave_to_learn_no_weight_moves(model, name):
    engine = engine_for(model, name)
    play(engine, pictures(16), 8, learn=False)
    assert engine.updates == 0 and engine.adapter.student.distance() == 0


@each_model
def test_save_and_restore_then_identical_output(model, name, tmp_path):
    # Unspent compute is the engine's, not the state's, so both get more than they can use.
    first, second = (engine_for(model, name, budget__compute_ratio=100) for _ in range(2))
    store = Store(tmp_path, {})
    play(first, pictures(20), 8)
    store.save("cam", first.adapter.state_dict())
    second.restore(store.load("cam"))
    for ours, theirs in zip(*(play(engine, pictures(24, seed=1), 8) for engine in (first, second)), strict=True):
        assert torch.equal(ours.logits, theirs.logits)


@each_way
def test_rollback_then_source_output_and_no_trace(model, name):
    engine, frames = engine_for(model, name, watchdog=True), pictures(8)
    play(engine, pictures(24, seed=1), 8)
    engine.rollback()
    (answers,) = play(engine, frames)
    assert torch.equal(answers.logits, model(model.to_images(frames)).logits.cpu())
    assert [note.version for note in answers.notes] == [0] * 8
    now, fresh = (tensors(each.adapter.state_dict()) for each in (engine, engine_for(model, name)))
    assert len(now) == len(fresh) and all(map(torch.equal, now, fresh))


@each_method
@pytest.mark.parametrize("trainable", ["norm", "all"])
def test_trainable_can_be_chosen(name, trainable):
    engine = engine_for(model_with(first_kind(name)), name, adapt__trainable=trainable)
    play(engine, pictures(16), 8)
    trained = engine.adapter.student.trained
    assert engine.adapter.trains == "none" or ("blocks.0.attn.qkv.weight" in trained) == (trainable == "all")


@pytest.mark.parametrize(("name", "kind"), [(name, kind) for name in ONLY for kind in KINDS if kind not in ONLY[name]])
def test_on_a_model_that_doesnt_suit_it_says_what_it_needs(model, name):
    with pytest.raises(UsageError, match=f"`{name}` needs .*(ViT|attention|CNN|CLIP)"):
        engine_for(model, name)
