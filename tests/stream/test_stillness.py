"""Reuse must never miss an event, and noise is no event."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage import data

from ottad.demo.footage import write_video
from ottad.stream.geometry import Cutter
from ottad.stream.splitter import Splitter
from ottad.types import InputSpec
from tools.rig.pictures import pictures, write_images

SCENE = cv2.resize(data.coffee(), (640, 360)).astype(np.float32)
LIGHTS = {"day": (1, 0, 3), "night": (0.06, 0, 2), "fog": (0.25, 140, 2)}  # gain, veil and noise


def filmed(scene, light, random):
    gain, veil, noise = LIGHTS[light]
    pixels = (scene * gain + veil + noise * random.standard_normal(scene.shape, np.float32)).round().clip(0, 255)
    return cv2.imdecode(cv2.imencode(".jpg", pixels.astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 85])[1], 1)


def new_scenes(frames, fps=10, rotate=0):
    """Which frames start one."""
    split = Splitter({"": Cutter(InputSpec(32, 32), rotate)}, lazy=True)
    scenes = [None] + [split(frame, number / fps).frames[0].scene for number, frame in enumerate(frames)]
    return [number for number in range(len(scenes) - 1) if scenes[number] != scenes[number + 1]]


@pytest.mark.parametrize("light", LIGHTS)
def test_noise_and_compression_are_no_change(light):
    random = np.random.default_rng(0)
    assert new_scenes(filmed(SCENE, light, random) for _ in range(12)) == [0]


@given(st.sampled_from([*LIGHTS]), st.integers(0, 592), st.integers(0, 312), st.sampled_from([0, 90, 180, 270]))
def test_an_object_of_one_percent_is_a_change_anywhere_in_any_light(light, left, top, rotate):
    random, entered = np.random.default_rng(0), SCENE.copy()
    covered = entered[top : top + 48, left : left + 48]
    covered += 60 if covered.mean() < 128 else -60
    assert new_scenes([filmed(scene, light, random) for scene in (SCENE, entered)], rotate=rotate) == [0, 1]


def test_a_change_of_colour_alone_counts():
    lamps = [SCENE.astype(np.uint8) for _ in range(2)]
    lamps[0][100:148, 100:148], lamps[1][100:148, 100:148] = (200, 0, 0), (0, 102, 0)
    assert new_scenes(lamps) == [0, 1]


def test_a_slow_drift_adds_up():
    starts = new_scenes((SCENE * (1 - step / 200)).astype(np.uint8) for step in range(25))
    assert 1 < len(starts) < 6


@pytest.mark.parametrize(("fps", "every"), [(25, 75), (1, 31), (0.1, 6)])
def test_every_answer_is_computed_again_in_time(fps, every):
    frame = pictures(1)[0]
    assert new_scenes([frame] * (2 * every + 1), fps) == [0, every, 2 * every]


def test_the_daemon_reuses_a_still_region_beside_one_that_changes(daemon, tmp_path):
    still = pictures(1, seed=5)[0] // 2 * 2
    frames = [np.hstack([still + number % 2, moving]) for number, moving in enumerate(pictures(12))]
    regions = [{"name": "still", "roi": [0, 0, 0.5, 1]}, {"name": "moving", "roi": [0.5, 0, 0.5, 1]}]
    write_video(tmp_path / "a.avi", frames)
    sources = [{"uri": uri, "regions": regions} for uri in (tmp_path / "a.avi", write_images(tmp_path / "b", frames))]
    run = daemon({"sources": sources})
    assert run.finish() == 0
    for source in "ab":
        assert [each.reused for each in run.predictions(source)] == [False, False] + [True, False] * 11
