"""A varied sample of frames for a person to file. Only what they file reaches the disk."""

import io
import secrets
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from ottad.config import taught
from ottad.config.schema import Config
from ottad.errors import OttadError
from ottad.files import write_atomically
from ottad.stream.stillness import cells_of
from ottad.types import BLIND, FEW_CLASSES, Frame, Pixels

if TYPE_CHECKING:
    from ottad.engine.answers import Answers
    from ottad.model.network import Network

_ALIKE = 0.12  # closer than this, a frame adds nothing
_UNRELIABLE_WORTH = 4.0
_OF_MANY = 10  # classes offered


@dataclass(frozen=True, eq=False)
class Candidate:
    id: str
    feed: str
    frame: Frame
    labels: list[str]  # that it may be filed under
    answer: str
    reliable: bool
    outline: Any


class Review:
    """Safe from any thread. The candidate on show stays until it is filed or skipped."""

    def __init__(self) -> None:
        self.folder: Path | None = None  # None unless it is enabled
        self._most, self.filed = 0, 0
        self._waiting: dict[Candidate, float] = {}  # with its distance from the nearest, when it came
        self._shown: Candidate | None = None
        self._done: list[tuple[Candidate, Path | None]] = []
        self._lock = threading.RLock()

    def configure(self, config: Config) -> None:
        with self._lock:
            self.folder, self._most = (config.review_dir, config.review.frames) if config.review.enabled else (None, 0)
            if not self.folder:
                self._shown, self._done = None, []
            self._trim()

    def offer(self, feed: str, frames: list[Frame], answers: "Answers", model: "Network") -> None:
        if not self.folder or model.multi_label:
            return
        for frame, note, logits in zip(frames, answers.notes, answers.logits.numpy(), strict=True):
            if note.reused or note.health in BLIND:
                continue
            best = np.argsort(-logits)[:_OF_MANY]
            labels = [model.aliases[index][0] for index in (range(len(logits)) if len(logits) <= FEW_CLASSES else best)]
            answer, outline = model.aliases[best[0]][0], _outline(frame.pixels)
            self._add(Candidate(secrets.token_hex(6), feed, frame, labels, answer, note.doubt is None, outline))

    def _add(self, new: Candidate) -> None:
        """A frame is compared with those of its own answer, so that a rare class isn't lost among its background."""
        with self._lock:
            known = [*self._waiting, *(candidate for candidate, _ in self._done)]
            alike = [each for each in known if (each.feed, each.answer) == (new.feed, new.answer)]
            peers = [each.outline for each in alike if new.reliable or not each.reliable]
            distance = float(np.linalg.norm(np.array(peers) - new.outline, axis=1).min()) if peers else np.inf
            if distance > _ALIKE:
                self._waiting[new] = distance
                self._trim()

    def _rank(self, candidate: Candidate) -> tuple[bool, float]:
        return candidate is self._shown, self._waiting[candidate] * (1 if candidate.reliable else _UNRELIABLE_WORTH)

    def _trim(self) -> None:
        while len(self._waiting) > self._most:
            del self._waiting[min(self._waiting, key=self._rank)]

    def show(self) -> tuple[Candidate | None, int]:
        """The next to file, unreliable ones first, and how many wait."""
        with self._lock:
            if self._shown not in self._waiting:
                self._shown = max(self._waiting, key=lambda each: (not each.reliable, self._rank(each)), default=None)
            return self._shown, len(self._waiting)

    def file(self, id: str, label: str | None) -> None:
        """With no label, it is skipped."""
        with self._lock:
            candidate = self._shown
            if not (self.folder and candidate and candidate.id == id):
                raise OttadError("that frame has been filed already")
            if label is not None and label not in candidate.labels:
                raise OttadError("the model has no such class")
            path = None if label is None else _save(candidate, self.folder / candidate.feed / taught.folder_name(label))
            del self._waiting[candidate]
            self._shown, self._done = None, [*self._done, (candidate, path)][-self._most :]
            self.filed += path is not None

    def undo(self) -> None:
        with self._lock:
            if not self._done:
                raise OttadError("there is nothing to undo")
            candidate, path = self._done.pop()
            if path:
                path.unlink(missing_ok=True)
                self.filed -= 1
            self._shown, self._waiting[candidate] = candidate, np.inf
            self._trim()


def _outline(pixels: Pixels) -> Any:
    """Its layout at any exposure, then its light and colour."""
    small = cells_of(pixels)
    brightness, *colour = small.mean((0, 1))
    layout = small[..., 0].ravel() - brightness
    light = [np.log(brightness + 4) / 2, *np.divide(colour, 64)]
    return np.concatenate([layout / (np.linalg.norm(layout) + len(small)), light])


def _save(candidate: Candidate, folder: Path) -> Path:
    when = time.strftime("%Y%m%d-%H%M%S", time.gmtime(candidate.frame.captured_at))
    Image.fromarray(candidate.frame.pixels).save(png := io.BytesIO(), "PNG")
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(path := folder / f"{when}-{candidate.id}{taught.SUFFIX}", png.getvalue(), private=True)
    return path
