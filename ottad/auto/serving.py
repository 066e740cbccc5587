"""Answering a batch with the weights that each of its frames needs."""

import torch
from torch import Tensor

from ottad.adapt.adapter import Output
from ottad.auto.repertoire import Choice, Repertoire
from ottad.model.backbone import Backbone, Pass

_FROZEN_VOTE = 1 / 3
_CLOSE_CALL = _FROZEN_VOTE / (1 - _FROZEN_VOTE)  # a wider lead can't be overturned
_MOST_CLOSE_SHARE, _SHARE_FRAMES = 0.3, 48


class Serving:
    """One batch. `passes` are all that it may spend; those left after one for each frame buy second looks."""

    def __init__(self, model: Backbone, repertoire: Repertoire, x: Tensor, choices: list[Choice]) -> None:
        self._model, self._repertoire, self._x, self._choices = model, repertoire, x, choices
        self._logits = x.new_empty(len(x), model.classes)
        self._seen = x
        self.frozen_rows = [row for row, choice in enumerate(choices) if choice.weights is None]
        self.frozen: Pass | None = None

    def answer(self, passes: float, version: int) -> Output:
        everyone = range(len(self._x))
        spare = int(min(max(passes - len(self._x), 0), len(self._x)))
        rows = [row for row in everyone if row not in self.frozen_rows]
        if self._repertoire.covered.all():
            self._ask_frozen()
            self._ask_rehearsed(rows)
            self._settle_close_calls(rows, spare)
        else:
            self.frozen_rows = list(everyone)
            self._ask_frozen()
            rows = self._open_to_review(rows)[:spare]
            self._ask_rehearsed(rows)
        proved = [each.proved if row in rows or not each.weights else None for row, each in enumerate(self._choices)]
        return Output(
            self._logits,
            self._seen,
            corrections=["level" if row in rows else None for row in everyone],
            frozen=not rows,
            versions=[version if row in rows else 0 for row in everyone],
            proved=proved,
        )

    def _ask_frozen(self) -> None:
        if self.frozen_rows:
            self.frozen = self._model(self._x[self.frozen_rows])
            self._logits[self.frozen_rows] = self.frozen.logits

    def _ask_rehearsed(self, rows: list[int]) -> None:
        if not rows:
            return
        self._seen = self._x.clone()
        self._seen[rows] = self._repertoire.normal.level(self._x[rows])
        for weights in {id(self._choices[row].weights): self._choices[row].weights for row in rows}.values():
            group = [row for row in rows if self._choices[row].weights is weights]
            self._logits[group] = self._model(self._seen[group], weights).logits

    def _settle_close_calls(self, rows: list[int], most: int) -> None:
        """The frozen model votes on them, the closest first: it is often right where rehearsal has blurred a class.

        Where close calls are common, the scene is hard, and it would do worse still.
        """
        best, second = self._logits.softmax(1).topk(2).values.T
        leads, repertoire = (best - second).tolist(), self._repertoire
        for row in rows:
            repertoire.close_share += ((leads[row] < _CLOSE_CALL) - repertoire.close_share) / _SHARE_FRAMES
        close = [row for row in rows if leads[row] < _CLOSE_CALL and self._choices[row].frozen_votes]
        close = sorted(close, key=leads.__getitem__)[:most]
        if close and repertoire.close_share < _MOST_CLOSE_SHARE:
            votes = self._model(self._x[close]).logits.softmax(1)
            self._logits[close] = torch.lerp(self._logits[close].softmax(1), votes, _FROZEN_VOTE).add_(1e-12).log_()

    def _open_to_review(self, rows: list[int]) -> list[int]:
        """Rehearsed weights never saw some class, so the frozen model's word on it stands. Least sure first."""
        scores, labels = (column.tolist() for column in self._logits.softmax(1).max(1))
        return sorted((row for row in rows if self._repertoire.covered[labels[row]]), key=scores.__getitem__)
