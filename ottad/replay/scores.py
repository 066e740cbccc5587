"""A replay's results, and the tallies that they are made from."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from tabulate import tabulate

_POINTS = 200
_LEAST_SPANS, _SMOOTH_FRAMES = 8, 64
_MOST_CLASSES_SHOWN = 32


class Score(BaseModel):
    """Percentages are of scored frames, and null where there are none."""

    name: str
    frames: int
    accuracy: float | None
    source_accuracy: float | None
    error: float | None
    source_error: float | None


class DomainScore(Score):
    loop: int


class ClassScore(BaseModel):
    name: str
    frames: int
    recall: float
    source_recall: float


class Rollback(BaseModel):
    frame: int
    reason: str


class Result(Score):
    model: str
    method: str
    protocol: str
    fps: float | None
    mean_batch: float
    dropped: int
    mean_error: float | None
    classes: list[ClassScore]
    balanced_accuracy: float | None
    source_balanced_accuracy: float | None
    reliable_share: float
    reliable_accuracy: float | None
    reused_share: float
    domains: list[DomainScore]
    loops: list[Score]
    timeline: list[Score]
    frames_per_s: float
    compute_ratio: float
    peak_compute_ratio: float | None
    gflops_per_frame: float
    updated_parameters: int
    peak_memory_mb: float
    updates: int
    rollbacks: int
    rollback_events: list[Rollback]


@dataclass
class Tally:
    frames: int = 0
    scored: int = 0
    right: int = 0
    source_right: int = 0

    def add(self, label: int | None, top: int, source_top: int) -> None:
        self.frames += 1
        self.scored += label is not None
        self.right += top == label
        self.source_right += source_top == label

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def fields(self, name: str) -> dict[str, Any]:
        counts = {
            "accuracy": self.right,
            "source_accuracy": self.source_right,
            "error": self.scored - self.right,
            "source_error": self.scored - self.source_right,
        }
        shares = {key: round(100 * count / self.scored, 4) if self.scored else None for key, count in counts.items()}
        return {"name": name, "frames": self.frames, **shares}

    def as_class(self, name: str) -> ClassScore:
        shares = self.fields(name)
        return ClassScore(
            name=name, frames=self.frames, recall=shares["accuracy"], source_recall=shares["source_accuracy"]
        )


class Timeline:
    """At most a fixed number of equal spans: neighbours merge as the stream grows."""

    def __init__(self) -> None:
        self.spans, self._width = [Tally()], 1

    def current(self) -> Tally:
        most = _POINTS if self._width >= _SMOOTH_FRAMES else 2 * _LEAST_SPANS
        if self.spans[-1].frames == self._width and len(self.spans) == most:
            self.spans = [a + b for a, b in zip(self.spans[::2], self.spans[1::2], strict=True)]
            self._width *= 2
        if self.spans[-1].frames == self._width:
            self.spans.append(Tally())
        return self.spans[-1]


def gain(score: Score) -> float | None:
    return None if score.accuracy is None or score.source_accuracy is None else score.accuracy - score.source_accuracy


def how_played(result: Result) -> str:
    batches = f"in batches of {result.mean_batch:.3g} on average"
    if result.protocol != "camera":
        return f"Played by the papers' protocol `{result.protocol}`, {batches}."
    rate = f" at {result.fps:g} frames a second" if result.fps else ""
    dropped = f" {result.dropped} frames were dropped, and aren't scored." if result.dropped else ""
    return f"Played as a camera{rate}, {batches}.{dropped}"


def table(result: Result) -> str:
    several = len(result.loops) > 1
    scores = [*(result.loops if several else result.domains if len(result.domains) > 1 else []), result]
    names = [score.name for score in scores[:-1]] + ["all"]
    rows = [
        [name, s.frames, s.source_accuracy, s.accuracy, gain(s), s.error] for name, s in zip(names, scores, strict=True)
    ]
    headers = ["", "frames", "frozen %", f"{result.method} %", "gain", "error %"]
    return (
        f"{how_played(result)}\n\n"
        + tabulate(rows, headers, floatfmt=["", "", ".1f", ".1f", "+.1f", ".1f"], missingval="-", disable_numparse=[0])
        + _recalls(result)
        + f"\n\n{result.reliable_share:.1f}% of answers reliable, {result.reused_share:.1f}% reused\n"
        f"{result.frames_per_s:.1f} frames/s, {result.gflops_per_frame:.2f} GFLOPs a frame "
        f"({result.compute_ratio:.2f} times inference), peak {result.peak_memory_mb:.0f} MB\n"
        f"{result.updates} updates of {result.updated_parameters:,} parameters, {result.rollbacks} rollbacks"
    )


def _recalls(result: Result) -> str:
    """A constant answer can look like a gain, until each class is shown."""
    if not 0 < len(result.classes) <= _MOST_CLASSES_SHOWN:
        return ""
    rows = [[c.name, c.frames, c.source_recall, c.recall, c.recall - c.source_recall] for c in result.classes]
    frozen, ours = result.source_balanced_accuracy or 0, result.balanced_accuracy or 0
    rows.append(["(balanced)", None, frozen, ours, ours - frozen])
    headers = ["recall", "frames", "frozen %", f"{result.method} %", "gain"]
    return "\n\n" + tabulate(rows, headers, floatfmt=["", "", ".1f", ".1f", "+.1f"], disable_numparse=[0])


def comparison(results: list[Result]) -> str:
    rows = [
        [r.name, r.protocol, r.source_accuracy, r.accuracy, gain(r), r.compute_ratio, r.frames_per_s, r.rollbacks]
        for r in results
    ]
    headers = ["run", "played as", "frozen %", "accuracy %", "gain", "cost", "frames/s", "rollbacks"]
    return tabulate(rows, headers, "github", floatfmt=["", "", ".1f", ".1f", "+.1f", ".2f", ".1f"], missingval="-")
