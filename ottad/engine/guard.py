"""Puts a batch's answers to the watchdog before they are published, beside the frozen model's on the raw frames."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ottad.adapt.adapter import Adapter, Output
from ottad.auto import look
from ottad.backends.backbone import Backbone
from ottad.budget.allowance import Allowance
from ottad.engine.snapshots import Snapshots
from ottad.watchdog.detectors import SETTLING_PROBES, Probe
from ottad.watchdog.policy import Watchdog

_UNPROBED_FRAMES = 32  # with nothing to probe, this many frames confirm a state
_GOLDEN_RATIO = 0.618  # its multiples spread evenly over 0 to 1, and never fall in step with a batch's size
_SAME_SCENE = 0.85
_LEAST_BATCH = 8  # for BatchNorm to measure statistics on


class Judgement(NamedTuple):
    rollback: str | None = None  # the reason
    withheld: Sequence[int] = ()  # rows that get the frozen model's answer
    frozen: Tensor | None = None  # its logits for them


class Guard:
    def __init__(self, model: Backbone, watchdog: Watchdog, allowance: Allowance, snapshots: Snapshots) -> None:
        self._model, self._watchdog, self._allowance, self._snapshots = model, watchdog, allowance, snapshots
        self._layouts: dict[str, Tensor] = {}

    def judge(self, adapter: Adapter, output: Output, logits: Tensor, x: Tensor, views: list[str]) -> Judgement:
        """`logits` are the output's, on the CPU."""
        watchdog = self._watchdog
        if output.frozen or not watchdog.enabled:
            self._confirm(adapter, len(x) / _UNPROBED_FRAMES * SETTLING_PROBES)
            return Judgement()
        if not logits.isfinite().all():
            return Judgement("non-finite: the adapted model's output has a NaN or an infinity")
        if watchdog.watches_closely:
            return self._probe_all(adapter, logits, x, views)
        if not watchdog.thrifty:
            self._note_runs(adapter, logits, x, views)
        with self._allowance.reserving(len(x)):
            return Judgement(self._probe_some(adapter, output, logits, x))

    def _probe_all(self, adapter: Adapter, logits: Tensor, x: Tensor, views: list[str]) -> Judgement:
        frozen = self._model(x).logits.cpu()
        self._note_runs(adapter, frozen, x, views)
        probes = self._probes(logits, frozen)
        if reason := self._watchdog.observe(probes):
            return Judgement(reason, range(len(x)), frozen)
        self._confirm(adapter, len(x) * SETTLING_PROBES / _UNPROBED_FRAMES)
        withheld = [row for row, probe in enumerate(probes) if self._watchdog.withholds(probe)]
        return Judgement(None, withheld, frozen[withheld])

    def _probe_some(self, adapter: Adapter, output: Output, logits: Tensor, x: Tensor) -> str | None:
        watchdog, unprobed = self._watchdog, self._spread(len(x))
        was_calm = watchdog.state == "ok"
        due = watchdog.probes_due(len(x))
        while due := int(max(0, min(due, len(unprobed), self._allowance.passes()))):
            rows, unprobed = unprobed[:due], unprobed[due:]
            if output.proved:
                probes = adapter.known_answers(due)
            else:
                probes = self._probes(logits[rows], self._model(x[rows], low_precision=True).logits.cpu())
            if reason := watchdog.observe(probes, learned=output.learned):
                return reason
            self._confirm(adapter, due)
            first_doubt = was_calm and watchdog.state == "suspect"  # is looked into at once
            due, was_calm = watchdog.probes_due(len(x)) if first_doubt else 0, False
        return None

    def _note_runs(self, adapter: Adapter, logits: Tensor, x: Tensor, views: list[str]) -> None:
        too_few = len(x) < _LEAST_BATCH and bool(self._model.statistic_names and adapter.statistics.mix)
        scores, layouts = self._model.verdicts(logits)[1], look.layouts(x).cpu()
        for view, layout, row, score in zip(views, layouts, logits.numpy(), scores, strict=True):
            same_scene = view in self._layouts and float(layout @ self._layouts[view]) > _SAME_SCENE
            self._watchdog.runs.observe(view, row, score, unmixed=too_few or same_scene)
            self._layouts[view] = layout

    def _spread(self, count: int) -> list[int]:
        """The batch's rows, in an order whose start samples it evenly."""
        return sorted(range(count), key=lambda row: (row + self._allowance.frames) * _GOLDEN_RATIO % 1)

    def _probes(self, adapted: Tensor, frozen: Tensor) -> list[Probe]:
        model = self._model
        support = model.scores(frozen).gather(1, adapted.argmax(1, keepdim=True))[:, 0] * (not model.multi_label)
        return list(map(Probe, model.verdicts(adapted)[0], *model.verdicts(frozen), support.tolist()))

    def _confirm(self, adapter: Adapter, probes: float) -> None:
        self._snapshots.confirm(adapter, probes, calm=self._watchdog.state == "ok")
