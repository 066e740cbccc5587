"""Pillow's resizing, which models are trained on, as matrix products, which take under half its time."""

from functools import lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from ottad.types import Pixels

_HALVES_UP = 1e-4
_BAND = 8  # output rows in one product, so that it reads few input rows and stays on one thread


class Axis(NamedTuple):
    """`size` pixels are made from the stretch between `start` and `end`."""

    start: float
    end: float
    size: int


def resample(pixels: Pixels, down: Axis, across: Axis, interpolation: str) -> Pixels:
    """Each pass rounds, so their order is Pillow's too."""
    fewer_rows, fewer_columns = pixels.shape[0] - down.size, pixels.shape[1] - across.size
    if fewer_rows > max(0, 2 * fewer_columns):
        short = _resample_rows(pixels, down, interpolation)
        return np.asarray(cv2.transpose(_resample_rows(cv2.transpose(short), across, interpolation)))
    narrow = _resample_rows(cv2.transpose(pixels), across, interpolation)
    return _resample_rows(cv2.transpose(narrow), down, interpolation)


def _resample_rows(pixels: Any, axis: Axis, interpolation: str) -> Any:
    rows = pixels.reshape(len(pixels), -1)
    made = np.empty((axis.size, rows.shape[1]), np.float32)
    for band, read, weights in _bands(len(rows), axis, interpolation):
        np.matmul(weights, rows[read].astype(np.float32), out=made[band])
    return cv2.addWeighted(made, 1, made, 0, _HALVES_UP, dtype=cv2.CV_8U).reshape(axis.size, -1, 3)  # rounds, clips


@lru_cache(512)
def _bands(side: int, axis: Axis, interpolation: str) -> list[tuple[slice, slice, Any]]:
    """Resizing an identity matrix gives the weights."""
    kind = Image.Resampling.__members__.get(interpolation.upper(), Image.Resampling.BILINEAR)
    identity = Image.fromarray(np.eye(side, dtype=np.float32))
    weights = np.asarray(identity.resize((side, axis.size), kind, (0, axis.start, side, axis.end)))
    bands = []
    for first in range(0, axis.size, _BAND):
        band = slice(first, first + _BAND)
        used = np.flatnonzero(weights[band].any(0))
        read = slice(used[0], used[-1] + 1)
        bands.append((band, read, weights[band, read].copy()))
    return bands
