"""Decides what to rehearse while the stream runs, and does it piece by piece in spare budget."""

from collections import deque
from collections.abc import Sequence
from itertools import compress
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ottad.auto.bank import Bank
from ottad.auto.gathering import Gathering
from ottad.auto.matching import Match
from ottad.auto.rehearsal import Rehearsal, Work, better
from ottad.auto.repertoire import NEAR, Condition, Repertoire
from ottad.backends.backbone import Backbone
from ottad.model.network import Weights
from ottad.types import Pixels

Task = Literal["waiting", "rehearsing good frames", "examining a new condition", "rehearsing a condition"]

PIECE = 4
SAMPLE_FRAMES = 8
_BATCH = 8
_GENERAL_STEPS, _GENERAL_ROUNDS = 80, 4
_MATCHED_STEPS, _MATCHED_ROUNDS = 16, 12
_MATCHED_SHARE = 0.75  # the rest is random, so that the weights suit the condition's neighbours too
_REVIEW_FRAMES = 32  # gathered between looks at whether there is more to rehearse


class Coach:
    """Nothing here is saved: a task cut short starts again, and pictures stay off the disk."""

    def __init__(self, model: Backbone, repertoire: Repertoire, bank: Bank | None, seed: int) -> None:
        self._model, self._repertoire, self.bank = model, repertoire, bank
        self.gathering = None if bank else Gathering()
        self.task: Task = "waiting"
        self.adoptions = 0
        self._random = np.random.default_rng(seed)
        self._unusual: deque[tuple[Pixels, Tensor]] = deque(maxlen=2 * SAMPLE_FRAMES)
        self._work: Work[None] | None = None
        self._price = 0.0
        self._draft: Weights | None = None
        self._general_rounds = self._reviewed_at = self._most_classes = 0

    def watch(self, frames: Sequence[Pixels], looks: Tensor) -> None:
        """Keep a run of frames that look unlike any of the site's classes in good conditions."""
        for frame, look, normal in zip(frames, looks, self._repertoire.normal.holds(looks), strict=True):
            if not normal:
                self._unusual.append((frame.copy(), look))
            elif self._unusual:
                self._unusual.popleft()

    def spend(self, passes: float) -> None:
        if self._work is None:
            self._work, self._price = self._next_work(), 0
        while self._work is not None and self._price <= passes:
            passes -= self._price
            if (price := next(self._work, None)) is None:
                self._work, self.task = None, "waiting"
            else:
                self._price = price

    def _next_work(self) -> Work[None] | None:
        if self.bank and (sample := self._steady_sample()):
            (frames, look), to_images = sample, self._model.to_images
            condition = self._repertoire.recognise(look)
            if condition is None:
                self.task = "examining a new condition"
                return self._examine(self._rehearsal(self.bank), Match(to_images(frames), self.bank), look)
            if condition["marks"].min() < 1 and condition["rounds"] < _MATCHED_ROUNDS:
                self.task = "rehearsing a condition"
                return self._improve(self._rehearsal(self.bank), Match(to_images(frames), self.bank), condition)
        if bank := self._fresh_bank():
            self.task = "rehearsing good frames"
            return self._generalise(self._rehearsal(bank))
        return None

    def _rehearsal(self, bank: Bank) -> Rehearsal:
        return Rehearsal(self._model, bank, self._random, PIECE, _BATCH)

    def _steady_sample(self) -> tuple[list[Pixels], Tensor] | None:
        """Recent frames that share one unusual look, and that look."""
        if len(self._unusual) < SAMPLE_FRAMES:
            return None
        frames, looks = zip(*self._unusual, strict=True)
        look = torch.stack(looks[-SAMPLE_FRAMES:]).median(0).values
        steady = list(compress(frames, self._repertoire.normal.distances(looks, look) < NEAR))
        return (steady, look) if len(steady) >= SAMPLE_FRAMES else None

    def _fresh_bank(self) -> Bank | None:
        """The gathered frames, while rehearsal has more to gain from them: in its first rounds, or for a new class."""
        if self.gathering is None or self.gathering.seen < self._reviewed_at + _REVIEW_FRAMES:
            return None
        self._reviewed_at = self.gathering.seen
        if (bank := self.gathering.bank()) is None:
            return None
        known = self._repertoire.covered
        if self.bank is None and torch.equal(bank.covered, known):  # the weights are from before a restart
            self.bank, self._general_rounds = bank, _GENERAL_ROUNDS
        classes, most = int(bank.covered.sum()), max(self._most_classes, int(known.sum()))
        if classes > most:
            self._most_classes, self._general_rounds = classes, 0
        return bank if classes >= most and self._general_rounds < _GENERAL_ROUNDS else None

    def _generalise(self, rehearsal: Rehearsal) -> Work[None]:
        self._general_rounds += 1
        start = self._draft or self._repertoire.general
        weights = self._draft = yield from rehearsal.train(rehearsal.at_random, _GENERAL_STEPS, start)
        # Weights that lack a class can't answer alone, so they are no rival for those that have it.
        same_classes = torch.equal(rehearsal.bank.covered, self._repertoire.covered)
        rival = yield from rehearsal.examine(self._repertoire.general if same_classes else None, rehearsal.at_random)
        if (yield from rehearsal.prove(weights, rehearsal.at_random, rival)) is not None:
            self.bank = rehearsal.bank
            self._repertoire.adopt(weights, rehearsal.bank, gathered=True)
            self.adoptions += 1

    def _examine(self, rehearsal: Rehearsal, match: Match, look: Tensor) -> Work[None]:
        repertoire = self._repertoire
        general = yield from rehearsal.examine(repertoire.general, match)
        favoured = repertoire.favours_frozen(look)
        condition = repertoire.remember(look, general)
        condition["frozen"] = favoured
        if favoured or general.min() < 1:
            frozen = yield from rehearsal.examine(None, match)
            condition["frozen"] = not better(general, frozen) if favoured else better(frozen, general)
            condition["marks"] = frozen if condition["frozen"] else general

    def _improve(self, rehearsal: Rehearsal, match: Match, condition: Condition) -> Work[None]:
        def mostly_matched(x: Tensor, random: np.random.Generator) -> Tensor:
            return (match if random.uniform() < _MATCHED_SHARE else rehearsal.at_random)(x, random)

        start = condition["draft"] or self._repertoire.general
        weights = condition["draft"] = yield from rehearsal.train(mostly_matched, _MATCHED_STEPS, start)
        marks = yield from rehearsal.prove(weights, match, condition["marks"])
        condition["rounds"] += 1
        if marks is not None:
            condition["weights"], condition["frozen"], condition["marks"] = weights, False, marks
            self.adoptions += 1
