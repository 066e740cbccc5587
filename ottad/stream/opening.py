"""What it takes to open a video or camera, and what comes out of one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ottad.types import Pixels

RELEASE_S = 1.0
"""How long a decoder has to release its device, before it is killed."""
SLOW_START_S = 20.0
"""How long a stream that is sending may take to show its first picture. Keyframes can be this far apart."""


@dataclass(frozen=True)
class Opening:
    uri: str  # with its password
    timeout_s: float = 5.0
    certificate: str | None = None
    size: tuple[int, int] | None = None  # this and the rest are asked of a device
    fps: float | None = None
    format: str | None = None


class Picture(NamedTuple):
    """Its colours are converted only if it is wanted."""

    time_s: float  # in a file
    pixels: Callable[[], Pixels | None]  # None if it is damaged
