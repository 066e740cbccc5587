"""The loss that pulls each stage's statistics back to what they were in good conditions."""

from torch import Tensor

from ottad.adapt.losses import entropy
from ottad.adapt.memory import Fifo
from ottad.adapt.selection import RunningMean
from ottad.adapt.state import Stateful
from ottad.auto.calibration import Calibration

_WINDOW = 32
_MOMENTS_WEIGHT, _ENTROPY_WEIGHT = 40.0, 1.5


class Alignment(Stateful):
    """The statistics come from all recent scenes, which are free. The gradient needs only the few that are paid for."""

    def __init__(self) -> None:
        self.recent = Fifo(_WINDOW)
        self.certainty = RunningMean(0.3)

    def observe(self, stage_features: Tensor) -> None:
        if stage_features.numel():
            self.recent.push(stage_features[stage_features.isfinite().all(1)])

    def loss(self, logits: Tensor, stage_features: Tensor, calibration: Calibration) -> Tensor:
        """Summed over frames. Its gradient is that of the moments' squared error, plus entropy on the surer frames."""
        (recent,) = self.recent.columns
        mean, std = recent.mean(0), recent.std(0, correction=0) + 1e-3
        of_mean = 2 * (mean - calibration.tap_mean) * stage_features
        moments = of_mean + (std - calibration.tap_std) * (stage_features - mean).square() / std
        doubt = entropy(logits)
        weights = (-doubt.detach() / 2).exp()
        weights = weights / self.certainty.add(weights.mean())
        return (_MOMENTS_WEIGHT * moments.mean(1) + _ENTROPY_WEIGHT * weights * doubt).sum()
