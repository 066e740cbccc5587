"""A drawn gate, as a fixed camera would see it through day and night."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ottad.types import Pixels

CLASSES = ("closed", "open", "van")
SPELL_FRAMES = 12
_WIDTH, _HEIGHT, _HORIZON = 320, 240, 100
_NIGHT_LIGHT = np.array([0.06, 0.065, 0.085], np.float32)
_SENSOR_NOISE = 2.0


@cache
def _yard() -> Any:
    random = np.random.default_rng(0)
    sky = np.linspace((110, 160, 220), (200, 215, 230), _HORIZON)
    grass = np.linspace((105, 135, 75), (70, 105, 50), _HEIGHT - _HORIZON)
    yard = np.vstack([sky, grass]).astype(np.float32)[:, None].repeat(_WIDTH, 1)
    cv2.fillPoly(yard, [np.array([(140, _HORIZON), (180, _HORIZON), (290, _HEIGHT), (30, _HEIGHT)])], (135, 130, 125))
    for x in random.choice([*range(100), *range(220, _WIDTH)], 14).tolist():
        cv2.circle(yard, (x, 95), int(random.integers(14, 30)), random.normal((50, 90, 45), 9).tolist(), -1)
    for left in (0, 235):
        cv2.rectangle(yard, (left, 125), (left + 85, 190), (160, 105, 85), -1)
    grain = cv2.resize(random.normal(0, 8, (_HEIGHT // 3, _WIDTH // 3, 1)), (_WIDTH, _HEIGHT))
    return yard + grain[..., None].astype(np.float32)


def _draw(label: str, random: np.random.Generator) -> Any:
    picture, slide = _yard().copy(), int(random.integers(4) if label == "closed" else random.integers(115, 140))
    for x in range(88 + slide, 235, 12):
        cv2.line(picture, (x, 128), (x, 188), (55, 55, 60), 3)
    for y in (135, 180):
        cv2.line(picture, (86 + slide, y), (235, y), (55, 55, 60), 3)
    if label == "van":
        x, y = random.integers((105, 115), (135, 140)).tolist()
        cv2.rectangle(picture, (x, y), (x + 80, y + 70), random.uniform(150, 240, 3).tolist(), -1)
        cv2.rectangle(picture, (x + 8, y + 8), (x + 72, y + 32), (50, 65, 80), -1)
        for wheel in (x + 4, x + 62):
            cv2.rectangle(picture, (wheel, y + 68), (wheel + 14, y + 82), (25, 25, 25), -1)
    return picture * random.uniform(0.9, 1.1)


def film(count: int, darkness: Any = 0.0, seed: int = 0) -> Iterator[tuple[Pixels, str]]:
    """Frames and their classes, each for a spell. `darkness` runs from 0 to 1, and may differ for each frame."""
    random = np.random.default_rng(seed)
    for number, dark in enumerate(np.broadcast_to(darkness, count).tolist()):
        label = CLASSES[number // SPELL_FRAMES % len(CLASSES)]
        picture = _draw(label, random) * _NIGHT_LIGHT**dark
        picture += _SENSOR_NOISE * random.standard_normal(picture.shape, np.float32)
        yield picture.round().clip(0, 255).astype(np.uint8), label


def write_class_folders(parent: Path, count: int) -> None:
    """By day."""
    for number, (frame, label) in enumerate(film(count, seed=1)):
        (parent / label).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(parent / label / f"{number}.jpg"), frame[..., ::-1])
