"""What the stream alone can justify: correct the input, and learn only where many classes are in view."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ottad.adapt.adapter import Adapter, Cost, Output, Steps
from ottad.adapt.memory import Fifo
from ottad.adapt.state import Tree
from ottad.auto import phase, symptoms
from ottad.auto.alignment import Alignment
from ottad.auto.calibration import Calibration, calibration_for
from ottad.auto.conditions import Conditions, Novelty, Persistence
from ottad.auto.corrections import Trial, names_conditions
from ottad.auto.site import Site
from ottad.backends.eager import Pass
from ottad.config.schema import Switch
from ottad.model import norms
from ottad.types import FEW_CLASSES

_UPDATE_SCENES = 8  # different scenes that one update needs
_PULL = 0.012  # of the way back to the source weights, after each update
_QUICK_STEPS, _HALVING_STEPS, _SLOWEST = 36, 10, 0.03  # after the quick ones, the pace halves, so weights settle
_EASED_SHARE, _LETTING_GO_FRAMES = 0.9, 256
_EASING_PROBE_EVERY, _EASING_PROBES = 8, 16
_SAVED_PASSES = 40  # kept back from learning, to diagnose the next change at once


class Correcting(Adapter):
    """The parts of `auto` that need no rehearsal: filters, alignment and debiasing."""

    keeps_ratio, calibrated, needs_softmax = True, True, False
    optimizer, lr, lr_batch = "quick-adam", 6e-3, None
    statistics = norms.STORED
    correct: Switch = True
    align: Switch = True
    debias: Switch = True
    shared = (*Adapter.shared, "calibration", "normal", "filtering")

    def setup(self) -> None:
        given = self.given_calibration()
        self.calibration = given if given and given.broad and not self.model.multi_label else None
        # Any calibration, however narrow, may excuse a symptom that is normal at this site. None may add one.
        self.normal = given.symptoms.cpu().clamp(min=0) if given else 0
        self.novelty, self.conditions, self.trial = Novelty(), Conditions(), Trial(self.model)
        self.persistence = Persistence()
        self.filtering = self.correct and not names_conditions(self.model)
        self.phase: phase.Phase = "source"
        self.restart()

    def given_calibration(self) -> Calibration | None:
        return calibration_for(self.config.calibration, self.model)

    def saw_frozen(self, x: Tensor, frozen: Pass) -> None:
        """Called once the frozen model's own answers to unfiltered frames have been published."""

    def restart(self) -> None:
        self.site, self.alignment = Site(self.model.classes, self.model.device), Alignment()
        if not self.paused:
            super().restart()
            self.phase = phase.after(self.phase, "restart")
            self.steps, self.frozen_scores = 0, Fifo(_EASING_PROBES)

    def load_state_dict(self, saved: Tree, device: torch.device) -> None:
        """A state from release 0.1.0 has no phase."""
        super().load_state_dict({"phase": "learning" if saved["steps"] else "source"} | saved, device)

    @property
    def adapted(self) -> bool:
        return self.phase != "source"

    def cost(self, n: int) -> Cost:
        return Cost(n, backward=n if self.calibration else 0)

    def step(self, x: Tensor, learn: bool) -> Steps:
        weights = self.novelty.weigh(x)
        new = weights == 1
        x, corrections = self.corrected(x, weights) if self.filtering else (x, [])
        studied = self.update_rows(new) if learn else torch.zeros_like(new)
        seen, update_batch = self.passes(x, studied)
        logits = self.debiased(seen, new)
        frozen = not (self.adapted or any(corrections)) and logits is seen.logits
        yield Output(logits, x, corrections, frozen=frozen, learned=self.adapted)
        if not (self.adapted or self.trial.chosen):
            self.saw_frozen(x, seen)
        if update_batch and self.learning and self.affordable(keep=0) >= len(update_batch.logits):
            self.learn(update_batch)
        elif self.adapted and not self.site.unsure:
            self.phase = phase.after(self.phase, "eased" if self.eased(x) else "sure")
            if self.phase == "letting go":
                self.student.move_toward(self.student.source, min(1.0, len(x) / _LETTING_GO_FRAMES))

    def eased(self, x: Tensor) -> bool:
        """Whether the frozen model is sure again too. If only the student is, that is what it has learned."""
        assert self.calibration is not None
        if count := int(min(math.ceil(len(x) / _EASING_PROBE_EVERY), max(self.allowance.passes(), 0))):
            scores = self.model(x[-count:], low_precision=True).logits.softmax(1).amax(1)
            self.frozen_scores.push(scores.nan_to_num(0))
        if len(self.frozen_scores) < self.frozen_scores.size:
            return False
        return bool(self.frozen_scores.columns[0].mean() > _EASED_SHARE * self.calibration.confidence)

    @property
    def learning(self) -> bool:
        aligns = self.align and self.calibration is not None and self.calibration.tap_mean.numel() > 0
        return aligns and bool(self.student.trained) and self.site.unsure and self.site.mix == "varied"

    def update_rows(self, new: Tensor) -> Tensor:
        """Which frames to learn from: as many new scenes as can be paid for, if that is enough to be worth it."""
        if not self.learning:
            return torch.zeros_like(new)
        # The watchdog needs room for a batch. More is saved only later, since the first updates gain the most.
        count = self.affordable(keep=max(len(new) + 2, min(_SAVED_PASSES, 2 * self.steps)), after=len(new))
        return new & (new.cumsum(0) <= count) & (count >= min(_UPDATE_SCENES, int(new.sum())))

    def affordable(self, keep: float, after: int = 0) -> float:
        """How many frames' backward passes can be paid for, `after` some forward ones."""
        backward = self.model.backward_flops(list(self.student.trained)) / self.model.forward_flops
        return (self.allowance.passes(keep, afterwards=True) - after) / backward

    def passes(self, x: Tensor, studied: Tensor) -> tuple[Pass, Pass | None]:
        """One pass over each frame, with a graph for the `studied` ones alone."""
        adapting = bool(self.learning or self.adapted or self.trial.chosen)
        how: dict[str, Any] = {"stage_features": self.learning, "low_precision": adapting}
        if not studied.any():
            return (self.student if self.adapted else self.model)(x, **how), None
        update_batch = self.student(x[studied], grad=True, **how)
        parts = [update_batch] if studied.all() else [update_batch, self.student(x[~studied], **how)]
        order = (~studied).byte().argsort(stable=True).argsort()
        return Pass(*(torch.cat(field).detach()[order] for field in zip(*parts, strict=True))), update_batch

    def corrected(self, x: Tensor, weights: Tensor) -> tuple[Tensor, list[str | None]]:
        trial, before = self.trial, self.trial.chosen
        few = self.model.classes <= FEW_CLASSES
        if not (before or few or weights.any()):
            return x, []
        seen = symptoms.measure(x).cpu() - self.normal
        if changed := self.conditions.observe(seen, weights):
            trial.restart()
        trial.note(self.conditions.marked(), drifted=self.conditions.drifted())
        if few:
            trial.restrict(self.persistence.observe(seen + self.normal))
        trial.suspicion = not changed and (trial.suspicion or (self.site.unsure and not before))
        trial.run(x, seen, weights, self.allowance.passes() - len(x))
        if changed or trial.chosen != before:
            self.restart()
        x, treated = trial.apply(trial.chosen, x, seen)
        return x, [trial.chosen if each else None for each in treated.tolist()]

    def debiased(self, seen: Pass, new: Tensor) -> Tensor:
        logits = seen.logits
        if self.calibration is None:
            return logits
        self.alignment.observe(seen.stage_features[new])
        self.site.observe(logits[new], self.calibration)
        if self.adapted and self.site.mix != "varied" and not self.paused:
            self.restart()
        return debias(logits, self.calibration) if (debias := self.debiasing()) else logits

    def debiasing(self) -> Callable[[Tensor, Calibration], Tensor] | None:
        site = self.site
        if self.debias and site.mix == "varied" and (site.unsure or self.adapted):
            return site.recentred
        if self.debias and site.mix == "few" and (site.unsure or self.trial.chosen):
            return site.with_regulars
        return None

    def learn(self, update_batch: Pass) -> None:
        assert self.calibration is not None
        loss = self.alignment.loss(
            self.site.recentred(update_batch.logits, self.calibration), update_batch.stage_features, self.calibration
        )
        pace = max(0.5 ** (max(self.steps - _QUICK_STEPS, 0) / _HALVING_STEPS), _SLOWEST)
        self.descent.lr = pace * (self.config.lr or self.lr)
        if self.descent.gather(loss, len(update_batch.logits), at_least=_UPDATE_SCENES):
            self.updates += 1
            self.steps += 1
            self.phase = phase.after(self.phase, "update")
            self.student.move_toward(self.student.source, pace * _PULL)

    def beyond_weights(self) -> list[str]:
        extras = [f"the input correction `{self.trial.chosen}`"] if self.trial.chosen else []
        return [*extras, "the correction of the scores"] if self.debiasing() else extras

    def activity(self) -> tuple[str, str]:
        filtered = f"`{self.trial.chosen}` makes the frozen model surer" if self.trial.chosen else ""
        if self.adapted:
            activity, why = phase.ACTIVITIES[self.phase]
            return activity, f"{filtered}, and {why}" if filtered else why
        if filtered:
            return "correcting", filtered
        if self.debiasing():
            return "correcting", "answers are unsure, so the conditions' bias is taken out of the scores"
        if names_conditions(self.model) or self.trial.erases_evidence():
            return "held back", "the model seems to classify the conditions themselves"
        if self.site.unsure or self.trial.symptomatic:
            return "held back", "frames look degraded, but nothing has proved to help"
        return "idle", "frames look normal"
