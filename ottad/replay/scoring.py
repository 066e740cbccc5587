"""Counting each answer beside the frozen model's, and writing it down."""

import csv
from array import array
from collections import defaultdict
from statistics import fmean
from typing import Any, NamedTuple, TextIO

from ottad.backends.backbone import Backbone
from ottad.engine.answers import Answers, Note
from ottad.replay import scores
from ottad.replay.pacing import Cue
from ottad.types import Frame

FrozenAnswers = dict[int, "array[int]"]
"""The frozen model's top class for each part of the data and each place there, or -1 where it isn't known yet."""

_FROZEN_BATCH = 16
_PLACE_COLUMNS = ["frame", "loop", "domain", "label", "top1", "score", "source_top1"]
_NOTE_COLUMNS = ["model_version", "health", "correction", "reliable", "reused", "region"]


class _Answered(NamedTuple):
    frame: Frame
    cue: Cue
    note: Note
    top: int
    score: float


class Scoring:
    """Answers wait here until there are enough for the frozen model to take in one batch."""

    def __init__(self, model: Backbone, frozen: FrozenAnswers, predictions: TextIO | None) -> None:
        self._model, self._frozen = model, frozen
        self._rows = csv.writer(predictions) if predictions else None
        if self._rows:
            self._rows.writerow(_PLACE_COLUMNS + _NOTE_COLUMNS)
        self._waiting: list[_Answered] = []
        self._domains: dict[tuple[int, str], scores.Tally] = defaultdict(scores.Tally)
        self._classes: dict[int, scores.Tally] = defaultdict(scores.Tally)
        self._reliable, self._timeline = scores.Tally(), scores.Timeline()
        self.frames = self._reused = 0

    def add(self, frames: list[Frame], cues: list[Cue], answers: Answers, *, by_frozen_model: bool) -> None:
        best, tops = (column.tolist() for column in self._model.scores(answers.logits).max(1))
        for answered in map(_Answered, frames, cues, answers.notes, tops, best):
            part, place = answered.cue.truth.identity
            known = self._frozen.setdefault(part, array("i"))
            known.extend([-1] * (place + 1 - len(known)))
            if by_frozen_model and not answered.note.reused:
                known[place] = answered.top
            self._waiting.append(answered)
        self.frames += len(frames)
        if len(self._waiting) >= _FROZEN_BATCH:
            self._flush()

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if unknown := [each for each in waiting if self._frozen_top(each) < 0]:
            logits = self._model(self._model.to_images([each.frame.pixels for each in unknown])).logits
            for each, top in zip(unknown, logits.argmax(1).tolist(), strict=True):
                part, place = each.cue.truth.identity
                self._frozen[part][place] = top
        for each in waiting:
            self._count(each, self._frozen_top(each))

    def _frozen_top(self, answered: _Answered) -> int:
        part, place = answered.cue.truth.identity
        return self._frozen[part][place]

    def _count(self, answered: _Answered, frozen_top: int) -> None:
        frame, ((label, domain, _), loop, _), note, top, score = answered
        tallies = [self._domains[loop, domain], self._timeline.current()]
        tallies += [self._classes[label]] if label is not None else []
        tallies += [self._reliable] if note.doubt is None else []
        for tally in tallies:
            tally.add(label, top, frozen_top)
        self._reused += note.reused
        if self._rows:
            place = [frame.index, loop, _as_text(domain), label, top, round(score, 6), frozen_top]
            flags = [int(note.doubt is None), int(note.reused)]
            self._rows.writerow([*place, note.version, note.health, note.correction, *flags, _as_text(frame.region)])

    def fields(self, name: str) -> dict[str, Any]:
        """Those of a `Result` that are about the answers."""
        self._flush()
        loops: dict[int, scores.Tally] = defaultdict(scores.Tally)
        for (loop, _), tally in self._domains.items():
            loops[loop] += tally
        domains = [scores.DomainScore(**t.fields(domain), loop=loop) for (loop, domain), t in self._domains.items()]
        errors = [domain.error for domain in domains if domain.error is not None]
        classes = [tally.as_class(self._model.aliases[label][0]) for label, tally in sorted(self._classes.items())]
        return {
            **sum(loops.values(), scores.Tally()).fields(name),
            "mean_error": fmean(errors) if errors else None,
            "classes": classes,
            "balanced_accuracy": fmean(each.recall for each in classes) if classes else None,
            "source_balanced_accuracy": fmean(each.source_recall for each in classes) if classes else None,
            "reliable_share": 100 * self._reliable.frames / self.frames,
            "reliable_accuracy": self._reliable.fields("")["accuracy"],
            "reused_share": 100 * self._reused / self.frames,
            "domains": domains,
            "loops": [scores.Score(**tally.fields(f"loop {loop + 1}")) for loop, tally in loops.items()],
            "timeline": [scores.Score(**tally.fields("")) for tally in self._timeline.spans],
        }


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
