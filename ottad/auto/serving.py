"""Answering a batch with the weights that each of its frames needs."""

import torch
from torch import Tensor

from ottad.adapt.adapter import Output
from ottad.auto.repertoire import Choice, Repertoire
from ottad.auto.second_opinion import SecondOpinion
from ottad.backends.backbone import Backbone
from ottad.backends.eager import Pass

_SURE_SCORE = 0.9


def rows_of(x: Tensor, rows: list[int]) -> Tensor:
    """`rows` are in order, so all of them need no copy."""
    return x if len(rows) == len(x) else x[rows]


class Serving:
    """One batch. `passes` are all that it may spend; those left after one for each frame buy second looks."""

    def __init__(self, model: Backbone, repertoire: Repertoire, x: Tensor, looks: Tensor) -> None:
        self._model, self._repertoire, self._x, self._looks = model, repertoire, x, looks
        self._choices = repertoire.choose(looks)
        self._logits = torch.zeros(len(x), model.classes)  # on the CPU, so that each pass is read back once
        self._seen = x
        self.frozen_rows = [row for row, choice in enumerate(self._choices) if choice.weights is None]
        self.frozen: Pass | None = None

    def answer(self, second_opinion: SecondOpinion, passes: float, version: int) -> Output:
        everyone = range(len(self._x))
        spare = int(min(max(passes - len(self._x), 0), len(self._x)))
        rows = [row for row in everyone if row not in self.frozen_rows]
        if self._repertoire.covered.all():
            self._ask_frozen()
            referred = self._refer_unsure(spare)
            rows += referred
            self._ask_rehearsed(rows)
            second_opinion.revise(
                self._x, self._logits, rows, spare - len(referred), fixed_view=self._repertoire.fixed_view
            )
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
            self.frozen = self._model(rows_of(self._x, self.frozen_rows))
            self._logits.numpy()[self.frozen_rows] = self.frozen.logits.cpu().numpy()

    def _refer_unsure(self, most: int) -> list[int]:
        """Where the frozen model answers first, the rehearsed weights take what it is unsure of."""
        scores = self._logits.softmax(1).amax(1).tolist()
        rows = [row for row in self.frozen_rows if self._choices[row].otherwise and scores[row] < _SURE_SCORE][:most]
        for row in rows:
            self._choices[row] = Choice(self._choices[row].otherwise, proved=True)
        return rows

    def _ask_rehearsed(self, rows: list[int]) -> None:
        if not rows:
            return
        rows = sorted(rows)
        levelled = self._repertoire.normal.level(rows_of(self._x, rows), rows_of(self._looks, rows))
        self._seen = levelled if len(rows) == len(self._x) else self._x.index_put([torch.tensor(rows)], levelled)
        for weights in {id(self._choices[row].weights): self._choices[row].weights for row in rows}.values():
            group = [row for row in rows if self._choices[row].weights is weights]
            self._logits.numpy()[group] = self._model(rows_of(self._seen, group), weights).logits.cpu().numpy()

    def _open_to_review(self, rows: list[int]) -> list[int]:
        """Rehearsed weights never saw some class, so the frozen model's word on it stands. Least sure first."""
        scores, labels = (column.tolist() for column in self._logits.softmax(1).max(1))
        return sorted((row for row in rows if self._repertoire.covered[labels[row]]), key=scores.__getitem__)
