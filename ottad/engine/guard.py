"""Puts a batch's answers to the watchdog before they are published."""

from torch import Tensor

from ottad.adapt.adapter import Adapter, Output
from ottad.backends.backbone import Backbone
from ottad.budget.allowance import Allowance
from ottad.engine.snapshots import Snapshots
from ottad.watchdog.detectors import SETTLING_PROBES, Probe
from ottad.watchdog.policy import Watchdog

_UNPROBED_FRAMES = 32  # with nothing to probe, this many frames confirm a state
_GOLDEN_RATIO = 0.618  # its multiples spread evenly over 0 to 1, and never fall in step with a batch's size


class Guard:
    def __init__(self, model: Backbone, watchdog: Watchdog, allowance: Allowance, snapshots: Snapshots) -> None:
        self._model, self._watchdog, self._allowance, self._snapshots = model, watchdog, allowance, snapshots

    def judge(self, adapter: Adapter, output: Output, logits: Tensor, seen: Tensor) -> str | None:
        """The reason to roll back, if there is one. `seen` is what the network saw."""
        watchdog = self._watchdog
        if output.frozen or not watchdog.enabled:
            self._confirm(adapter, len(seen) / _UNPROBED_FRAMES * SETTLING_PROBES)
            return None
        if not logits.isfinite().all():
            return "non-finite: the adapted model's output has a NaN or an infinity"
        unprobed = self._spread(len(seen))
        was_calm = watchdog.state == "ok"
        due = watchdog.probes_due(len(seen))
        while due := int(max(0, min(due, len(unprobed), self._allowance.passes()))):
            rows, unprobed = unprobed[:due], unprobed[due:]
            probes = adapter.known_answers(due) if output.proved else self._probes(seen[rows], logits[rows])
            if reason := watchdog.observe(probes):
                return reason
            self._confirm(adapter, due)
            first_doubt = was_calm and watchdog.state == "suspect"  # is looked into at once
            due, was_calm = watchdog.probes_due(len(seen)) if first_doubt else 0, False
        return None

    def _spread(self, count: int) -> list[int]:
        """The batch's rows, in an order whose start samples it evenly."""
        return sorted(range(count), key=lambda row: (row + self._allowance.frames) * _GOLDEN_RATIO % 1)

    def _probes(self, seen: Tensor, logits: Tensor) -> list[Probe]:
        scores, frozen = self._model(seen, low_precision=True).logits.softmax(1).max(1)
        return list(map(Probe, logits.argmax(1).tolist(), frozen.tolist(), scores.tolist()))

    def _confirm(self, adapter: Adapter, probes: float) -> None:
        self._snapshots.confirm(adapter, probes, calm=self._watchdog.state == "ok")
