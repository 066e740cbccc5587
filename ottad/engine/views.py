"""What the engine remembers of each view between batches. One batch may hold frames of many."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ottad.auto import look
from ottad.engine.answers import Answers, Note
from ottad.engine.images import Images
from ottad.model.network import Network
from ottad.types import Light
from ottad.watchdog.reliability import Evidence, Reliability


class Views:
    """`names` are always those of a batch's views, row by row."""

    def __init__(self, model: Network, normal: look.Normal | None) -> None:
        self._model, self._normal = model, normal
        self._reliability: dict[str, Reliability] = defaultdict(lambda: Reliability(model.choices))
        self._scenes: dict[str, int | None] = {}
        self._last: dict[str, tuple[Any, Note]] = {}

    def forget_answers(self) -> None:
        """After the weights change."""
        self._scenes.clear()
        self._last.clear()

    def forget(self) -> None:
        self.forget_answers()
        self._reliability.clear()

    def unchanged(self, names: Sequence[str], scenes: Sequence[int | None], health: Sequence[str]) -> list[bool]:
        """Whether each frame is of the scene that its view's last answer was for."""
        still = []
        for name, scene, flag in zip(names, scenes, health, strict=True):
            still.append(flag == "ok" and scene is not None and scene == self._scenes.get(name))
            if flag != "frozen":
                self._scenes[name] = scene if flag == "ok" else None
        return still

    def repeat(self, names: Sequence[str], answers: Answers, wanted: list[bool]) -> None:
        """Give the `wanted` rows the answer that their view had before them."""
        logits = answers.logits.numpy()
        for row, name in enumerate(names):
            if wanted[row] and name in self._last:
                logits[row], note = self._last[name]
                answers.notes[row] = note._replace(health=answers.notes[row].health, reused=True)
            self._last[name] = logits[row], answers.notes[row]

    def conclude(self, names: Sequence[str], answers: Answers, images: Images) -> None:
        """Say which answers can't be relied on."""
        notes, logits = answers.notes, answers.logits.numpy()
        unproved = [row for row, note in enumerate(notes) if note.proved is None and not note.reused]
        lights = dict(zip(unproved, self._lights(images, unproved), strict=True)) if unproved else {}
        tops, scores = ([], []) if all(note.reused for note in notes) else self._model.verdicts(answers.logits)
        for row, (name, note) in enumerate(zip(names, notes, strict=True)):
            if note.reused:
                doubt = self._reliability[name].doubt_again(note.health)
            else:
                evidence = Evidence(note.health, tops[row], scores[row], lights.get(row, "good"), note.proved)
                doubt = self._reliability[name].doubt(evidence)
            notes[row] = note._replace(doubt=doubt)
            self._last[name] = logits[row], notes[row]

    def _lights(self, images: Images, rows: list[int]) -> list[Light]:
        looks = look.measure(images.given(rows) or look.as_pixels(images[rows]))
        usual = self._normal.holds(looks) if self._normal else [False] * len(looks)
        return ["good" if excused else light for light, excused in zip(look.lights(looks), usual, strict=True)]
