"""Whether an answer should be acted on, and if not, why."""

from collections import Counter, deque
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ottad.types import BLIND, FEW_CLASSES, Light

_WINDOW = 64
_LEAST_CERTAINTY, _LEAST_CERTAINTY_OF_MANY = 0.15, 0.5
_SHORTFALLS, _BARS = (0.15, 0.25), (0.5, 0.97)  # as shares of the window's best certainty
_LASTING = 24  # frames
_SIGHTINGS = 3  # of each of two classes, to show that poor frames can still be told apart


class Evidence(NamedTuple):
    health: str
    top: int
    score: float
    light: Light  # good if it is normal for the site
    proved: bool | None  # whether what answered passed on held-back frames; None if it wasn't examined


class Reliability:
    """For one source. A score alone is no guide: a model that night has blinded is sure of one class."""

    def __init__(self, classes: int) -> None:
        self._classes = classes
        self._certainties: deque[float] = deque(maxlen=_WINDOW)
        self._seen_when_poor: Counter[int] = Counter()
        self._good_run = 0
        self._poor_run = _LASTING  # a start in fog is not taken for normal
        self._last: Evidence | None = None

    def doubt(self, evidence: Evidence) -> str | None:
        self._last = evidence
        return BLIND.get(evidence.health) or self._doubt_picture(evidence)

    def doubt_again(self, health: str) -> str | None:
        """A reused answer counts like a computed one, or the window would hold only frames in which things move."""
        return self.doubt(self._last._replace(health=health)) if self._last else None

    def _doubt_picture(self, evidence: Evidence) -> str | None:
        sure = self._sure(evidence.score)
        stuck = self._stuck(evidence, sure=sure)
        if evidence.proved is False:
            return "under these conditions, the model gets too many known frames wrong"
        if stuck:
            return "frames are dark, flat or noisy, and the model gives them all one answer"
        return None if sure else "the model is unsure"

    def _sure(self, score: float) -> bool:
        """With few classes, the more answers fall short of the model's best, the less a good score is worth."""
        chance = 1 / max(self._classes, 2)
        certainty = (score - chance) / (1 - chance)
        self._certainties.append(certainty)
        if self._classes > FEW_CLASSES:
            return certainty >= _LEAST_CERTAINTY_OF_MANY
        if certainty < _LEAST_CERTAINTY:
            return False
        best = max(self._certainties)
        shortfall = 1 - fmean(self._certainties) / best
        return certainty >= best * float(np.interp(shortfall, _SHORTFALLS, _BARS))

    def _stuck(self, evidence: Evidence, *, sure: bool) -> bool:
        """Some classes look flat in good light, such as bare asphalt, so that counts only when it lasts."""
        good = evidence.light == "good"
        self._good_run, self._poor_run = (self._good_run + 1, 0) if good else (0, self._poor_run + 1)
        if self._good_run > _WINDOW:
            self._seen_when_poor.clear()
        if sure and not good:
            self._seen_when_poor[evidence.top] += 1
        suspect = evidence.light == "dark" or self._poor_run > _LASTING
        return suspect and sum(count >= _SIGHTINGS for count in self._seen_when_poor.values()) < 2
