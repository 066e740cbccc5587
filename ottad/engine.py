"""One batch from start to finish, for one adapted state. The daemon, replay and the wrapper all run this."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ottad import methods
from ottad.adapt.adapter import Adapter, Output, Steps
from ottad.adapt.allowance import Allowance
from ottad.adapt.state import Tree, tensors
from ottad.config.schema import Config
from ottad.model import runtime
from ottad.model.backbone import Backbone
from ottad.types import FrameHealth
from ottad.watchdog.detectors import SETTLING_PROBES, Probe
from ottad.watchdog.policy import Watchdog

_PROBE_SHARE = 1 / 8  # of a rationed method's extra compute
_UNPROBED_FRAMES = 32  # with nothing to probe, this many frames vouch for a state
log = logging.getLogger(__name__)


def open_model(config: Config) -> Backbone:
    """Check the method, tune the process, and load the model."""
    methods.find(config.adapt.method).checked_options(config.adapt)
    runtime.tune_process(config.model.threads, tight_memory=config.budget.memory_mb is not None)
    model = Backbone.load(config.model)
    where = f"{model.device} in {model.precision}, with {torch.get_num_threads()} threads"
    log.info("%s (%d classes) runs on %s", model.name, model.classes, where)
    return model


@dataclass
class Answers:
    logits: Tensor  # (B, classes) on the CPU, always finite
    health: list[str]
    versions: list[int]
    corrections: list[str | None]
    last_seen: Tensor  # the batch's last frame, as the network saw it
    rollback: str | None = None


class Engine:
    """Call `predict`, publish its answers, then call `update`.

    With `keep_trusted`, `trusted` is the latest state that the watchdog has since vouched for.
    """

    def __init__(self, model: Backbone, config: Config, *, keep_trusted: bool = False) -> None:
        self.model, self._config, self._keep_trusted = model, config, keep_trusted
        self._method = methods.find(config.adapt.method)
        self.allowance = Allowance(model)
        self.watchdog = Watchdog(config.watchdog, model.classes)
        self.ration(config.budget.compute_ratio)
        self.updates = self.rollbacks = 0
        self.trusted: Tree | None = None
        self._start_afresh()

    def ration(self, compute_ratio: float) -> None:
        if self._method.rationed:
            self.allowance.ration(compute_ratio)
            self.watchdog.least_gap = 1 / (_PROBE_SHARE * max(compute_ratio - 1, 0.01))

    def _start_afresh(self) -> None:
        self.adapter: Adapter = self._method(self.model, self._config.adapt, self.allowance)
        self._pending: Steps | None = None
        self._counted_updates = 0
        self._previous: dict[str, tuple[Tensor, int, str | None]] = {}
        self._candidate: Tree | None = None
        self._vouched = 0.0

    def restore(self, state: Tree | None) -> None:
        """Go to a saved state, or with None to the source weights."""
        self._count_updates()
        self._start_afresh()
        if state is not None:
            self.adapter.load_state_dict(state, self.model.device)
        self._counted_updates = self.adapter.updates
        self.trusted = state or (self.adapter.state_dict() if self._keep_trusted else None)

    def reset(self) -> None:
        """Start again with no trace, as a benchmark does between domains."""
        self.restore(None)
        self.watchdog.forget()

    def rollback(self, *, strike: bool = False) -> None:
        """The adapter is built anew, so no optimiser, teacher or memory can survive."""
        self.restore(None)
        self.watchdog.rolled_back(strike=strike)
        self.rollbacks += 1

    def predict(
        self,
        images: Tensor,
        health: Sequence[FrameHealth],
        *,
        learn: bool = True,
        source: str = "",
        ceiling_flops: float = math.inf,
    ) -> Answers:
        """Only healthy frames reach the method. A hung camera keeps its last answer, and the rest get the source's."""
        count = len(images)
        self.allowance.open(count, ceiling_flops)
        self._pending = None
        answers = Answers(
            torch.full((count, self.model.classes), math.nan), [*health], [0] * count, [None] * count, images[-1]
        )
        holding = self.watchdog.holding
        healthy = [] if holding else [row for row, flag in enumerate(health) if flag == "ok"]
        if healthy:
            self._adapt(images, healthy, learn, answers)
        if not (holding or answers.rollback):
            self._repeat_frozen_frames(answers, source)
        self._fill_from_source(images, answers)
        self._previous[source] = answers.logits[-1], answers.versions[-1], answers.corrections[-1]
        answers.health = [self.watchdog.state if flag == "ok" else flag for flag in answers.health]
        self.watchdog.served(0 if answers.rollback else count)
        self._book()
        return answers

    def update(self) -> None:
        """Let the method finish the step that `predict` began."""
        pending, self._pending = self._pending, None
        if pending is not None:
            next(pending, None)
            self._book()

    def activity(self) -> tuple[str, str]:
        if self.watchdog.holding:
            return "held back", "the watchdog is serving the frozen model after a rollback"
        return self.adapter.activity()

    def _book(self) -> None:
        self.allowance.settle()
        self._count_updates()

    def _count_updates(self) -> None:
        self.updates += self.adapter.updates - self._counted_updates
        self._counted_updates = self.adapter.updates

    def _adapt(self, images: Tensor, rows: list[int], learn: bool, answers: Answers) -> None:
        x = images if len(rows) == len(images) else images[rows]
        self.allowance.reserved = len(images) - len(rows)
        steps = self.adapter.step(x, learn)
        output = next(steps)
        logits = output.logits.detach().cpu()
        seen = x if output.images is None else output.images
        self.allowance.reserved = len(images)  # a rollback answers the batch again
        answers.rollback = self._judge(output, logits, seen)
        self.allowance.reserved = 0
        if answers.rollback:
            self.rollback(strike=True)
            return
        self._pending = steps if learn else None
        answers.logits[rows] = logits
        for place, row in enumerate(rows):
            answers.versions[row] = 0 if output.frozen else self.adapter.updates
            answers.corrections[row] = output.corrections[place] if output.corrections else None
        if rows[-1] == len(images) - 1:
            answers.last_seen = seen[-1]

    def _judge(self, output: Output, logits: Tensor, seen: Tensor) -> str | None:
        """Probe before publishing, so that the batch that gives a collapse away is answered by the source."""
        if output.frozen or not self._config.watchdog.enabled:
            self._vouch(len(seen) / _UNPROBED_FRAMES * SETTLING_PROBES)
            return None
        if not logits.isfinite().all():
            return "non-finite: the adapted model's output has a NaN or an infinity"
        unprobed = sorted(range(len(seen)), key=lambda row: (row + self.allowance.frames) * 0.618 % 1)
        calm = self.watchdog.state == "ok"
        due = self.watchdog.probes_due(len(seen))
        while due := int(max(0, min(due, len(unprobed), self.allowance.passes()))):
            rows, unprobed = unprobed[:due], unprobed[due:]
            scores, frozen = self.model(seen[rows], rough=True).logits.softmax(1).max(1)
            probes = map(Probe, logits[rows].argmax(1).tolist(), frozen.tolist(), scores.tolist())
            if reason := self.watchdog.observe(probes):
                return reason
            self._vouch(due)
            # A first doubt is looked into at once.
            due = self.watchdog.probes_due(len(seen)) if calm and self.watchdog.state == "suspect" else 0
            calm = False
        return None

    def _vouch(self, probes: float) -> None:
        if not self._keep_trusted:
            return
        self._vouched += probes
        if self.watchdog.state != "ok":
            self._candidate = None
        elif self._candidate is None or self._vouched >= SETTLING_PROBES:
            if self._candidate is not None and all(t.isfinite().all() for t in tensors(self._candidate)):
                self.trusted = self._candidate
            self._candidate, self._vouched = self.adapter.state_dict(), 0

    def _repeat_frozen_frames(self, answers: Answers, source: str) -> None:
        for row, flag in enumerate(answers.health):
            if flag == "frozen" and (row or source in self._previous):
                above = answers.logits[row - 1], answers.versions[row - 1], answers.corrections[row - 1]
                answers.logits[row], answers.versions[row], answers.corrections[row] = (
                    above if row else self._previous[source]
                )

    def _fill_from_source(self, images: Tensor, answers: Answers) -> None:
        if not (rows := (~answers.logits.isfinite().all(1)).nonzero()[:, 0].tolist()):
            return
        logits = self.model(images[rows]).logits.cpu()
        for row, values in zip(rows, logits, strict=True):
            answers.versions[row], answers.corrections[row] = 0, None
            if values.isfinite().all():
                answers.logits[row] = values
            else:
                answers.logits[row], answers.health[row] = 0, "invalid"
