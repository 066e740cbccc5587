"""`auto` itself: rehearsed weights where there are any, and otherwise what the stream alone can justify."""

import torch
from torch import Tensor

from ottad.adapt.adapter import Cost, Steps
from ottad.adapt.weights import WeightSet
from ottad.auto import gathering, look
from ottad.auto.coach import PIECE, SAMPLE_FRAMES, Coach
from ottad.auto.correcting import Correcting
from ottad.auto.rehearsal import obstacle
from ottad.auto.repertoire import Repertoire
from ottad.auto.second_opinion import SecondOpinion
from ottad.auto.serving import Serving
from ottad.backends.eager import Pass
from ottad.config.schema import Switch
from ottad.watchdog.detectors import Probe

_UNTRAINABLE = "The model has no norm layers that can be trained, so only its input is corrected"
_PASSES_PER_FRAME = 2  # the most that rehearsal takes between two batches, so that the next one isn't kept waiting


class Auto(Correcting):
    """With a few classes, rehearse good frames under simulated conditions (`rehearse`). Until rehearsed weights have
    passed their exam, and with many classes, filter frames (`correct`), align the norm layers on varied scenes
    (`align`), and take the conditions' bias out of the logits (`debias`).
    """

    paper = "ottad"
    reuses = True
    rehearse: Switch = True
    shared = (*Correcting.shared, "coach", "checked")

    def setup(self) -> None:
        super().setup()
        self.repertoire, self.checked = Repertoire(), 0
        self.second_opinion = SecondOpinion(self.model)
        self.coach: Coach | None = None
        if not self.rehearse or obstacle(self.model):
            return
        given = self.given_calibration()
        bank = given.bank if given and given.rehearsed else None
        if given and given.rehearsed and bank:
            self.repertoire.adopt(given.rehearsed, bank, gathered=False)
        self.coach = Coach(self.model, self.repertoire, bank, self.config.seed)

    @property
    def rehearsed(self) -> bool:
        return self.coach is not None and self.repertoire.general is not None

    def cost(self, n: int) -> Cost:
        if self.coach is None:
            return super().cost(n)
        return Cost(n, forward=max(n, PIECE), backward=max(n, PIECE))

    def scratch_bytes(self) -> int:
        if self.coach is None:
            return 0
        frames = 4 * 2 * SAMPLE_FRAMES + (2 * gathering.MOST_FRAMES if self.coach.gathering else 0)
        return frames * 3 * self.model.input.height * self.model.input.width

    def step(self, x: Tensor, learn: bool) -> Steps:
        if self.coach is None or not self.rehearsed:
            yield from super().step(x, learn)
            return
        frames = self.pixels or look.as_pixels(x)
        looks = look.measure(frames)
        self.second_opinion.notice(looks[-1] / self.repertoire.normal.steps)
        serving = Serving(self.model, self.repertoire, x, looks)
        yield serving.answer(self.second_opinion, self.allowance.passes(), version=self.updates + 1)
        self.coach.watch(frames, looks)
        if serving.frozen and self.coach.gathering:
            self.coach.gathering.offer([frames[row] for row in serving.frozen_rows], serving.frozen)

    def saw_frozen(self, x: Tensor, frozen: Pass) -> None:
        if self.coach and self.coach.gathering:
            self.coach.gathering.offer(self.pixels or look.as_pixels(x), frozen)

    def practise(self, frames: int) -> None:
        if self.coach:
            before = self.coach.adoptions
            self.coach.spend(min(self.allowance.passes(keep=frames), _PASSES_PER_FRAME * max(frames, PIECE + 1)))
            self.updates += self.coach.adoptions - before

    def known_answers(self, count: int) -> list[Probe]:
        """Held-back frames in turn, through the weights that served last."""
        if not (self.coach and self.coach.bank):
            return []
        bank, repertoire = self.coach.bank, self.repertoire
        paper = bank.exam_rows
        rows = paper[torch.arange(self.checked, self.checked + count) % len(paper)]
        self.checked += count
        x = repertoire.normal.level(bank.images(rows, self.model.device), bank.looks[rows])
        answers = self.model(x, repertoire.latest).logits.argmax(1)
        scores, labels = bank.logits[rows].softmax(1).max(1)
        return list(map(Probe, answers.tolist(), labels.tolist(), scores.tolist()))

    @property
    def answering(self) -> WeightSet:
        if not (self.rehearsed and (latest := self.repertoire.latest)):
            return self.student
        weights = WeightSet(self.model, [])
        weights.trained = latest
        return weights

    def beyond_weights(self) -> list[str]:
        return ["the input correction `level`"] if self.rehearsed else super().beyond_weights()

    def activity(self) -> tuple[str, str]:
        if self.coach and self.coach.task != "waiting":
            return "learning", f"it is {self.coach.task}"
        if not self.rehearsed:
            activity, why = super().activity()
            return activity, why if self.student.trained else f"{why}. {_UNTRAINABLE}"
        if self.repertoire.unusual:
            return "correcting", "frames look unusual, so weights rehearsed for that answer them"
        return "idle", "frames look normal"
