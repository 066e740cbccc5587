"""Cameras on this machine, through OpenCV."""

import os
import sys
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np

from ottad.stream.images import BadMediaError, check_size
from ottad.stream.opening import Opening, Picture
from ottad.types import Pixels


def pictures_of_device(opening: Opening) -> Iterator[Picture | None]:
    """However it ends, the device is released: Jetson's camera service stays stuck if it isn't."""
    video = _open(opening.uri)

    def pixels() -> Pixels | None:
        retrieved, bgr = video.retrieve()
        return np.asarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), np.uint8) if retrieved else None

    try:
        if not video.isOpened():
            raise BadMediaError("no such camera, or it is in use, or access is refused")
        _ask(video, opening)
        while video.grab():
            yield Picture(0.0, pixels)
    finally:
        video.release()


def _open(uri: str) -> cv2.VideoCapture:
    if uri.startswith("gstreamer:"):
        if not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
            raise BadMediaError("this OpenCV was built without GStreamer")
        return cv2.VideoCapture(uri.removeprefix("gstreamer:"), cv2.CAP_GSTREAMER)
    device: Any = int(uri) if uri.isdecimal() else os.path.realpath(uri)
    return cv2.VideoCapture(device, cv2.CAP_V4L2 if sys.platform == "linux" else cv2.CAP_ANY)


def _ask(video: cv2.VideoCapture, opening: Opening) -> None:
    """The format comes first, since it limits the sizes, and they the rates. A driver gives the nearest that it has."""
    if opening.format:
        video.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*opening.format.ljust(4)))
    if opening.size:
        video.set(cv2.CAP_PROP_FRAME_WIDTH, opening.size[0])
        video.set(cv2.CAP_PROP_FRAME_HEIGHT, opening.size[1])
    if opening.fps:
        video.set(cv2.CAP_PROP_FPS, opening.fps)
    size = int(video.get(cv2.CAP_PROP_FRAME_WIDTH)), int(video.get(cv2.CAP_PROP_FRAME_HEIGHT))
    check_size(*size)
    if opening.size and size != tuple(opening.size):
        raise BadMediaError(f"the camera doesn't have that `size`; its nearest is [{size[0]}, {size[1]}]")
