"""One batch from start to finish, for one adapted state. The daemon, replay and the wrapper all run this."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ottad import methods
from ottad.adapt.adapter import Adapter, Output, Steps
from ottad.adapt.allowance import Allowance
from ottad.adapt.state import Tree, tensors
from ottad.answers import Answers, Note
from ottad.auto.calibration import load_calibration
from ottad.auto.look import Normal
from ottad.backends.backbone import Backbone
from ottad.config.schema import Config
from ottad.errors import UsageError
from ottad.model import runtime
from ottad.types import FrameHealth
from ottad.view import View
from ottad.watchdog.detectors import SETTLING_PROBES, Probe
from ottad.watchdog.policy import Watchdog

_PROBE_SHARE = 1 / 8  # of a rationed method's extra compute
_UNPROBED_FRAMES = 32  # with nothing to probe, this many frames vouch for a state
log = logging.getLogger(__name__)


def open_model(config: Config) -> Backbone:
    """Check the method, tune the process, and load the model."""
    methods.find(config.adapt.method).checked_options(config.adapt)
    tight_memory = config.budget.memory_mb is not None
    runtime.tune_process(runtime.pick_device(config.model.device), config.model.threads, tight_memory=tight_memory)
    model = Backbone.load(config.model)
    model.graphs.enabled &= not tight_memory  # their working memory is never given back
    where = f"{model.device} in {model.precision}, with {torch.get_num_threads()} threads"
    log.info("%s (%d classes) runs on %s", model.name, model.classes, where)
    return model


def _normal_looks(model: Backbone, config: Config) -> Normal | None:
    """Only `auto` needs a calibration, so only it complains of one that doesn't fit."""
    with suppress(UsageError):
        return load_calibration(config.adapt.calibration, model).normal if config.adapt.calibration else None
    return None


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
        self.reuse = config.budget.reuse
        self.updates = self.rollbacks = 0
        self.trusted: Tree | None = None
        self._views: dict[str, View] = {}
        self._normal = _normal_looks(model, config)
        self._start_afresh()

    def ration(self, compute_ratio: float) -> None:
        if self._method.rationed:
            self.allowance.ration(compute_ratio)
            self.watchdog.least_gap = 1 / (_PROBE_SHARE * max(compute_ratio - 1, 0.01))

    def _start_afresh(self) -> None:
        self.adapter: Adapter = self._method(self.model, self._config.adapt, self.allowance)
        self._pending: Steps | None = None
        self._counted_updates = 0
        self._spare_frames = 0
        self._candidate: Tree | None = None
        self._vouched = 0.0
        self._forget_answers()

    def _forget_answers(self) -> None:
        for view in self._views.values():
            view.forget_answers()

    def _view(self, source: str) -> View:
        if source not in self._views:
            self._views[source] = View(self.model.classes, self._normal)
        return self._views[source]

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
        self._views.clear()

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
        """Only healthy frames that have changed reach the method.

        A still view or a hung camera keeps its last answer, and the rest get the source's.
        """
        count, view = len(images), self._view(source)
        self.allowance.open(count, ceiling_flops)
        self._pending = None
        answers = Answers(torch.full((count, self.model.classes), math.nan), [*map(Note, health)], images[-1])
        holding = self.watchdog.holding
        healthy = [flag == "ok" and not holding for flag in health]
        reusing = self.reuse and self._method.reuses
        still = view.stillness.unchanged(images, healthy) if reusing else [False] * count
        repeats = [row for row in range(count) if still[row] or (health[row] == "frozen" and not holding)]
        if rows := [row for row in range(count) if healthy[row] and not still[row]]:
            self._adapt(images, rows, count - len(rows) - sum(still), learn, answers)
        if not answers.rollback:
            view.repeat(answers, repeats)
        self._fill_from_source(images, answers)
        view.conclude(answers, images)
        state = self.watchdog.state
        answers.notes = [note._replace(health=state) if note.health == "ok" else note for note in answers.notes]
        self.watchdog.served(0 if answers.rollback else count)
        self._spare_frames = count if learn and not (holding or answers.rollback) else 0
        self._book()
        return answers

    def update(self) -> None:
        """Let the method finish the step that `predict` began, and use what is left of the budget."""
        pending, self._pending = self._pending, None
        if pending is not None:
            next(pending, None)
        frames, self._spare_frames = self._spare_frames, 0
        if frames:
            self.adapter.practise(frames)
        self._book()

    def activity(self) -> tuple[str, str]:
        if self.watchdog.holding:
            return "held back", "the watchdog is serving the frozen model after a rollback"
        return self.adapter.activity()

    def _book(self) -> None:
        self.allowance.settle()
        self._count_updates()

    def _count_updates(self) -> None:
        if self._method.reuses and self.adapter.updates != self._counted_updates:
            self._forget_answers()
        self.updates += self.adapter.updates - self._counted_updates
        self._counted_updates = self.adapter.updates

    def _adapt(self, images: Tensor, rows: list[int], unhealthy: int, learn: bool, answers: Answers) -> None:
        x = images if len(rows) == len(images) else images[rows]
        self.allowance.reserved = unhealthy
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
            answers.notes[row] = Note(
                "ok",
                version=output.versions[place] if output.versions else 0 if output.frozen else self.adapter.updates,
                correction=output.corrections[place] if output.corrections else None,
                proved=output.proved[place] if output.proved else None,
            )
        if answers.notes[-1].health == "ok":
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
            probes = self.adapter.known_answers(due) if output.proved else self._probes(seen[rows], logits[rows])
            if reason := self.watchdog.observe(probes):
                return reason
            self._vouch(due)
            # A first doubt is looked into at once.
            due = self.watchdog.probes_due(len(seen)) if calm and self.watchdog.state == "suspect" else 0
            calm = False
        return None

    def _probes(self, seen: Tensor, logits: Tensor) -> list[Probe]:
        scores, frozen = self.model(seen, low_precision=True).logits.softmax(1).max(1)
        return list(map(Probe, logits.argmax(1).tolist(), frozen.tolist(), scores.tolist()))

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

    def _fill_from_source(self, images: Tensor, answers: Answers) -> None:
        if not (rows := (~answers.logits.isfinite().all(1)).nonzero()[:, 0].tolist()):
            return
        logits = self.model(images[rows]).logits.cpu()
        for row, values in zip(rows, logits, strict=True):
            valid = bool(values.isfinite().all())
            answers.logits[row] = values if valid else 0
            answers.notes[row] = Note(answers.notes[row].health if valid else "invalid")
