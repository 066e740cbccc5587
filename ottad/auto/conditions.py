"""The stream's present conditions: its symptoms, how much evidence there is for them, and when they change."""

import torch
from torch import Tensor
from torch.nn import functional

from ottad.adapt.memory import Fifo
from ottad.adapt.state import Stateful
from ottad.auto.symptoms import NAMES

_SAME_SCENE = 0.8  # correlation of thumbnails
_REVISIT_FRAMES, _REVISIT_WEIGHT = 8, 0.25
_WINDOW, _RECENT = 64, 8
_THUMBNAIL = 8
# Symptoms are in standard deviations of everyday photos. Each bar rises by some standard errors of the evidence.
_GLARING, _EXCEPTIONS = 1.7, 0.15
_JUMP, _JUMP_ERRORS, _LEAST_SPREAD = 0.7, 3, 0.3
_DRIFT, _DRIFT_ERRORS = 0.5, 2
_MARKED, _MARKED_ERRORS, _MOST_SCENES = 0.6, 1.4, 32


class Novelty(Stateful):
    """A fixed camera shows one scene many times, and that is not many pieces of evidence."""

    on_cpu = True

    def __init__(self) -> None:
        self.scene: Tensor | None = None
        self.since = 0

    def weigh(self, x: Tensor) -> Tensor:
        """(B,) on the CPU: 1 for a new scene, a little for an occasional second look, and otherwise 0."""
        thumbnails = functional.adaptive_avg_pool2d(x, _THUMBNAIL).cpu()
        thumbnails = functional.normalize((thumbnails - thumbnails.mean((2, 3), keepdim=True)).flatten(1))
        weights = []
        for thumbnail in thumbnails.nan_to_num(0):
            new = self.scene is None or float(thumbnail @ self.scene) < _SAME_SCENE
            self.since = 0 if new else self.since + 1
            revisit = self.since % _REVISIT_FRAMES == 0
            weights.append(1.0 if new else _REVISIT_WEIGHT if revisit else 0.0)
            if new:
                self.scene = thumbnail
        return torch.tensor(weights)


class Persistence(Stateful):
    """A model fitted to its site may well expect pale or soft frames: an empty bay, or a small crop, enlarged.

    So for it, only a symptom that is glaring on nearly every recent frame, whatever the class, is a condition.
    """

    on_cpu = True

    def __init__(self) -> None:
        self.recent = Fifo(_WINDOW // 2)

    def observe(self, symptoms: Tensor) -> list[bool]:
        self.recent.push(symptoms)
        if len(self.recent) < _RECENT:
            return [False] * len(NAMES)
        levels = self.recent.columns[0].quantile(_EXCEPTIONS, dim=0).tolist()
        return [level > _GLARING and name != "soft" for name, level in zip(NAMES, levels, strict=True)]


class Conditions(Stateful):
    """A window of symptoms. It starts again at a sudden change, and notices a slow one against a landmark."""

    on_cpu = True

    def __init__(self) -> None:
        self.window = Fifo(_WINDOW)
        self.landmark: Tensor | None = None

    def observe(self, symptoms: Tensor, weights: Tensor) -> bool:
        """Whether conditions have just changed suddenly."""
        if not (sampled := weights > 0).any():
            return False
        self.window.push(symptoms[sampled], weights[sampled])
        seen, weights = self.window.newest(_WINDOW)
        if len(seen) < 2 * _RECENT:
            return False
        before, since = seen[:-_RECENT], seen[-_RECENT:]
        spread = torch.maximum(before.std(0), since.std(0) / 2).clamp(min=_LEAST_SPREAD)
        error = spread * (1 / weights[:-_RECENT].sum() + 1 / weights[-_RECENT:].sum()).sqrt()
        # Both must move: a few odd scenes can carry the mean, and a symptom with two modes can flip the median.
        by_mean, by_median = since.mean(0) - before.mean(0), since.median(0).values - before.median(0).values
        if changed := bool((torch.minimum(by_mean.abs(), by_median.abs()) > _JUMP + _JUMP_ERRORS * error).any()):
            self.window.clear()
            self.window.push(seen[-_RECENT // 2 :], weights[-_RECENT // 2 :])
            self.landmark = None
        return changed

    def _level(self) -> tuple[Tensor, Tensor]:
        symptoms, weights = self.window.columns
        return weights @ symptoms / weights.sum(), weights.sum()

    def drifted(self) -> bool:
        """Whether conditions have crept away from where they were when this last said so, or first settled."""
        if len(self.window) < _WINDOW:
            return False
        level, count = self._level()
        if self.landmark is not None and (level - self.landmark).abs().max() < _DRIFT + _DRIFT_ERRORS / count.sqrt():
            return False
        self.landmark, before = level, self.landmark
        return before is not None

    def marked(self) -> list[float]:
        """Each symptom's level, or 0 unless it is more than a few unusual scenes could explain."""
        level, count = self._level()
        return (level * (level > _MARKED + _MARKED_ERRORS / count.clamp(max=_MOST_SCENES).sqrt())).tolist()
