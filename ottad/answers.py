"""What the engine says about a batch."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Note(NamedTuple):
    """All that is said of one frame but its scores."""

    health: str
    version: int = 0
    correction: str | None = None
    proved: bool | None = None  # whether what answered passed on held-back frames; None if it wasn't examined
    reused: bool = False
    doubt: str | None = None  # why the answer is unreliable


@dataclass
class Answers:
    logits: Tensor  # (B, classes) on the CPU, always finite
    notes: list[Note]
    last_seen: Tensor  # the batch's last frame, as the network saw it
    rollback: str | None = None
