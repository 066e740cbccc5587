"""Everything that the daemon says: to ZeroMQ, to MQTT, to the log, and to the live page."""

import logging
import math
import threading
import time
from collections import defaultdict, deque
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING

from ottad.bus.changes import ChangeDetector
from ottad.bus.messages import Class, Event, Message, Prediction
from ottad.bus.mqtt import MqttOutput
from ottad.bus.publisher import Publisher
from ottad.bus.spells import Spell
from ottad.config.schema import Config
from ottad.files import as_text
from ottad.types import Frame, Pixels
from ottad.views import view_name

if TYPE_CHECKING:
    from torch import Tensor

    from ottad.engine.answers import Answers
    from ottad.model.network import Network

_QUIET_S, _LATELY_S = 60.0, 5.0
_ROUTINE = ("source_restored", "state_resumed", "reloaded", "frozen", "resumed", "reliable", "source_seeing", "grown")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preview:
    """Of a source with no regions. References only: nothing is encoded until someone looks."""

    pixels: Pixels
    seen: "Tensor | None"


class Outputs:
    def __init__(self, config: Config, stack: ExitStack) -> None:
        self.publisher = Publisher(config.publish, stack)
        self.latest: dict[str, Prediction] = {}  # by view
        self.previews: dict[str, Preview] = {}
        self.events: deque[Event] = deque(maxlen=30)
        self._latencies: deque[tuple[float, float]] = deque(maxlen=256)  # when, and how many milliseconds
        self._spells: dict[str, Spell] = defaultdict(Spell)
        self._config = config.publish
        self._mqtt = config.mqtt and MqttOutput(config.mqtt, config.state.dir, stack)
        self._changes: dict[str, ChangeDetector] = defaultdict(lambda: ChangeDetector(self._config.change_frames))
        self._interrupted: dict[str, float] = {}
        self._telling = threading.Lock()
        self._logged: dict[tuple[str, str | None], tuple[float, int]] = {}

    def send(self, message: Message) -> None:
        self.publisher.send(message)
        if self._mqtt:
            self._mqtt.send(message)

    def predictions(self, frames: list[Frame], answers: "Answers", model: "Network") -> None:
        names, top = model.aliases, model.scores(answers.logits).topk(min(self._config.top_k, model.classes))
        present = (answers.logits > 0).tolist() if model.multi_label else None
        for row, (scores, indexes) in enumerate(zip(top.values.tolist(), top.indices.tolist(), strict=True)):
            frame, note = frames[row], answers.notes[row]
            classes = [
                Class(index=i, label=names[i][0], score=round(s, 6)) for i, s in zip(indexes, scores, strict=True)
            ]
            prediction = Prediction(
                source=frame.source,
                region=frame.region or None,
                frame=frame.index,
                captured_at=frame.captured_at,
                latency_ms=round((time.monotonic() - frame.arrived) * 1000, 2),
                top=[] if note.health == "invalid" else classes,
                active=[each[0] for each in compress(names, present[row])] if present else None,
                model_version=note.version,
                health=note.health,
                correction=note.correction,
                reliable=note.doubt is None,
                reused=note.reused,
                file=frame.file and as_text(frame.file),
                tag=frame.tag,
            )
            self._publish(prediction, note.doubt, frame.arrived)
        if not frame.region:
            before = self.previews.get(frame.source)
            seen = before.seen if before and answers.last_seen is None else answers.last_seen
            self.previews[frame.source] = Preview(frame.pixels, seen)

    def _publish(self, prediction: Prediction, doubt: str | None, arrived: float) -> None:
        view = prediction.view
        self.publisher.send(prediction)
        self.latest[view] = prediction
        self._latencies.append((arrived + prediction.latency_ms / 1000, prediction.latency_ms))
        with self._telling:
            changes = self._changes[view]
            if arrived > self._interrupted.get(prediction.source, -math.inf) and (
                change := changes.observe(prediction)
            ):
                self.send(change)
            turned = (spell := self._spells[view]).observe(doubt, arrived)
            if self._mqtt:
                self._mqtt.show(view, None if spell.reason else changes.state)
        if turned:
            kind = "unreliable" if spell.reason else "reliable"
            self.event(kind, spell.reason or "answers can be acted on again", prediction.source, prediction.region)

    def interrupt(self, source: str) -> None:
        """What its views showed until now says nothing of what they will show next."""
        with self._telling:
            self._interrupted[source] = time.monotonic()
            for view, changes in self._changes.items():
                if view.partition("/")[0] == source:
                    changes.interrupt()
                    if self._mqtt:
                        self._mqtt.show(view, None)

    def latency_ms(self) -> float:
        """The worst of late, or 0 if nothing was published."""
        return max((ms for at, ms in self._latencies.copy() if time.monotonic() - at < _LATELY_S), default=0)

    def unreliable(self, view: str) -> str | None:
        """Why, during a spell of unreliable answers."""
        return spell.reason if (spell := self._spells.get(view)) else None

    def event(
        self, kind: str, reason: str, source: str | None = None, region: str | None = None, tag: str | None = None
    ) -> None:
        """Every event is published. Repeats within a minute are only counted in the log."""
        reason = as_text(reason)
        event = Event(at=time.time(), kind=kind, reason=reason, source=source, region=region, tag=tag)
        if source and kind == "source_lost":
            self.interrupt(source)
        self.send(event)
        self.events.append(event)
        last, skipped = self._logged.get((kind, source), (-math.inf, 0))
        if time.monotonic() - last < _QUIET_S and kind not in ("reloaded", "reload_rejected"):
            self._logged[kind, source] = last, skipped + 1
            return
        self._logged[kind, source] = time.monotonic(), 0
        more = f" ({skipped} more since it was last logged)" if skipped else ""
        level = logging.INFO if kind in _ROUTINE else logging.WARNING
        log.log(level, "%s%s: %s%s", kind, f" {view_name(source, region)}" if source else "", reason, more)
