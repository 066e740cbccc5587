"""Everything that the daemon says: to ZeroMQ, to MQTT, to the log, and to the live page."""

import logging
import math
import time
from collections import defaultdict, deque
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ottad.bus.changes import ChangeDetector
from ottad.bus.messages import Class, Event, Message, Prediction
from ottad.bus.mqtt import MqttOutput
from ottad.bus.publisher import Publisher
from ottad.bus.spells import Spell
from ottad.config.schema import Config
from ottad.types import Frame, Pixels
from ottad.views import view_name

if TYPE_CHECKING:
    from torch import Tensor

    from ottad.engine.answers import Answers

_QUIET_S = 60.0
_ROUTINE = ("source_restored", "state_resumed", "reloaded", "frozen", "resumed", "reliable")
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
        self.latencies_ms: deque[float] = deque(maxlen=256)
        self._spells: dict[str, Spell] = defaultdict(Spell)
        self._config = config.publish
        self._mqtt = config.mqtt and MqttOutput(config.mqtt, stack)
        self._changes: dict[str, ChangeDetector] = defaultdict(lambda: ChangeDetector(self._config.change_frames))
        self._logged: dict[tuple[str, str | None], tuple[float, int]] = {}

    def send(self, message: Message) -> None:
        self.publisher.send(message)
        if self._mqtt:
            self._mqtt.send(message)

    def predictions(self, frames: list[Frame], answers: "Answers", names: list[list[str]]) -> None:
        top = answers.logits.softmax(1).topk(min(self._config.top_k, len(names)))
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
                model_version=note.version,
                health=note.health,
                correction=note.correction,
                reliable=note.doubt is None,
                reused=note.reused,
            )
            self._publish(prediction, note.doubt)
        if not frame.region:
            before = self.previews.get(frame.source)
            seen = before.seen if before and answers.last_seen is None else answers.last_seen
            self.previews[frame.source] = Preview(frame.pixels, seen)

    def _publish(self, prediction: Prediction, doubt: str | None) -> None:
        view = prediction.view
        self.publisher.send(prediction)
        self.latest[view] = prediction
        self.latencies_ms.append(prediction.latency_ms)
        if change := self._changes[view].observe(prediction):
            self.send(change)
        if (spell := self._spells[view]).observe(doubt):
            kind = "unreliable" if spell.reason else "reliable"
            self.event(kind, spell.reason or "answers can be acted on again", prediction.source, prediction.region)

    def unreliable(self, view: str) -> str | None:
        """Why, during a spell of unreliable answers."""
        return spell.reason if (spell := self._spells.get(view)) else None

    def event(self, kind: str, reason: str, source: str | None = None, region: str | None = None) -> None:
        """Every event is published. Repeats within a minute are only counted in the log."""
        reason = reason.encode(errors="backslashreplace").decode()  # a file's name need not be valid text
        event = Event(at=time.time(), kind=kind, reason=reason, source=source, region=region)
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
