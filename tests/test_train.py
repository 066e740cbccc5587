"""`ottad train`, and teaching, on a small network."""

import json
import re
import shutil
import signal
import stat
import urllib.error
import urllib.request
from pathlib import Path

import cv2
import numpy as np
import pytest
import timm
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

from ottad import Adaptive
from ottad.config import taught
from ottad.daemon.review import Review
from ottad.engine import Engine, open_model
from ottad.errors import UsageError
from ottad.stream.images import is_hidden
from ottad.train import folder
from ottad.train.holding_back import held_back
from ottad.types import Frame
from tests import yard
from tests.support import CONTRAST, cli, toy_model
from tools.rig.camera import free_port
from tools.rig.pictures import SIDE, pictures, write_images
from tools.rig.playing import configured, play, tops
from tools.rig.snapshots import SnapshotCamera, encoded


@pytest.fixture(scope="module")
def train(yard_name):
    return lambda *arguments: cli("train", *arguments, "--base", yard_name, "--set", f"model.input_size={SIDE}")


def class_folders(parent, counts, names=yard.LABELS, change=lambda frame: frame):
    for label, (name, count) in enumerate(zip(names, counts, strict=False)):
        write_images(parent / name, [*map(change, yard.day(count, seed=label, classes=[label])[0])])
    return parent


def recalls(model, frames, labels):
    config = configured(model__name=str(model))
    said = tops(play(Engine(open_model(config), config), frames))
    return [(said[labels == label] == label).mean() for label in np.unique(labels)]


@pytest.fixture(scope="module")
def trained(train, tmp_path_factory):
    root = class_folders(tmp_path_factory.mktemp("site") / "pictures", [30, 30, 30])
    (root / "van" / "7.png").rename(root / "empty" / "stray.png")
    return root.parent / "model", train(root, "--out", root.parent / "model")


def test_its_model_holds_at_night_and_its_report_finds_a_stray_picture(trained):
    model, said = trained
    assert min(recalls(model, *yard.night(96, seed=5))) >= 0.85
    assert re.findall(r"(\w+) +(\d+) +\d+ +\d+%", said) == [("empty", "31"), ("van", "29"), ("walker", "30")]
    assert re.findall(r"(\w+/\w+.png) looks like (\w+)", said) == [("empty/stray.png", "van")]
    assert stat.S_IMODE((model / "ottad.calibration").stat().st_mode) == 0o600
    adaptive = Adaptive(timm.create_model(f"local-dir:{model}", pretrained=True))
    assert adaptive.labels == yard.LABELS and adaptive.engine.adapter.rehearsed


def test_five_pictures_beside_250_cut_as_the_config_says(train, tmp_path):
    def from_camera(frame):
        return np.rot90(np.hstack([pictures(1, seed=int(frame.sum()))[0], frame]))

    source = {"uri": "0", "rotate": 90, "regions": [{"name": "a", "roi": [0.5, 0, 0.5, 1]}]}
    (tmp_path / "a.yaml").write_text(json.dumps({"model": {"name": "model"}, "sources": [source]}))
    data = class_folders(tmp_path / "data", [250, 5], change=from_camera)
    train(data, "--out", tmp_path / "model", "--config", tmp_path / "a.yaml")
    assert min(recalls(tmp_path / "model", *yard.day(64, seed=9, classes=(0, 1)))) >= 0.9


def test_classes_that_are_the_light_itself_are_not_unlearned(train, tmp_path):
    write_images(tmp_path / "data" / "a", yard.day(8)[0])
    write_images(tmp_path / "data" / "b", yard.night(8)[0])
    assert "none was simulated" in train(tmp_path / "data", "--out", tmp_path / "model")
    frames = yard.day(40, seed=3, classes=[0])[0] + yard.night(40, seed=3, classes=[0])[0]
    assert recalls(tmp_path / "model", frames, np.repeat([0, 1], 40)) == [1, 1]


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda data: shutil.rmtree(data / "van"), "there is only `empty`"),
        (lambda data: (data / "walker").mkdir(), "walker has no pictures"),
        (
            lambda data: (data / "van" / "1.png").write_bytes(encoded(pictures(1)[0], ".png")[:-90]),
            "1.png: not an image",
        ),
        (lambda data: shutil.rmtree(data), "is not a folder"),
    ],
)
def test_bad_input_is_named_and_the_old_model_stays(train, trained, tmp_path, spoil, said):
    spoil(data := class_folders(tmp_path / "data", [3, 3]))
    before = {file: file.read_bytes() for file in trained[0].iterdir()}
    with pytest.raises(UsageError, match=said):
        train(data, "--out", trained[0])
    assert {file: file.read_bytes() for file in trained[0].iterdir()} == before


def test_a_folder_is_replaced_whole_or_not_at_all_and_only_if_it_is_a_model(tmp_path):
    (old := tmp_path / "model").mkdir()
    (old / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="not from `ottad train`"):
        folder.check_replaceable(old)
    (old / "ottad.calibration").touch(0o640)
    with pytest.raises(KeyboardInterrupt), folder.replacing(old) as new:
        (new / "ottad.calibration").write_text("half")
        raise KeyboardInterrupt
    assert [*tmp_path.iterdir()] == [old] and (old / "ottad.calibration").read_text() == ""
    with folder.replacing(old) as new:
        (new / "ottad.calibration").write_text("new")
    assert {file.name: file.read_text() for file in old.iterdir()} == {"notes.txt": "mine", "ottad.calibration": "new"}
    assert stat.S_IMODE((old / "ottad.calibration").stat().st_mode) == 0o640


@given(st.lists(st.integers(1, 6), min_size=4, max_size=9), st.integers(0, 99))
def test_a_burst_of_near_duplicates_is_held_back_whole_or_not_at_all(bursts, seed):
    random, scenes = np.random.default_rng(seed), np.repeat(np.arange(len(bursts)), bursts)
    originals = pictures(len(bursts), seed)
    frames = [yard.to_bytes(originals[scene] + random.normal(0, 2, (SIDE, SIDE, 3))) for scene in scenes]
    held = held_back(frames, np.zeros(len(frames), int))
    assert held.any() and not {*scenes[held]} & {*scenes[~held]} and not held.all()


@given(st.text(min_size=1))
def test_any_label_is_one_visible_folder(label):
    name = taught.folder_name(label)
    assert "/" not in name and not is_hidden(name) and taught.label_of(name, Path(f"a{taught.SUFFIX}")) == label


def test_the_sample_is_bounded_and_varied_with_unreliable_frames_first(tmp_path):
    engine, review = Engine(toy_model(classes=3), configured(adapt__method="source")), Review()

    def offer(frames):
        review.offer("cam", [*map(Frame, frames)], engine.predict(frames, ["ok"] * len(frames)), engine.model)

    offer(pictures(20))
    assert review.show() == (None, 0)
    review.configure(configured(review={"enabled": True, "frames": 10, "dir": str(tmp_path)}))
    offer([pictures(1)[0] // 2 * 2 + bit for bit in [0, 1] * 10])
    assert len(review._waiting) == 1
    offer(pictures(60, seed=1))
    assert review.show()[1] == 10 and not review.show()[0].reliable and not [*tmp_path.iterdir()]


def test_frames_filed_in_a_browser_are_trained_on_and_a_reload_swaps_the_model(
    train, trained, daemon, browser, tmp_path
):
    model = shutil.copytree(trained[0], tmp_path / "model")
    frames = [cv2.resize(each, (64, 64)) for each in [*pictures(12), *yard.day(8, classes=[2])[0]]]
    with SnapshotCamera([*map(encoded, frames)]) as camera, browser.new_context() as context:
        config = {"model": {"name": model}, "sources": [{"name": "yard", "uri": camera.url, "max_fps": 10}]}
        run = daemon(config | {"review": {"enabled": True}, "http": {"listen": f"127.0.0.1:{free_port()}"}})
        run.until(lambda: len(run.predictions()) > 12)
        link, page = re.search(r"page is at (\S+)", run.log)[1], context.new_page()
        address, filed = link.partition("?")[0], run.folder / "state" / "review" / "yard"
        assert json.load(urllib.request.urlopen(f"{address}live.json"))["review"] is None
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(f"{address}review", b'{"undo": true}')
        page.goto(link)
        page.get_by_role("button", name="van").click()
        for key, count in [("3", 1), ("3", 2), ("u", 3)]:
            expect(page.locator("#teach .count")).to_contain_text(f"{count} filed")
            page.keyboard.press(key)
        expect(page.locator("#teach .count")).to_contain_text("2 filed")
        assert sorted(file.parent.name for file in filed.glob("*/*")) == ["van", "walker"]
        assert page.evaluate(CONTRAST) >= 4.5

        data = class_folders(tmp_path / "data", [4, 4, 4], ["clear", "Van", "walker"])
        assert re.findall(r"\n\w+ +(\d+) ", train(data, "--out", model, "--config", run.file)) == ["4", "5", "5"]
        run.process.send_signal(signal.SIGHUP)
        run.until(lambda: "clear" in [each.label for each in run.predictions()[-1].top])
        assert "loaded anew" in run.events("reloaded")[0].reason and not run.events("source_lost")

        (model / "model.safetensors").write_text("cut")
        run.process.send_signal(signal.SIGHUP)
        run.until(lambda: run.events("reload_rejected"))
        count = len(run.predictions())
        run.until(lambda: len(run.predictions()) > count)
