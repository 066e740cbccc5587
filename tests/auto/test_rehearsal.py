"""`auto` with a few classes on a fixed camera."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ottad.auto import look, restyle
from ottad.auto.bank import Bank
from ottad.auto.calibration import load_calibration
from ottad.auto.matching import Match
from ottad.auto.rehearsal import Rehearsal, better, finish
from ottad.engine import Engine
from ottad.engine.store import Store
from tests import yard
from tools.rig.playing import configured, play, tops


def accuracy(engine, stream):
    return (tops(play(engine, stream[0])) == stream[1]).mean()


def frozen_tops(model, stream):
    return model(model.to_images(stream[0])).logits.argmax(1).cpu().numpy()


def frozen_accuracy(model, stream):
    return (frozen_tops(model, stream) == stream[1]).mean()


def engine_for(model, path=None, **settings):
    return Engine(model, configured(adapt__calibration=path and str(path), **settings))


def test_the_file_is_private_and_says_that_it_holds_pictures(calibrated):
    path, said = calibrated()
    assert "192 of your pictures" in said and path.stat().st_mode & 0o777 == 0o600


def test_night_is_answered_from_its_first_frame_and_day_is_left_alone(model, calibrated):
    engine, day, night = engine_for(model, calibrated()[0]), yard.day(96, seed=2), yard.night(96, seed=3)
    assert np.array_equal(tops(play(engine, day[0])), frozen_tops(model, day))
    assert engine.activity() == ("idle", "frames look normal") and engine.allowance.ratio_so_far <= 1
    said = play(engine, night[0])
    assert frozen_accuracy(model, night) < 0.5 < 0.95 < (tops(said) == night[1]).mean()
    assert said[0].notes[0][:3] == ("ok", 1, "level") and not engine.rollbacks


def test_a_run_of_one_class_is_no_condition(model, calibrated):
    engine = engine_for(model, calibrated()[0])
    play(engine, yard.day(480, seed=4, run=160)[0])
    assert not engine.adapter.repertoire.conditions and not engine.updates


def test_a_new_condition_is_learned_within_budget_and_remembered_across_a_restart(model, calibrated, tmp_path):
    engine = engine_for(model, calibrated()[0], budget__compute_ratio=3)
    first = yard.interference(96, seed=5)
    before = accuracy(engine_for(model, calibrated()[0], budget__compute_ratio=1), first)
    for seed in range(12):
        play(engine, yard.interference(96, seed)[0])
        assert engine.allowance.frames < 256 or engine.allowance.ratio_so_far <= 3
    learned = accuracy(engine, first)
    assert engine.updates and learned > before + 0.25

    play(engine, yard.day(64)[0])
    store = Store(tmp_path, {})
    store.save("yard", engine.adapter.state_dict())
    assert store.path("yard").stat().st_size < 192 * 32 * 32 * 3 / 4  # no pictures
    restarted = engine_for(model, calibrated()[0], budget__compute_ratio=1)
    restarted.restore(store.load("yard"))
    assert accuracy(restarted, first) >= learned - 0.04


def test_with_no_calibration_it_rehearses_its_own_days(model):
    engine, day = engine_for(model, budget__compute_ratio=4), yard.day(2560, seed=6)
    assert np.array_equal(tops(play(engine, day[0])), frozen_tops(model, day))
    assert accuracy(engine, yard.night(96, seed=7)) > 0.9

    restarted = engine_for(model, budget__compute_ratio=4)
    restarted.restore(engine.adapter.state_dict())
    play(restarted, yard.day(320, classes=(0, 1))[0])  # a day with no walker must not unlearn walkers
    assert restarted.activity()[0] == "idle" and accuracy(restarted, yard.night(96, seed=7)) > 0.9


@pytest.mark.parametrize("spoil", [lambda f: f // 10, lambda f: f // 8 + 170, lambda f: f[..., :1].repeat(3, 2)])
def test_a_start_at_night_in_fog_or_in_infrared_is_not_taken_for_normal(model, spoil):
    engine = engine_for(model, budget__compute_ratio=4)
    play(engine, [spoil(frame) for frame in yard.day(256)[0]])
    assert engine.adapter.coach.gathering.seen == 0


def test_a_class_that_the_calibration_lacks_keeps_its_recall(model, calibrated):
    path, said = calibrated((0, 1))
    assert "Too few frames show walker" in said
    for stream in (yard.day(96, seed=8), yard.night(96, seed=8)):
        ours = tops(play(engine_for(model, path, budget__reuse=False), stream[0]))
        assert (ours[frozen_tops(model, stream) == 2] == 2).all()
        assert (ours == stream[1]).mean() >= frozen_accuracy(model, stream)


def test_one_class_alone_is_not_rehearsed_or_kept(model, calibrated):
    path, said = calibrated((0,))
    assert "two classes" in said and load_calibration(path, model).bank is None


def test_rehearsal_can_be_turned_off_and_freezing_stops_it(model, calibrated):
    night = yard.night(96)
    off = engine_for(model, calibrated()[0], adapt__options={"rehearse": False, "correct": False})
    assert np.array_equal(tops(play(off, night[0])), frozen_tops(model, night))
    frozen = engine_for(model, calibrated()[0], budget__compute_ratio=9)
    play(frozen, yard.interference(192)[0], learn=False)
    assert not frozen.updates and not frozen.adapter.repertoire.conditions


def broken(weights):
    return {name: value * 0 for name, value in weights.items()}


def test_weights_that_give_one_answer_fail_their_exam(model, calibrated):
    calibration = load_calibration(calibrated()[0], model)
    rehearsal = Rehearsal(model, calibration.bank, np.random.default_rng(0))
    assert finish(rehearsal.prove(calibration.rehearsed, restyle.at_random, torch.zeros(3))) is not None
    assert finish(rehearsal.prove(broken(calibration.rehearsed), restyle.at_random, torch.zeros(3))) is None
    assert not better(torch.tensor([1.0, 1, 0.3]), rival=torch.tensor([0.6, 0.6, 0.6]))


def test_the_watchdog_tells_collapse_from_a_quiet_night(model, calibrated):
    quiet = yard.night(480, classes=(0,))[0]
    healthy, collapsed = (engine_for(model, calibrated()[0], budget__reuse=False) for _ in range(2))
    collapsed.adapter.repertoire.general = broken(collapsed.adapter.repertoire.general)
    play(healthy, quiet)
    play(collapsed, quiet)
    assert (healthy.rollbacks, collapsed.rollbacks) == (0, 1)


def test_a_match_copies_the_look_and_not_the_object(model, calibrated):
    bank = load_calibration(calibrated()[0], model).bank
    seen = model.to_images(yard.night(16, classes=(1,))[0])
    empty = model.to_images(yard.day(16, classes=(0,))[0])
    styled = Match(seen, bank)(empty, np.random.default_rng(0))
    assert (styled.mean() / seen.mean()).item() == pytest.approx(1, abs=0.2)
    assert (look.layouts(styled.mean(0, keepdim=True)) @ look.layouts(empty).T).min() > 0.9


@settings(max_examples=40)
@given(st.lists(st.integers(0, 60), min_size=2, max_size=6), st.integers(40, 200))
def test_a_bank_is_bounded_and_can_teach_and_examine_each_of_its_classes(counts, most):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    logits = 9 * torch.nn.functional.one_hot(labels, len(counts)).float()
    bank = Bank.choose([torch.zeros(3, 2, 2)] * len(labels), logits, logits, logits, most)
    assert (bank is None) == (sum(count >= 6 for count in counts) < 2)
    if bank:
        assert len(bank.pixels) <= most and bank.covered.tolist() == [count >= 6 for count in counts]
        assert set(bank.labels[bank.held_back].tolist()) == set(bank.labels[~bank.held_back].tolist())
        assert bank.held_back[bank.exam_rows].all()
        assert not bank.held_back[bank.draw(99, np.random.default_rng(0), held_back=False)].any()


@settings(max_examples=30)
@given(st.integers(0, 2**32 - 1), st.sampled_from([(32, 32), (37, 51), (96, 64)]), st.sampled_from([0.0, 0.01, 1.0]))
def test_simulated_conditions_keep_shape_and_range_and_leave_their_input_alone(seed, size, brightness):
    x = brightness * torch.rand(4, 3, *size, generator=torch.Generator().manual_seed(seed))
    before = x.clone()
    styled = look.Normal.of(look.measure(look.as_pixels(x))).level(restyle.at_random(x, np.random.default_rng(seed)))
    assert torch.equal(x, before) and styled.shape == x.shape and 0 <= styled.min() <= styled.max() <= 1
