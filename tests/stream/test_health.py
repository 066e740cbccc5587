import cv2
import numpy as np
import pytest
from skimage import data

from ottad.stream.health import HealthCheck

SIDE = 224


def health_of(frames):
    check = HealthCheck()
    grey_or_not = (np.dstack([frame] * 3) if frame.ndim == 2 else frame for frame in frames)
    return [check(frame.round().clip(0, 255).astype(np.uint8)) for frame in grey_or_not]


def filmed(scene, noise=2.0):
    random = np.random.default_rng(1)
    return [scene + random.normal(0, noise, scene.shape) for _ in range(3)]


def test_a_repeat_is_frozen_from_the_second_time():
    assert health_of([cv2.resize(data.chelsea(), (SIDE, SIDE))] * 4) == ["ok", "ok", "frozen", "frozen"]


@pytest.mark.parametrize(
    ("gain", "lift", "noise"), [(1, 0, 100), (0.05, 110, 1), (0.16, 0, 2), (0.04, 0, 0.5), (0.025, 0, 0.5)]
)
def test_a_scene_is_ok_however_faint(gain, lift, noise):
    assert health_of(filmed(cv2.resize(data.chelsea(), (SIDE, SIDE)) * gain + lift, noise)) == ["ok"] * 3


def texture(name):
    down, across = np.mgrid[:SIDE, :SIDE]
    stones = cv2.GaussianBlur(np.random.default_rng(0).normal(0, 1, (SIDE, SIDE)), (0, 0), 1)
    return {
        "brick": np.where((down % 8 < 2) | ((across + down // 8 * 8) % 16 < 2), 200.0, 90.0),
        "shutter": 120 + 50 * np.sin(down * np.pi / 4),
        "gravel": 120 + 140 * (stones - cv2.GaussianBlur(stones, (0, 0), 4)),
    }[name]


@pytest.mark.parametrize("name", ["brick", "shutter", "gravel"])
def test_a_texture_is_not_noise_by_day_by_night_or_on_the_move(name):
    scene = texture(name)
    moving = [np.roll(scene, (37 * step, 53 * step), (0, 1)) for step in range(3)]
    assert [health_of(frames) for frames in (filmed(scene), filmed(scene * 0.2, 1), moving)] == [["ok"] * 3] * 3


@pytest.mark.parametrize("quality", [100, 60])
@pytest.mark.parametrize(("level", "noise", "said"), [(2, 1.5, "black"), (40, 12, "noise"), (128, 70, "noise")])
def test_a_covered_lens_and_static_show_nothing(level, noise, said, quality):
    frames = [frame.clip(0, 255).astype(np.uint8) for frame in filmed(np.full((SIDE, SIDE), level), noise)]
    compressed = [
        cv2.imdecode(cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 0) for frame in frames
    ]
    assert health_of(compressed)[1:] == [said] * 2
