"""ottad's own method: correct the input, and learn only where that is likely to help. See docs/auto.md."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ottad.adapt import symptoms
from ottad.adapt.adapter import Adapter, Cost, Output, Steps
from ottad.adapt.alignment import Alignment
from ottad.adapt.calibration import Calibration, load_calibration
from ottad.adapt.conditions import Conditions, Novelty
from ottad.adapt.remedies import Trial, names_conditions
from ottad.adapt.site import Site
from ottad.config.schema import Switch
from ottad.model import norms
from ottad.model.backbone import Pass

_LESSON = 8  # different scenes that one update needs
_PULL = 0.012  # of the way back to the source weights, after each update
_SAVED_PASSES = 40  # kept back from learning, to diagnose the next change at once


class Auto(Adapter):
    """Filter frames as a trial on the frozen model advises (`correct`). With a calibration, also align the norm
    layers on varied scenes (`align`), and take the conditions' bias out of the logits (`debias`).
    """

    paper = "ottad"
    rationed = True
    optimizer, lr, lr_batch = "quick-adam", 6e-3, None
    statistics = norms.STORED
    correct: Switch = True
    align: Switch = True
    debias: Switch = True
    shared = (*Adapter.shared, "good", "normal")

    def setup(self) -> None:
        given = self.config.calibration and load_calibration(self.config.calibration, self.model)
        self.good = given if given and given.broad else None
        # Any calibration, however narrow, may excuse a symptom that is normal at this site. None may add one.
        self.normal = given.symptoms.clamp(min=0) if given else 0
        self.novelty, self.conditions, self.trial = Novelty(), Conditions(), Trial(self.model)
        self.correct = self.correct and not names_conditions(self.model)
        self.restart()

    def restart(self) -> None:
        super().restart()
        self.site, self.alignment = Site(self.model.classes, self.model.device), Alignment()
        self.steps = 0

    def cost(self, n: int) -> Cost:
        return Cost(n, backward=n if self.good else 0)

    def step(self, x: Tensor, learn: bool) -> Steps:
        weights = self.novelty.weigh(x)
        new = weights == 1
        x, corrections = self.corrected(x, weights) if self.correct else (x, [])
        studied = self.lesson(new) if learn else new & False
        seen, lesson = self.look(x, studied)
        logits = self.debiased(seen, new)
        yield Output(logits, x, corrections, frozen=not self.steps and logits is seen.logits)
        if lesson and self.learning and self.affordable(keep=0) >= len(lesson.logits):
            self.learn(lesson)
        elif self.steps and not self.site.unsure:  # conditions have eased, so let go of what they taught
            self.student.move_toward(self.student.source, min(1.0, len(x) / 256))

    @property
    def learning(self) -> bool:
        return self.align and self.site.unsure and self.site.mix == "varied"

    def lesson(self, new: Tensor) -> Tensor:
        """Which frames to learn from: as many new scenes as can be paid for, if that is enough to be worth it."""
        if not self.learning:
            return new & False
        # The watchdog needs room for a batch. More is saved only later, since the first updates gain the most.
        count = self.affordable(keep=max(len(new) + 2, min(_SAVED_PASSES, 2 * self.steps)), after=len(new))
        return new & (new.cumsum(0) <= count) & (count >= min(_LESSON, int(new.sum())))

    def affordable(self, keep: float, after: int = 0) -> float:
        """How many frames' backward passes can be paid for, `after` some forward ones."""
        backward = self.model.backward_flops(list(self.student.trained)) / self.model.forward_flops
        return (self.allowance.passes(keep) - after) / backward

    def look(self, x: Tensor, studied: Tensor) -> tuple[Pass, Pass | None]:
        """One pass over each frame, with a graph for the `studied` ones alone."""
        how: dict[str, Any] = {"taps": self.learning, "rough": bool(self.learning or self.steps or self.trial.chosen)}
        if not studied.any():
            return (self.student if self.steps else self.model)(x, **how), None
        lesson = self.student(x[studied], grad=True, **how)
        parts = [lesson] if studied.all() else [lesson, self.student(x[~studied], **how)]
        order = (~studied).byte().argsort(stable=True).argsort()
        return Pass(*(torch.cat(field).detach()[order] for field in zip(*parts, strict=True))), lesson

    def corrected(self, x: Tensor, weights: Tensor) -> tuple[Tensor, list[str | None]]:
        trial, before = self.trial, self.trial.chosen
        if not before and not weights.any():
            return x, []
        seen = symptoms.measure(x) - self.normal
        if changed := self.conditions.observe(seen, weights):
            trial.restart()
        trial.note(self.conditions.marked(), drifted=self.conditions.drifted())
        trial.suspicion = not changed and (trial.suspicion or (self.site.unsure and not before))
        trial.run(x, seen, weights, self.allowance.passes() - len(x))
        if changed or trial.chosen != before:
            self.restart()
        x, treated = trial.apply(trial.chosen, x, seen)
        return x, [trial.chosen if each else None for each in treated.tolist()]

    def debiased(self, seen: Pass, new: Tensor) -> Tensor:
        logits = seen.logits
        if self.good is None:
            return logits
        self.alignment.observe(seen.taps[new])
        self.site.observe(logits[new], self.good)
        if self.steps and self.site.mix != "varied":
            self.restart()
        return debias(logits, self.good) if (debias := self.debiasing()) else logits

    def debiasing(self) -> Callable[[Tensor, Calibration], Tensor] | None:
        site = self.site
        if self.debias and site.mix == "varied" and (site.unsure or self.steps):
            return site.recentred
        if self.debias and site.mix == "few" and (site.unsure or self.trial.chosen):
            return site.with_regulars
        return None

    def learn(self, lesson: Pass) -> None:
        assert self.good is not None
        loss = self.alignment.loss(self.site.recentred(lesson.logits, self.good), lesson.taps, self.good)
        if self.descent.gather(loss, len(lesson.logits), at_least=_LESSON):
            self.updates += 1
            self.steps += 1
            self.student.move_toward(self.student.source, _PULL)

    def beyond_weights(self) -> list[str]:
        filtered = [f"the input correction `{self.trial.chosen}`"] if self.trial.chosen else []
        return filtered + ["the correction of the scores"] * bool(self.debiasing())

    def activity(self) -> tuple[str, str]:
        filtered = f"`{self.trial.chosen}` makes the frozen model surer" if self.trial.chosen else ""
        if self.steps:
            return "learning", " and ".join(filter(None, [filtered, "varied scenes still get unsure answers"]))
        if filtered:
            return "correcting", filtered
        if self.debiasing():
            return "correcting", "answers are unsure, so the conditions' bias is taken out of the scores"
        if names_conditions(self.model) or self.trial.erases_evidence():
            return "held back", "the model seems to classify the conditions themselves"
        if self.site.unsure or self.trial.symptomatic:
            return "held back", "frames look degraded, but nothing has proved to help"
        return "idle", "frames look normal"
