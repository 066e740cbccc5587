"""Alarms over probes: frames that both the adapted and the frozen model have answered.

A fixed camera and a collapsed model both give one confident class for minutes. Only the frozen
model's answer to the same frames tells them apart, so every detector rests on it.
"""

import math
from collections import Counter, deque
from dataclasses import dataclass

SETTLING_PROBES = 3
"""This many probes in a row are enough to raise the suspicion of a collapse."""
_LONE_SHARE, _MOST_FROZEN_SHARE = 0.85, 0.3  # of probes that get one answer, from the adapted and the frozen model


@dataclass(frozen=True)
class Probe:
    adapted: int
    frozen: int
    frozen_score: float
    support: float = 0.0  # the frozen model's score for the adapted answer


def sure_score(classes: int) -> float:
    """The top probability from which a model's answer is taken as right more often than not."""
    return 0.6 + 0.6 / max(classes, 2)


class Overturns:
    """Page's CUSUM on how often the frozen model's sure answers are overturned.

    A frozen model that is seldom sure is in trouble itself, and is then more often wrong when it is sure.
    So the rate that counts as healthy runs from 3% to 45% as its share of sure answers falls.
    """

    _SUSPICION, _DISTRUST, _ALARM = 1.2, 3.0, 6.5  # log odds that the method does harm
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

    @property
    def distrustful(self) -> bool:
        return self.level > self._DISTRUST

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
    """The adapted model gives one answer to many frames that the frozen model tells apart."""

    _LONE_WINDOW, _WINDOW = 16, 32
    _DISTRUST, _ALARM = 0.25, 0.4  # how much more of the window its commonest answer fills than the frozen model's

    def __init__(self) -> None:
        self._recent: deque[Probe] = deque(maxlen=self._WINDOW)
        self.suspicious = self.distrustful = False

    def observe(self, probe: Probe) -> str | None:
        self._recent.append(probe)
        recent = list(self._recent)
        answer, count = Counter(probe.adapted for probe in recent).most_common(1)[0]
        excess = (count - max(Counter(probe.frozen for probe in recent).values())) / self._WINDOW
        self.distrustful = excess >= self._DISTRUST
        self.suspicious = self.distrustful or _is_lone(recent, SETTLING_PROBES)
        if excess >= self._ALARM or _is_lone(recent, self._LONE_WINDOW):
            return f"collapse: the adapted model answers class {answer} to frames that the frozen model tells apart"
        return None


def _is_lone(recent: list[Probe], window: int) -> bool:
    probes = recent[-window:]
    answer, count = Counter(probe.adapted for probe in probes).most_common(1)[0]
    frozen = Counter(probe.frozen for probe in probes)
    return count >= _LONE_SHARE * window and frozen[answer] <= _MOST_FROZEN_SHARE * window and len(frozen) > 1
