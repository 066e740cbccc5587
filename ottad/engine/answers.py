"""What the engine says about a batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ottad.adapt.adapter import Output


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
    logits: Tensor  # (B, classes) on the CPU, and finite once the engine returns them
    notes: list[Note]
    last_seen: Tensor | None = None  # the last frame that reached the method, as the network saw it
    rollback: str | None = None

    @classmethod
    def pending(cls, health: Sequence[str], classes: int) -> "Answers":
        return cls(torch.full((len(health), classes), math.nan), [*map(Note, health)])

    def unanswered(self) -> list[int]:
        return np.flatnonzero(~np.isfinite(self.logits.numpy()).all(1)).tolist()

    def fill_from_method(self, rows: list[int], logits: Tensor, output: Output, updates: int) -> None:
        self.logits.numpy()[rows] = logits.numpy()
        for place, row in enumerate(rows):
            self.notes[row] = Note(
                "ok",
                version=output.versions[place] if output.versions else updates * (output.learned and not output.frozen),
                correction=output.corrections[place] if output.corrections else None,
                proved=output.proved[place] if output.proved else None,
            )

    def fill_from_source(self, rows: list[int], logits: Tensor) -> None:
        for row, values in zip(rows, logits, strict=True):
            valid = bool(values.isfinite().all())
            self.logits[row] = values if valid else 0
            self.notes[row] = Note(self.notes[row].health if valid else "invalid")

    def mark(self, watchdog_state: str) -> None:
        """Give each frame the health that is published. A healthy one carries the watchdog's state."""
        names = {"ok": watchdog_state, "hung": "frozen"}
        self.notes = [note._replace(health=names.get(note.health, note.health)) for note in self.notes]
