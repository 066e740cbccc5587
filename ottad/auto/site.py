"""Which classes a site sees, and the corrections to the output that follow from it."""

from typing import Literal

import torch
from torch import Tensor

from ottad.adapt.memory import Fifo
from ottad.adapt.state import Stateful
from ottad.auto.calibration import FLOOR_QUANTILE, Calibration

Mix = Literal["unknown", "varied", "few"]

_WINDOW, _GATE_WINDOW, _LEAST = 96, 48, 32
_SURE, _CLOSE = 0.5, 0.2  # top scores
_REGULAR, _FULL_SIGHTINGS = 1.5, 6.0  # sure sightings of a class
_BOOST, _RUNNERS_UP = 3.0, 10
# Each gate opens at its first value and closes at its second, so that it doesn't flicker.
_UNSURE_BELOW, _SURE_FROM = 0.8, 0.9  # of the calibration's confidence
_VARIED_FROM, _NARROW_BELOW = 0.9, 0.78  # the share of distinct classes
_SIGHTING_DECAY = 0.998  # for each scene
_LEAST_SIGHTINGS, _LEAST_REGULARS, _MOST_REGULAR_SHARE = 8, 3, 0.7
_RECENTRING = 0.8  # of the shared bias. The rest may be the site's true mix of classes.


def variety(logits: Tensor) -> float:
    """The share of distinct classes among the surer half of the last scenes.

    Centring first removes the few classes that bad conditions draw every frame to.
    """
    logits = logits[-_GATE_WINDOW:]
    scores, classes = (logits - logits.mean(0)).softmax(1).max(1)
    surest = classes[scores.topk(max(1, len(scores) // 2)).indices]
    return len(surest.unique()) / len(surest)


class Site(Stateful):
    """Remembers the logits of recent scenes."""

    def __init__(self, classes: int, device: torch.device) -> None:
        self.recent = Fifo(_WINDOW)
        self.sightings = torch.zeros(classes, device=device)
        self.mix: Mix = "unknown"
        self.unsure = False

    def observe(self, logits: Tensor, calibration: Calibration) -> None:
        if not len(logits := logits[logits.isfinite().all(1)]):
            return
        self.recent.push(logits)
        if len(self.recent) < _LEAST:
            return
        (recent,) = self.recent.newest(_GATE_WINDOW)
        confidence = float(recent.softmax(1).amax(1).mean() / calibration.confidence)
        self.unsure = confidence < (_SURE_FROM if self.unsure else _UNSURE_BELOW)
        scores, classes = (logits - self._floor_bias(calibration)).softmax(1).max(1)
        self.sightings.mul_(_SIGHTING_DECAY ** len(logits)).index_add_(0, classes, (scores > _SURE).float())
        if variety(recent) >= (_NARROW_BELOW if self.mix == "varied" else _VARIED_FROM):
            self.mix = "varied"
        else:
            self.mix = "few" if self._has_regulars() else "unknown"

    def _has_regulars(self) -> bool:
        """Several classes keep coming back, and none of them fills the stream."""
        total, regulars = self.sightings.sum(), self.sightings[self.sightings > _REGULAR]
        if total <= _LEAST_SIGHTINGS or len(regulars) < _LEAST_REGULARS:
            return False
        return bool(regulars.sum() > total / 2 and regulars.max() < _MOST_REGULAR_SHARE * total)

    def _floor_bias(self, calibration: Calibration) -> Tensor:
        """What conditions add to a class even on frames that don't show it."""
        (recent,) = self.recent.columns
        floor = recent.topk(1 + int(FLOOR_QUANTILE * len(recent)), dim=0, largest=False).values[-1]
        return (floor - calibration.logit_floor) / 2

    def recentred(self, logits: Tensor, calibration: Calibration) -> Tensor:
        """With many classes in view, what all the logits share comes from the conditions."""
        return logits - _RECENTRING * (self.recent.columns[0].mean(0) - calibration.logit_mean)

    def with_regulars(self, logits: Tensor, calibration: Calibration) -> Tensor:
        """Give a close call to one of the site's regular classes, if it is a runner-up. Other answers stay as they are.

        A regular class is seldom among the runners-up on a frame of a rare one, so rare classes keep their recall.
        """
        fair, standing = logits - self._floor_bias(calibration), (self.sightings / _FULL_SIGHTINGS).clamp(max=1)
        runner_up = fair >= fair.topk(_RUNNERS_UP).values[:, -1:]
        favoured = fair + runner_up * _BOOST * standing
        close = logits.softmax(1).amax(1) < _CLOSE
        return favoured.where((close & (self.sightings[favoured.argmax(1)] > _REGULAR))[:, None], logits)
