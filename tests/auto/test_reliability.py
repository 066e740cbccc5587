"""Saying when answers can't be trusted, and reusing those that can."""

import csv
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ottad.bus.messages import Change
from ottad.bus.spells import Spell
from ottad.engine import Engine
from ottad.stream.health import HealthCheck
from ottad.watchdog.reliability import Evidence, Reliability
from tests import yard
from tests.support import cli
from tools.rig.camera import MjpegCamera
from tools.rig.pictures import pictures, write_images
from tools.rig.playing import configured, play


def notes(engine, frames):
    return [note for answers in play(engine, frames) for note in answers.notes]


def reliable_share(scores, classes=7, light="good", tops=(0,)):
    judge = Reliability(classes)
    evidence = [Evidence("ok", tops[n // 8 % len(tops)], score, light, None) for n, score in enumerate(scores)]
    return np.mean([judge.doubt(each) is None for each in evidence])


@pytest.mark.parametrize("method", ["source", "lame", "auto"])
def test_a_model_that_night_has_blinded_is_unreliable(model, method):
    engine = Engine(
        model, configured(adapt__method=method, adapt__options={"correct": False} if method == "auto" else {})
    )
    assert np.mean([note.doubt is None for note in notes(engine, yard.day(96)[0])]) > 0.9
    assert all("one answer" in note.doubt for note in notes(engine, [frame // 16 for frame in yard.day(64)[0]]))


def test_poor_frames_that_are_still_told_apart_are_reliable():
    assert reliable_share([0.99] * 200, light="dark") == 0
    assert reliable_share([0.99] * 200, light="dark", tops=(0, 1)) > 0.9


def test_a_score_is_worth_less_among_unsure_ones_but_a_modest_model_is_trusted():
    assert reliable_share([0.99] * 7 + [0.7] + [0.99] * 56) == 1
    assert reliable_share([0.99, 0.7, 0.5, 0.7, 0.4] * 40) < 0.3
    assert reliable_share([0.6] * 200) == 1


@given(st.lists(st.sampled_from([None, "dark", "unsure"]), max_size=80))
def test_spells_start_and_end_in_turn_and_end_with_their_cause(doubts):
    spell, turns = Spell(), []
    for doubt in doubts + [None] * 16:
        if spell.observe(doubt):
            turns.append(spell.reason is not None)
    assert turns == [True, False] * (len(turns) // 2) and spell.reason is None


def test_a_very_dark_scene_is_not_a_covered_lens():
    scene = pictures(1, size=(224, 224))[0] // 22
    covered = np.random.default_rng(0).integers(0, 8, scene.shape, np.uint8)
    assert (HealthCheck()(scene), HealthCheck()(covered)) == ("ok", "black")


def test_reuse_is_for_auto_and_source_and_ends_with_a_rollback(model):
    still = yard.day(1)[0] * 20
    for settings in ({"adapt__method": "tent"}, {"budget__reuse": False}):
        assert not any(note.reused for note in notes(Engine(model, configured(**settings)), still))
    engine = Engine(model, configured())
    assert [note.reused for note in notes(engine, still)] == [False] + [True] * 19
    assert engine.allowance.ratio_so_far == 1 / 20
    engine.rollback()
    assert not notes(engine, still)[0].reused


def test_replay_reports_each_class_and_what_was_reliable(yard_name, tmp_path):
    frames, labels = yard.day(48)
    write_images(tmp_path / "frames", frames[:24] + [frame // 12 for frame in frames[24:]])
    rows = "".join(f"frames/{number}.png,{yard.LABELS[label]}\n" for number, label in enumerate(labels))
    (tmp_path / "yard.csv").write_text(f"path,label\n{rows}")
    outputs = ["--json", tmp_path / "r.json", "--predictions", tmp_path / "p.csv"]
    assert "walker" in cli("replay", tmp_path / "yard.csv", "--model", yard_name, "--method", "source", *outputs)
    result = json.loads((tmp_path / "r.json").read_text())
    predictions = list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines()))
    assert [(each["name"], each["frames"]) for each in result["classes"]] == [(name, 16) for name in yard.LABELS]
    assert sorted(each["recall"] for each in result["classes"]) == [50, 50, 100]
    assert result["balanced_accuracy"] == pytest.approx(200 / 3)
    assert (result["reliable_share"], result["reliable_accuracy"]) == (50, 100)
    assert [row["reliable"] for row in predictions] == ["1"] * 24 + ["0"] * 24
    assert result["reused_share"] == pytest.approx(100 * np.mean([row["reused"] == "1" for row in predictions]))


def changes(run):
    return [message.current.label for message in run.messages if isinstance(message, Change)]


def test_a_blind_spell_is_an_event_and_a_status_and_makes_no_change(daemon, yard_name):
    vans = yard.day(40, classes=(1,))[0]
    with MjpegCamera(fps=40, frames=vans) as camera:
        run = daemon({"model": {"name": yard_name}, "sources": [camera.url], "adapt": {"method": "source"}})
        run.until(lambda: changes(run))
        camera.show([frame // 12 for frame in vans])
        reason = run.until(lambda: run.events("unreliable"))[0].reason
        run.until(lambda: run.statuses() and run.statuses()[-1].sources["cam0"].unreliable == reason)
        assert f"unreliable: {reason}" in run.ask("status").stdout and not run.predictions()[-1].reliable
        camera.show(vans)
        run.until(lambda: run.events("reliable"))
        assert changes(run) == ["van"]


def test_a_calibrated_daemon_reports_each_visit_at_night(daemon, yard_name, calibrated, tmp_path):
    folder = write_images(tmp_path / "night", yard.night(96, seed=9)[0])
    settings = {"sources": [str(folder)], "adapt": {"calibration": calibrated()[0]}}
    run = daemon({"model": {"name": yard_name}} | settings)
    assert run.finish() == 0 and changes(run) == yard.LABELS * 4


def test_a_reused_answer_is_as_reliable_as_it_would_be_if_computed():
    computed, reused = Reliability(2), Reliability(2)
    scores = [*np.repeat([0.99, 0.7, 0.8, 0.75, 0.9], [40, 1, 1, 30, 30])]
    for before, score in zip([None, *scores], scores, strict=False):
        evidence = Evidence("ok", 0, score, "good", None)
        assert computed.doubt(evidence) == (reused.doubt_again("ok") if score == before else reused.doubt(evidence))
