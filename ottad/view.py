"""What the engine remembers of each source between batches."""

from torch import Tensor

from ottad.adapt.reuse import Stillness
from ottad.answers import Answers, Note
from ottad.auto import look
from ottad.types import Light
from ottad.watchdog.reliability import Evidence, Reliability


class View:
    def __init__(self, classes: int, normal: look.Normal | None) -> None:
        self._normal = normal
        self._reliability = Reliability(classes)
        self.forget_answers()

    def forget_answers(self) -> None:
        """After the weights change."""
        self.stillness = Stillness()
        self._last: tuple[Tensor, Note, Tensor] | None = None

    def repeat(self, answers: Answers, rows: list[int]) -> None:
        """Give these frames the answer of the frame before."""
        for row in rows:
            if row or self._last:
                logits, note, seen = self._last if self._last and not row else self._at(answers, row - 1)
                answers.logits[row] = logits
                answers.notes[row] = note._replace(health=answers.notes[row].health, reused=True)
                if len(rows) == len(answers.notes):
                    answers.last_seen = seen

    def conclude(self, answers: Answers, images: Tensor) -> None:
        """Say which answers can't be relied on."""
        unproved = [row for row, note in enumerate(answers.notes) if note.proved is None and not note.reused]
        lights = dict(zip(unproved, self._lights(images[unproved]), strict=True)) if unproved else {}
        scores, tops = (column.tolist() for column in answers.logits.softmax(1).max(1))
        for row, note in enumerate(answers.notes):
            evidence = Evidence(note.health, tops[row], scores[row], lights.get(row, "good"), note.proved)
            doubt = self._reliability.last_doubt if note.reused else self._reliability.doubt(evidence)
            answers.notes[row] = note._replace(doubt=doubt)
        self._last = self._at(answers, -1)

    def _lights(self, images: Tensor) -> list[Light]:
        looks = look.measure(images)
        usual = self._normal.holds(looks).tolist() if self._normal else [False] * len(looks)
        return ["good" if excused else light for light, excused in zip(look.lights(looks), usual, strict=True)]

    @staticmethod
    def _at(answers: Answers, row: int) -> tuple[Tensor, Note, Tensor]:
        return answers.logits[row], answers.notes[row], answers.last_seen
