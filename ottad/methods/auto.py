"""ottad's own method: correct the input, and learn only where that is likely to help. See docs/auto.md."""

from collections.abc import Callable

from torch import Tensor

from ottad.adapt import symptoms
from ottad.adapt.adapter import Adapter, Cost, Output, Steps
from ottad.adapt.calibration import Calibration, load_calibration
from ottad.adapt.conditions import Conditions, Novelty
from ottad.adapt.losses import entropy, moment_distance
from ottad.adapt.memory import Fifo
from ottad.adapt.remedies import Trial, names_conditions
from ottad.adapt.site import Site
from ottad.config.schema import Switch
from ottad.model import norms
from ottad.model.backbone import Pass

_LESSON = 12  # different scenes that one update needs
_SAVED_PASSES = 40  # kept back from learning, to diagnose the next change at once


class Auto(Adapter):
    """Filter frames as a trial on the frozen model advises (`correct`). With a calibration, also align the norm
    layers on varied scenes (`align`), and take the conditions' bias out of the logits (`debias`).
    """

    paper = "ottad"
    rationed = True
    optimizer, lr, lr_batch = "quick-adam", 1e-2, None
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
        self.site, self.lesson = Site(self.model.classes, self.model.device), Fifo(_LESSON)
        self.steps = 0

    def cost(self, n: int) -> Cost:
        return Cost(n, backward=n if self.good else 0, graph=max(n, _LESSON) if self.good else 0)

    def step(self, x: Tensor, learn: bool) -> Steps:
        weights = self.novelty.weigh(x)
        new = weights == 1
        x, corrections = self.corrected(x, weights) if self.correct else (x, [])
        learn = learn and self.align and self.site.unsure and self.site.mix == "varied"
        # The watchdog needs room for a batch. More is saved only later, since the first updates gain the most.
        keep = max(len(x) + 2, min(_SAVED_PASSES, 4 * self.steps))
        direct = learn and int(new.sum()) >= max(_LESSON, len(x) / 2) and self.affords(len(x), len(x), keep)
        rough = bool(direct or self.steps or self.trial.chosen)
        seen = self.student(x, grad=direct, taps=direct, rough=rough)
        logits = self.debiased(seen.logits, new)
        yield Output(logits, x, corrections, frozen=not self.steps and logits is seen.logits)
        if direct and self.site.mix == "varied" and self.affords(0, len(x), keep=0):
            self.learn(seen)
        elif self.steps and not self.site.unsure:  # conditions have eased, so let go of what they taught
            self.student.move_toward(self.student.source, min(1.0, len(x) / 256))
        elif learn:
            self.lesson.push(x[new])
            if len(self.lesson) == _LESSON > new.sum() and self.affords(_LESSON, _LESSON, keep):
                self.learn(self.student(self.lesson.columns[0], grad=True, taps=True, rough=True))
                self.lesson.clear()

    def corrected(self, x: Tensor, weights: Tensor) -> tuple[Tensor, list[str | None]]:
        trial, before = self.trial, self.trial.chosen
        if not before and not weights.any():
            return x, []
        seen = symptoms.measure(x) - self.normal
        if changed := self.conditions.observe(seen, weights):
            trial.restart()
        trial.levels = self.conditions.marked()
        trial.suspicion = not changed and (trial.suspicion or (self.site.unsure and not before))
        trial.run(x, seen, weights, self.allowance.passes() - len(x))
        if changed or trial.chosen != before:
            self.restart()
        x, treated = trial.apply(trial.chosen, x, seen)
        return x, [trial.chosen if each else None for each in treated.tolist()]

    def debiased(self, logits: Tensor, new: Tensor) -> Tensor:
        if self.good is None:
            return logits
        self.site.observe(logits.detach()[new], self.good)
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

    def affords(self, forward: int, backward: int, keep: int) -> bool:
        ratio = self.model.backward_flops(list(self.student.trained)) / self.model.forward_flops
        return self.allowance.passes(keep) >= forward + ratio * backward

    def learn(self, seen: Pass) -> None:
        assert self.good is not None
        loss = entropy(self.site.recentred(seen.logits, self.good)).mean()
        if self.descend(loss + 30 * moment_distance(seen.taps, self.good.tap_mean, self.good.tap_std), len(seen.taps)):
            self.steps += 1
            self.student.move_toward(self.student.source, 0.03)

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
        if self.site.unsure or any(self.trial.levels):
            return "held back", "frames look degraded, but nothing has proved to help"
        return "idle", "frames look normal"
