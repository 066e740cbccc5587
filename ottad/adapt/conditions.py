"""The stream's present conditions: its symptoms, how much evidence there is for them, and when they change."""

import torch
from torch import Tensor
from torch.nn import functional

from ottad.adapt.memory import Fifo
from ottad.adapt.state import Stateful

_SAME_SCENE = 0.8  # correlation of thumbnails
_REVISIT_FRAMES, _REVISIT_WEIGHT = 8, 0.25
_WINDOW, _LEAST = 64, 8
_RECENT = (8, 24)  # a few frames show a large change, and more show a small one


class Novelty(Stateful):
    """A fixed camera shows one scene many times, and that is not many pieces of evidence."""

    def __init__(self) -> None:
        self.scene: Tensor | None = None
        self.since = 0

    def weigh(self, x: Tensor) -> Tensor:
        """(B,) on the CPU: 1 for a new scene, a little for an occasional second look, and otherwise 0."""
        thumbnails = functional.adaptive_avg_pool2d(x[..., ::4, ::4], 8).cpu()
        thumbnails = functional.normalize((thumbnails - thumbnails.mean((2, 3), keepdim=True)).flatten(1))
        weights = []
        for thumbnail in thumbnails.nan_to_num(0):
            new = self.scene is None or float(thumbnail @ self.scene.cpu()) < _SAME_SCENE
            self.since = 0 if new else self.since + 1
            weights.append(1.0 if new else _REVISIT_WEIGHT * (self.since % _REVISIT_FRAMES == 0))
            if new:
                self.scene = thumbnail
        return torch.tensor(weights)


class Conditions(Stateful):
    """A window of symptoms that starts again when its newest frames stop resembling the rest."""

    def __init__(self) -> None:
        self.window = Fifo(_WINDOW)

    def observe(self, symptoms: Tensor, weights: Tensor) -> bool:
        """Whether conditions have just changed."""
        if not (sampled := weights > 0).any():
            return False
        self.window.push(symptoms[sampled], weights[sampled].to(symptoms.device))
        seen, weights = self.window.newest(_WINDOW)
        for recent in _RECENT:
            if len(seen) >= recent + _LEAST and _differ(seen, weights, recent):
                self.window.clear()
                self.window.push(seen[-recent // 2 :], weights[-recent // 2 :])
                return True
        return False

    def marked(self) -> list[float]:
        """Each symptom's level, or 0 unless it is more than a few unusual scenes could explain."""
        symptoms, weights = self.window.columns
        level = weights @ symptoms / weights.sum()
        return (level * (level > 0.6 + 1.4 / weights.sum().clamp(max=32).sqrt())).tolist()


def _differ(seen: Tensor, weights: Tensor, recent: int) -> bool:
    before, since = seen[:-recent], seen[-recent:]
    spread = torch.maximum(before.std(0), since.std(0) / 2).clamp(min=0.3)
    error = spread * (1 / weights[:-recent].sum() + 1 / weights[-recent:].sum()).sqrt()
    return bool(((since.mean(0) - before.mean(0)).abs() > 0.7 + 3 * error).any())
