"""Replay and calibration see what the daemon sees."""

import csv
import json
import shutil

import numpy as np
import pytest
import yaml

from ottad.auto.calibration import load_calibration
from ottad.backends.backbone import Backbone
from ottad.budget.queues import Plan
from ottad.config.schema import BudgetConfig, ModelConfig
from ottad.demo.footage import write_video
from ottad.errors import UsageError
from ottad.replay import pacing
from ottad.replay.footage import Take, Truth
from ottad.types import Frame
from tests import yard
from tests.support import cli, save_toy
from tools.rig.camera import MjpegCamera
from tools.rig.pictures import pictures, write_images

HALVES = [{"name": "left", "roi": [0, 0, 0.5, 1]}, {"name": "right", "roi": [0.5, 0, 0.5, 1]}]
LEFT, RIGHT = yard.day(48), yard.day(48, seed=1, classes=(2, 0, 1))
TURNED = [np.rot90(np.hstack(pair)).copy() for pair in zip(LEFT[0], RIGHT[0], strict=True)]


@pytest.fixture
def replay(yard_name, tmp_path):
    def run(data, *flags, source=None):
        sources = [{"name": "yard", "uri": "0", "rotate": 90} | source] if source is not None else []
        (tmp_path / "c.yaml").write_text(yaml.safe_dump({"model": {"name": yard_name}, "sources": sources}))
        outputs = ["--json", tmp_path / "r.json", "--predictions", tmp_path / "p.csv"]
        said = cli("replay", data, "--config", tmp_path / "c.yaml", *outputs, *flags)
        rows = list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines()))
        return json.loads((tmp_path / "r.json").read_text()) | {"said": said, "rows": rows}

    return run


def manifest(folder, header, rows):
    (folder / "m.csv").write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return folder / "m.csv"


def sort_into_classes(folder, frames, labels):
    for number, label in enumerate(labels):
        (place := folder / yard.LABELS[label]).mkdir(exist_ok=True, parents=True)
        shutil.move(write_images(folder / "new", [frames[number]]) / "0.png", place / f"frame{number}.png")
    (folder / "new").rmdir()
    return folder


def test_class_folders_are_cut_as_the_source_is_and_played_in_recorded_order(replay, tmp_path):
    data = sort_into_classes(tmp_path / "data", TURNED, RIGHT[1])
    result = replay(data, source={"roi": HALVES[1]["roi"]})
    assert result["accuracy"] == 100 > replay(data)["accuracy"]
    assert [int(row["label"]) for row in result["rows"]] == RIGHT[1].tolist()
    assert (result["protocol"], result["mean_batch"]) == ("camera", 1) and "as a camera" in result["said"]
    assert "`continual`" in replay(data, "--batch-size", 16)["said"]

    with pytest.raises(UsageError, match="which of `yard`'s regions"):
        replay(data, source={"regions": HALVES})
    assert replay(data, "--source", "yard/right", source={"regions": HALVES})["accuracy"] == 100
    crops = sort_into_classes(tmp_path / "crops", *RIGHT)
    assert replay(crops, "--precut", source={"regions": HALVES})["accuracy"] == 100


def test_a_manifests_regions_are_batched_together_in_any_order_of_rows(replay, tmp_path):
    write_images(tmp_path, TURNED)
    sides = {"left": LEFT[1], "right": RIGHT[1]}
    rows = [(f"{n}.png", side, yard.LABELS[label]) for side in sides for n, label in enumerate(sides[side])]
    result = replay(manifest(tmp_path, "path,region,label", rows), source={"regions": HALVES})
    assert (result["frames"], result["accuracy"], result["mean_batch"]) == (96, 100, 2)
    assert [(row["frame"], row["region"]) for row in result["rows"][:3]] == [
        ("0", "left"),
        ("0", "right"),
        ("1", "left"),
    ]
    with pytest.raises(UsageError, match=r"row 2.* no region `lef`; did you mean `left`"):
        replay(manifest(tmp_path, "path,region,label", [("0.png", "lef", "van")]), source={"regions": HALVES})


def test_a_video_is_scored_by_its_spans(replay, tmp_path):
    write_video(video := tmp_path / "day.avi", LEFT[0], fps=8)  # each class stays for one second
    with pytest.raises(UsageError, match="needs its labels"):
        replay(video)
    (tmp_path / "day.csv").write_text("Start;End;Label\n0:02;0:00:03;walker\n0;1;empty\n1,5;2;van\n")
    result = replay(video)
    assert [row["label"] for row in result["rows"]] == ["0"] * 8 + [""] * 4 + ["1"] * 4 + ["2"] * 8 + [""] * 24
    assert result["accuracy"] == result["source_balanced_accuracy"] == 100
    listed = manifest(tmp_path, "path,start,end,label", [("day.avi", 0, 1, "empty")])
    assert replay(listed, source={"rotate": 0, "max_fps": 2})["classes"][0]["frames"] == 2
    for rows, said in [
        ([(0, 2, "van"), (1, 3, "empty")], "overlaps"),
        ([(2, 1, "van")], "after"),
        ([("x", 1, 0)], "`start`"),
    ]:
        with pytest.raises(UsageError, match=said):
            replay(video, "--spans", manifest(tmp_path, "start,end,label", rows))


@pytest.mark.parametrize(("fps", "sizes", "learned"), [(5, {1}, 1), (45, {3}, 1), (1000, {16}, 0)])
def test_batches_are_those_that_the_rate_would_form(fps, sizes, learned):
    def serve(batch, cues):
        assert [cue.truth.label for cue in cues] == [frame.index for frame in batch.frames]
        batches.append(batch)
        return (flops := plan.flops(len(cues), batch.learn)), flops * plan.seconds_per_flop

    plan, batches = Plan(16, 16, lambda frames, learn: frames * (1 + learn), 1, 0.005), []
    takes = ((0, Take([Frame(None)], [Truth(number, "", (0, number))])) for number in range(900))
    camera = pacing.Camera(BudgetConfig(), plan, 1, timed=True)
    camera.play(pacing.cued(takes, fps), serve)
    assert {len(batch.frames) for batch in batches[2:-2]} == sizes
    assert np.mean([batch.learn for batch in batches[2:-2]]) == learned
    assert camera.dropped == 900 - sum(len(batch.frames) for batch in batches) and bool(camera.dropped) == (fps == 1000)


def test_replay_shows_the_harm_that_the_daemon_would_do(replay, daemon, yard_name, tmp_path):
    frames, labels = yard.day(48)
    data = sort_into_classes(tmp_path / "data", frames, labels)
    method = ["--method", "norm", "--set", "watchdog.enabled=false"]
    with MjpegCamera(fps=12, frames=frames[-1:] + frames[:-1]) as camera:
        settings = {"adapt": {"method": "norm"}, "watchdog": {"enabled": False}}
        run = daemon({"model": {"name": yard_name}, "sources": [camera.url]} | settings)
        run.until(lambda: run.predictions() and run.predictions()[-1].frame >= 95)
    live = 100 * np.mean([each.top[0].index == labels[each.frame % 48] for each in run.predictions()[-48:]])
    assert replay(data, *method, "--fps", 12)["accuracy"] == pytest.approx(live, abs=10)
    assert replay(data, *method, "--protocol", "continual")["accuracy"] > live + 25


def test_calibration_keeps_frames_of_every_region(yard_name, tmp_path, monkeypatch):
    monkeypatch.setattr("ottad.calibrate.MOST_FRAMES", 60)
    monkeypatch.setattr("ottad.calibrate._rehearse", lambda model, _: {"x": model.head()[1]})
    vans, walkers = (yard.day(48, classes=(label,))[0] for label in (1, 2))
    folder = write_images(
        tmp_path / "days", [np.rot90(np.hstack(pair)).copy() for pair in zip(vans, walkers, strict=True)]
    )
    sources = [{"uri": "0", "rotate": 90, "regions": HALVES, "model": {"name": yard_name}}]
    (tmp_path / "c.yaml").write_text(yaml.safe_dump({"sources": sources}))
    cli("calibrate", folder, "--config", tmp_path / "c.yaml", "--out", tmp_path / "out")
    bank = load_calibration(tmp_path / "out", Backbone.load(ModelConfig(name=yard_name))).bank
    assert bank.labels.bincount().tolist() == [0, 24, 24]


def test_a_sweep_runs_again_what_changed(tmp_path):
    def results():
        cli("sweep", data, "--model", model, "--out", tmp_path / "out", "--methods", "source")
        return len(list((tmp_path / "out").glob("run-*"))), len(list((tmp_path / "out").glob("frozen-*")))

    model, data = save_toy(tmp_path / "model"), write_images(tmp_path / "data" / "closed", pictures(4)).parent
    assert results() == results() == (1, 1)
    write_images(data / "closed", pictures(4, seed=1))
    assert results() == (2, 2)
    save_toy(tmp_path / "model")
    assert results() == (3, 3)
    data = manifest(data, "path,label", [("closed/0.png", "closed")])
    assert results() == (4, 4)
    write_images(data.parent / "closed", pictures(1, seed=2))
    assert results() == (5, 5)
