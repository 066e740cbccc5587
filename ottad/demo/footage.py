"""Footage made from still pictures."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ottad.types import Pixels

SIDE = 256
SHOT_FRAMES = 8


def patterns(count: int, seed: int = 0) -> list[Pixels]:
    """Stand-ins for photos, with detail at every scale."""
    random = np.random.default_rng(seed)

    def layer(cells: int) -> Any:
        return cv2.resize(random.normal(0, 30, (cells, 2 * cells, 3)), (2 * SIDE, SIDE), interpolation=cv2.INTER_CUBIC)

    return [np.clip(128 + sum(map(layer, (2, 6, 18, 54))), 0, 255).astype(np.uint8) for _ in range(count)]


def shots(photos: list[Pixels], count: int, seed: int = 0) -> Iterator[Pixels]:
    """`count` slow pans, each over a different part of one of the photos."""
    random = np.random.default_rng(seed)
    for shot in range(count):
        photo = photos[shot % len(photos)][:, :: random.choice([-1, 1])]
        height, width = photo.shape[:2]
        side = int(height * random.uniform(0.8, 1.0))
        top, left = random.integers(0, height - side + 1), (width - side) // 2 + random.integers(-40, 20)
        for step in range(SHOT_FRAMES):
            window = photo[top : top + side, left + 2 * step : left + 2 * step + side]
            yield np.asarray(cv2.resize(window, (SIDE, SIDE), interpolation=cv2.INTER_AREA), np.uint8)


def foggy(frames: Iterable[Pixels], seed: int = 0) -> Iterator[Pixels]:
    """Patchy fog that drifts."""
    random = np.random.default_rng(seed)
    size = (4 * SIDE, SIDE)
    bank: Any = sum(
        cv2.resize(random.random((cells, 4 * cells)), size, interpolation=cv2.INTER_CUBIC) / cells
        for cells in (3, 6, 12, 24, 48)
    )
    bank = 0.15 + 0.85 * (bank - np.min(bank)) / np.ptp(bank)
    for number, frame in enumerate(frames):
        left = abs(3 * number % (6 * SIDE) - 3 * SIDE)  # to and fro
        veil = bank[:, left : left + SIDE, None]
        yield (0.28 * frame + 0.72 * 255 * veil).astype(np.uint8)


def write_video(path: Path, frames: Iterable[Pixels], fps: float = 12.0) -> None:
    writer = None
    for frame in frames:
        writer = writer or cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"FFV1"), fps, frame.shape[1::-1])
        writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
    if writer:
        writer.release()
