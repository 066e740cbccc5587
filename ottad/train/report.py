"""What training found out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

_SUSPECTS_SHOWN = 20


@dataclass(frozen=True)
class Report:
    classes: list[str]
    files: list[Path]
    labels: Any
    held_back: Any  # a mask
    scores: Any  # of each picture, before the held-back ones were learned from
    suspects: Any  # rows, the likeliest mistake first
    notes: list[str]

    def recall(self, label: int) -> float | None:
        rows = self.held_back & (self.labels == label)
        return float((self.scores[rows].argmax(1) == label).mean()) if rows.any() else None

    def __str__(self) -> str:
        rows = []
        for label, name in enumerate(self.classes):
            own, recall = self.labels == label, self.recall(label)
            rows.append([name, own.sum(), (own & self.held_back).sum(), "-" if recall is None else f"{recall:.0%}"])
        headers, sides = ["class", "pictures", "held back", "recall"], ["left", "right", "right", "right"]
        lines = [tabulate(rows, headers, colalign=sides, disable_numparse=True), "", *self.notes]
        if None in map(self.recall, range(len(self.classes))):
            lines.append("A class with no recall has only copies of one picture, so none could be held back.")
        lines.append("These may be in the wrong folder:" if len(self.suspects) else "No picture looks mislabelled.")
        for row in self.suspects[:_SUSPECTS_SHOWN]:
            others = np.where(np.arange(len(self.classes)) == self.labels[row], -1, self.scores[row])
            lines.append(f"  {self.files[row]} looks like {self.classes[others.argmax()]}")
        if len(self.suspects) > _SUSPECTS_SHOWN:
            lines.append(f"  and {len(self.suspects) - _SUSPECTS_SHOWN} more")
        return "\n".join(lines)
