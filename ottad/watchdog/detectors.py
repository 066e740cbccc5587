"""Alarms over probes: frames that both the adapted and the frozen model have answered.

A fixed camera and a collapsed model both give one confident class for minutes. Only the frozen
model's answer to the same frames tells them apart, so both detectors rest on it.
"""

import math
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass

SETTLING_PROBES = 3
"""This many probes in a row are enough to raise the suspicion of a collapse."""
_LONE_SHARE, _MOST_FROZEN_SHARE = 0.85, 0.3  # of probes that get one answer, from the adapted and the frozen model


@dataclass(frozen=True)
class Probe:
    adapted: int
    frozen: int
    frozen_score: float


def sure_score(classes: int) -> float:
    """The top probability from which a model's answer is taken as right more often than not."""
    return 0.6 + 0.6 / max(classes, 2)


class Overturns:
    """Page's CUSUM on how often the frozen model's sure answers are overturned.

    A frozen model that is seldom sure is in trouble itself, and is then more often wrong when it is sure.
    So the rate that counts as healthy runs from 3% to 45% as its share of sure answers falls.
    """

    _SUSPICION, _ALARM = 1.2, 6.5  # log odds that the method does harm
    _LEAST_HEALTHY, _HEALTHY_RANGE = 0.03, 0.42
    _HARM_MARGIN, _HARM_FACTOR = 0.25, 1.5  # a harmful rate is this far above the healthy one
    _FIRST_SURE_SHARE, _SHARE_PACE = 0.6, 0.07
    _REPEAT_WEIGHT = 0.25  # the same two answers again are probably the same scene again

    def __init__(self, classes: int) -> None:
        self._sure_score = sure_score(classes)
        self._sure_share = self._FIRST_SURE_SHARE
        self._recent: deque[tuple[int, int]] = deque(maxlen=4)
        self.level = 0.0

    @property
    def suspicious(self) -> bool:
        return self.level > self._SUSPICION

    def observe(self, probe: Probe) -> str | None:
        sure = probe.frozen_score >= self._sure_score
        self._sure_share += self._SHARE_PACE * (sure - self._sure_share)
        if sure:
            healthy = self._LEAST_HEALTHY + self._HEALTHY_RANGE * (1 - self._sure_share) ** 2
            harmful = self._HARM_MARGIN + self._HARM_FACTOR * healthy
            odds = (1 - harmful) / (1 - healthy) if probe.adapted == probe.frozen else harmful / healthy
            repeated = odds > 1 and (probe.adapted, probe.frozen) in self._recent
            self.level = max(0.0, self.level + math.log(odds) * (self._REPEAT_WEIGHT if repeated else 1))
            self._recent.append((probe.adapted, probe.frozen))
        if self.level >= self._ALARM:
            return "drift: the adapted model keeps overturning answers that the frozen model is sure of"
        return None


class Collapse:
    """The adapted model gives nearly one answer to frames that the frozen model tells apart."""

    _WINDOW = 16

    def __init__(self) -> None:
        self._recent: deque[Probe] = deque(maxlen=self._WINDOW)
        self.suspicious = False

    def observe(self, probe: Probe) -> str | None:
        self._recent.append(probe)
        latest = list(self._recent)[-SETTLING_PROBES:]
        self.suspicious = len(latest) == SETTLING_PROBES and _lone_answer(latest) is not None
        if len(self._recent) == self._WINDOW and (answer := _lone_answer(self._recent)) is not None:
            return f"collapse: the adapted model answers class {answer} to frames that the frozen model tells apart"
        return None


def _lone_answer(probes: Collection[Probe]) -> int | None:
    answer, count = Counter(probe.adapted for probe in probes).most_common(1)[0]
    frozen = Counter(probe.frozen for probe in probes)
    alone = count >= _LONE_SHARE * len(probes) and frozen[answer] <= _MOST_FROZEN_SHARE * len(probes)
    return answer if alone and len(frozen) > 1 else None
