"""Choosing an input correction by trial: a symptom proposes it, and the frozen model must confirm it."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ottad.adapt.memory import Fifo
from ottad.adapt.state import Stateful
from ottad.auto import filters, symptoms
from ottad.backends.backbone import Backbone
from ottad.model.network import Network
from ottad.types import FEW_CLASSES


class Correction(NamedTuple):
    filter: Callable[[Tensor], Tensor]
    symptoms: tuple[str, ...]
    proof: float = 1.0  # times the usual gain that it must show


CORRECTIONS = {
    "stretch": Correction(filters.stretch, ("narrow",)),
    "dehaze": Correction(filters.dehaze, ("veiled",)),
    "denoise": Correction(filters.denoise, ("noisy",)),
    "despeckle": Correction(filters.despeckle, ("noisy", "gritty")),
    "smooth": Correction(filters.smooth, ("blocky", "gritty")),
    "sharpen": Correction(filters.sharpen, ("soft",), proof=2.0),  # it also makes wrong answers to streaks surer
}
_ON_SUSPICION = "smooth"  # false edges take too many forms to detect, so lost confidence proposes it too
_LEAST_FRAMES, _ENOUGH_FRAMES, _MOST_AT_ONCE = 8, 40, 12
_RETRY_FRAMES, _LONGEST_RETRY_FRAMES = 2048, 16_384
_SPREAD = 0.24  # of one frame's gain, assumed until it is measured
_GLARING_FROM, _GLARING_DISCOUNT = 2, 0.04  # a symptom's level, and the gain that it is let off
_LEAST_GAIN = 0.11  # over the root of the logarithm of the number of classes
_SHARED_DISCOUNT = 0.8
_SURE, _LEAST_TURNED, _ONE_WAY = 0.8, 0.1, 0.8  # a top score, a share of all answers, and a share of those turned
_TREATED_FROM = 1 / 4  # of the stream's level of the symptom
_TO_ADOPT, _TO_KEEP, _TO_SETTLE = 0.7, -0.5, 1.5  # in standard errors of the margin
_INCUMBENT_LEAD = 0.02
_CONDITION = re.compile(
    r"(fog|mist|haz[ey]|smok[ey]|smog|night|dark|blur|nois[ey]|rain|snow|glare|dirty)(g?y|ry|time)?"
)


def names_conditions(model: Network) -> bool:
    """Whether the model's labels say that conditions are what it is for."""
    words = re.findall("[a-z]+", " ".join(names[0] for names in model.aliases).lower())
    return model.classes <= FEW_CLASSES and any(map(_CONDITION.fullmatch, words))


def evidence(logits: Tensor, scenes: float) -> Tensor:
    """How far the top class stands above the rest. Unlike a probability, it doesn't saturate with few classes.

    What different scenes share is discounted: a filter's artefacts raise the same classes in all of them.
    """
    logits = logits - _SHARED_DISCOUNT * (1 - 1 / max(scenes, 1)) * logits.mean(0)
    return logits.amax(1) - logits.mean(1)


class Record(Stateful):
    """One correction's results on frames that the frozen model has seen both ways."""

    def __init__(self) -> None:
        self.rows = Fifo(_ENOUGH_FRAMES + _MOST_AT_ONCE)
        self.gain, self.error = 0.0, math.inf  # the relative rise in evidence, and its standard error
        self.erases_evidence = False

    def add(self, raw: Tensor, corrected: Tensor, weights: Tensor) -> None:
        if not (finite := (raw + corrected).isfinite().all(1)).any():
            return
        self.rows.push(raw[finite], corrected[finite], weights.to(raw.device)[finite])
        raw, corrected, weights = self.rows.columns
        count = weights.sum()
        before, after = evidence(raw, float(count)), evidence(corrected, float(count))
        gains = (after - before) / (weights @ (before + after) / (2 * count) + 1e-6)
        mean = weights @ gains / count
        variance = (weights @ (gains - mean) ** 2 + 2 * _SPREAD**2) / (count + 1)
        self.gain, self.error = float(mean.nan_to_num(0)), float((variance / count).sqrt().nan_to_num(math.inf))
        self.erases_evidence = raw.shape[1] <= FEW_CLASSES and _turns_one_way(raw, corrected)


def _turns_one_way(raw: Tensor, corrected: Tensor) -> bool:
    """Sure answers that all turn into one other class: the mark of a model that classifies the conditions."""
    answers = corrected.argmax(1)
    counts = answers[(answers != raw.argmax(1)) & (raw.softmax(1).amax(1) > _SURE)].bincount(minlength=1)
    return bool(counts.sum() > _LEAST_TURNED * len(raw) and counts.max() > _ONE_WAY * counts.sum())


class Trial(Stateful):
    """Holds the `chosen` correction, if any has proved itself in the present conditions."""

    shared = ("model", "least_gain")

    def __init__(self, model: Backbone) -> None:
        self.model = model
        # With fewer classes the evidence is smaller, and chance moves it by a larger share.
        self.least_gain = _LEAST_GAIN / math.sqrt(math.log(max(model.classes, 2)))
        self.restart()

    def restart(self) -> None:
        self.chosen: str | None = None
        self.levels = [0.0] * len(symptoms.NAMES)
        self.suspicion = self.symptomatic = False
        self.retry_frames = _RETRY_FRAMES
        self.reopen()

    def reopen(self) -> None:
        """Try every correction again. The chosen one stays in use meanwhile."""
        self.records = {name: Record() for name in CORRECTIONS}
        self.age = 0

    def note(self, levels: list[float], *, drifted: bool) -> None:
        """A symptom that was marked stays so until conditions move: near its threshold it would flicker."""
        self.levels = levels if drifted else [now or before for now, before in zip(levels, self.levels, strict=True)]
        self.symptomatic = any(levels)
        if drifted:
            self.reopen()
            self.chosen = self.chosen if self.chosen in self._proposed() else None

    def restrict(self, allowed: list[bool]) -> None:
        """Forget the other symptoms, and a correction that only they proposed."""
        self.levels = [level if keep else 0.0 for level, keep in zip(self.levels, allowed, strict=True)]
        self.symptomatic = any(self.levels)
        self.chosen = self.chosen if self.chosen in self._proposed() else None

    def _columns(self, name: str) -> list[int]:
        return [column for column in map(symptoms.NAMES.index, CORRECTIONS[name].symptoms) if self.levels[column]]

    def _proposed(self) -> list[str]:
        suspected = self.suspicion and not self._columns("sharpen")
        return [name for name in CORRECTIONS if self._columns(name) or (suspected and name == _ON_SUSPICION)]

    def apply(self, name: str | None, x: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
        """Correct the frames that show a fair part of the stream's symptom, and say which those were."""
        treated = torch.full((len(x),), name is not None)
        if name is None:
            return x, treated
        if columns := self._columns(name):
            treated = (seen[:, columns] > seen.new_tensor(self.levels)[columns] * _TREATED_FROM).any(1)
        corrected = CORRECTIONS[name].filter(x)
        return (corrected if treated.all() else corrected.where(treated.to(x.device).view(-1, 1, 1, 1), x)), treated

    def _margins(self) -> dict[str, tuple[float, float]]:
        """Each proposed correction's gain over what it must show, and its error. A glaring symptom needs less proof."""
        margins = {}
        for name in self._proposed():
            level = max((self.levels[column] for column in self._columns(name)), default=0)
            mean, error = self.records[name].gain, self.records[name].error
            least = CORRECTIONS[name].proof * self.least_gain
            margins[name] = mean - least + _GLARING_DISCOUNT * min(max(level - _GLARING_FROM, 0), 1), error
        return margins

    def undecided(self) -> list[str]:
        """Proposed corrections that may yet beat the best, and the best while it isn't clearly good or has rivals."""
        margins = self._margins()
        tried = {name: len(self.records[name].rows) for name in margins}
        bar = max([0, *(mean for mean, _ in margins.values())])
        hopeful = [name for name, (mean, error) in margins.items() if mean + error > bar or tried[name] < _LEAST_FRAMES]
        if len(hopeful) == 1 and margins[hopeful[0]][0] > _TO_SETTLE * margins[hopeful[0]][1]:
            return []
        return [name for name in hopeful if tried[name] < _ENOUGH_FRAMES]

    def run(self, x: Tensor, seen: Tensor, weights: Tensor, passes: float) -> None:
        """Spend at most `passes` on the undecided corrections, then choose."""
        self.age += len(x)
        if self.age > self.retry_frames:
            self.retry_frames = min(2 * self.retry_frames, _LONGEST_RETRY_FRAMES)
            self.reopen()
        if not (names := self.undecided()):
            return
        count = int(max(0, min(passes / (1 + len(names)), (weights > 0).sum().item(), _MOST_AT_ONCE)))
        if not count:
            return
        rows = (weights + torch.linspace(0, 0.1, len(x))).topk(count).indices  # new scenes, and the latest first
        raw = self.model(x[rows], low_precision=True).logits
        for name in names:
            corrected, _ = self.apply(name, x[rows], seen[rows])
            self.records[name].add(raw, self.model(corrected, low_precision=True).logits, weights[rows])
        self._choose()

    def _choose(self) -> None:
        proved = {}
        for name, (mean, error) in self._margins().items():
            # The correction in use has the benefit of the doubt, since a change also restarts the weights.
            in_use = name == self.chosen
            if mean > error * (_TO_KEEP if in_use else _TO_ADOPT) and not self.records[name].erases_evidence:
                proved[name] = mean + _INCUMBENT_LEAD if in_use else mean
        self.chosen = max(proved, key=proved.__getitem__, default=None)

    def erases_evidence(self) -> bool:
        return any(record.erases_evidence for record in self.records.values())
