"""Heads and preprocessing other than a plain softmax on timm's defaults."""

import csv
import json

import cv2
import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from ottad import Adaptive, Change
from ottad.errors import UsageError
from tests.support import cli, save_toy, toy_net
from tools.rig.pictures import pictures, write_images


def as_input(frames, mean=0.5, std=0.5):
    return (torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2) / 255 - mean) / std


def replayed(folder, frames, *flags):
    write_images(folder, frames)
    (folder / "m.csv").write_text("path,label\n" + "".join(f"{n}.png,0\n" for n in range(len(frames))))
    cli("replay", folder / "m.csv", "--predictions", folder / "p.csv", *flags)
    return [(int(row["top1"]), float(row["score"])) for row in csv.DictReader((folder / "p.csv").open())]


@pytest.mark.parametrize("method", ["auto", "tent", "t3a"])
def test_one_logit_is_two_classes_by_its_sigmoid(tmp_path, method):
    name, frames = save_toy(tmp_path / "model", ["open"]), pictures(12)
    logits = toy_net(classes=1)(as_input(frames))
    said = replayed(tmp_path / "data", frames, "--model", name, "--method", method)
    assert [top for top, _ in said] == (logits[:, 0] > 0).long().tolist() and len({top for top, _ in said}) == 2
    if method == "auto":
        assert [score for _, score in said] == pytest.approx(logits[:, 0].abs().sigmoid().tolist(), abs=1e-3)
        assert torch.allclose(Adaptive(toy_net(classes=1))(frames), logits, atol=1e-3)
        assert "2: not open, open" in cli("check", "--model", name)


def test_one_logit_is_calibrated_and_exported(daemon, tmp_path, monkeypatch):
    monkeypatch.setattr("ottad.calibrate._STEPS", 16)
    name, folder = save_toy(tmp_path / "model", ["open"]), write_images(tmp_path / "data", pictures(80))
    cli("calibrate", folder, "--model", name, "--out", tmp_path / "site")
    run = daemon({"model": {"name": name}, "sources": [folder], "adapt": {"calibration": tmp_path / "site"}})
    assert run.finish() == 0 and {each.top[0].label for each in run.predictions()} == {"open", "not open"}
    cli("export", tmp_path / "out", "--config", run.file)
    assert timm.create_model(f"local-dir:{tmp_path}/out", pretrained=True).num_classes == 1
    assert "2: not open, open" in cli("check", "--model", f"local-dir:{tmp_path}/out")


def test_a_multi_label_head_gives_sigmoid_scores_and_sets_of_labels(daemon, tmp_path):
    labels, frames = ["cat", "dog", "fox"], pictures(24)
    scores = toy_net(classes=3)(as_input(frames)).sigmoid()
    model = {"name": save_toy(tmp_path / "model", labels), "scores": "sigmoid"}
    run = daemon({"model": model, "sources": [write_images(tmp_path / "a", frames)], "publish": {"change_frames": 1}})
    assert run.finish() == 0, run.log
    for said, row in zip(run.predictions(), scores.tolist(), strict=True):
        assert [top.score for top in said.top] == pytest.approx(sorted(row, reverse=True), abs=1e-3)
        assert said.active == [label for label, score in zip(labels, row, strict=True) if score > 0.5]
    changes = [message for message in run.messages if isinstance(message, Change)]
    assert all(change.active == run.predictions()[change.frame].active for change in changes)
    assert {min(len(change.active), 2) for change in changes} == {0, 1, 2}
    assert all((change.current.label == "none") == (not change.active) for change in changes)
    with pytest.raises(UsageError, match="`tent` needs a softmax"):
        cli("check", "--config", run.file, "--method", "tent")


def test_the_configs_preprocessing_overrides_the_models(toy, tmp_path):
    frames = pictures(4, size=(96, 40))
    squashed = [cv2.resize(frame, (32, 32), interpolation=cv2.INTER_AREA) for frame in frames]
    expected = toy_net(classes=3)(as_input(squashed, 0.4, 0.6)).softmax(1).amax(1).tolist()
    flags = ["--set=model.mean=[0.4, 0.4, 0.4]", "--set=model.std=0.6", "--set=model.resize=squash"]
    said = replayed(tmp_path, frames, "--model", toy, *flags)
    assert [score for _, score in said] == pytest.approx(expected, abs=0.03)
    cli("calibrate", tmp_path, "--model", toy, "--out", tmp_path / "site")
    with pytest.raises(UsageError, match="another model"):
        cli("check", "--model", toy, *flags, f"--set=adapt.calibration={tmp_path}/site")
    with pytest.raises(UsageError, match="divide it and `std` by 255"):
        cli("check", "--model", toy, "--set=model.mean=[124, 116, 104]")


def test_all_of_a_region_is_seen_and_check_says_what_a_whole_frame_loses(daemon, toy, tmp_path):
    plain = pictures(1, size=(160, 60))[0]
    marked = plain.copy()
    marked[:30, :16] = 255
    sources = [
        {"name": name, "uri": write_images(tmp_path / name, [frame]), "roi": [0, 0, 1, 0.5]}
        for name, frame in {"plain": plain, "marked": marked}.items()
    ]
    run = daemon({"sources": sources})
    assert run.finish() == 0 and run.predictions("plain")[0].top != run.predictions("marked")[0].top
    assert "the centre 46% of a 16:9 frame" in cli("check", "--model", toy)
    assert "all of a frame" in cli("check", "--model", toy, "--set=model.resize=pad")


@pytest.mark.parametrize(
    ("name", "arguments", "refused"),
    [
        ("coat_lite_tiny", {"img_size": 64}, {}),
        ("tnt_s_patch16_224", {"img_size": 64, "depth": 1}, {}),
        ("nf_regnet_b0", {}, {"tent": "has none"}),
        ("deit_tiny_distilled_patch16_224", {"img_size": 64, "depth": 1}, {"t3a": "one linear head"}),
    ],
)
def test_an_unusual_network_runs_or_is_refused_with_the_reason(tmp_path, name, arguments, refused):
    net = timm.create_model(name, num_classes=3, **arguments)
    about = {"architecture": name, "num_classes": 3, "model_args": arguments}
    (tmp_path / "config.json").write_text(
        json.dumps(about | {"pretrained_cfg": net.pretrained_cfg | {"input_size": (3, 64, 64)}})
    )
    save_file({key: value.clone() for key, value in net.state_dict().items()}, tmp_path / "model.safetensors")
    for method in ("auto", "tent", "t3a"):
        if method in refused:
            with pytest.raises(UsageError, match=refused[method]):
                Adaptive(timm.create_model(f"local-dir:{tmp_path}"), method)
        else:
            assert Adaptive(timm.create_model(f"local-dir:{tmp_path}"), method)(pictures(2)).isfinite().all()
    folder = write_images(tmp_path / "data", pictures(4))
    cli("calibrate", folder, "--model", f"local-dir:{tmp_path}", "--out", tmp_path / "site")
    assert load_file(tmp_path / "site")["tap_mean"].numel()


def test_a_size_that_the_network_cannot_take_is_refused(toy):
    with pytest.raises(UsageError, match="can't classify a picture of 50x50"):
        cli("check", "--model", toy, "--set=model.input_size=50")
