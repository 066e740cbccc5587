"""Every topic and message. On the wire: two ZeroMQ frames, the topic and then one JSON object."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from ottad.views import view_name


class Record(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True, serialize_by_alias=True, protected_namespaces=())


class Message(Record):
    family: ClassVar[str]
    schema_version: Literal[1] = Field(default=1, alias="schema")
    run: str = Field(default="", description="Differs for each start of the daemon.")
    seq: int = Field(
        default=0, description="Counts from 0 on each topic. A gap means that the transport lost messages."
    )

    @property
    def topic(self) -> str:
        return f"{self.family}/"


class OfView(Message):
    source: str
    region: str | None = Field(default=None, description="Null for a source with no regions.")

    @property
    def view(self) -> str:
        return view_name(self.source, self.region)

    @property
    def topic(self) -> str:
        return f"{self.family}/{self.view}/"


class Class(Record):
    index: int
    label: str
    score: float


class Prediction(OfView):
    family = "prediction"
    frame: int = Field(description="The position in the source, dropped frames included.")
    captured_at: float = Field(description="Unix seconds.")
    latency_ms: float
    top: list[Class] = Field(description="Best first. Empty if `health` is `invalid`.")
    active: list[str] | None = Field(default=None, description="For a multi-label head: each label scored over a half.")
    model_version: int = Field(description="0 for the source weights, or else updates since the last rollback.")
    health: str
    correction: str | None = Field(default=None, description="The filter that `auto` applied to this frame.")
    reliable: bool = Field(default=True, description="False when the answer shouldn't be acted on.")
    reused: bool = Field(default=False, description="The view hasn't changed, so this is the answer before it.")
    file: str | None = Field(default=None, description="For an image: its name in the source's folder.")
    tag: str | None = Field(default=None, description="For a pushed image: the tag that it came with.")


class Change(OfView):
    family = "change"
    frame: int = Field(description="The first frame of the new class.")
    captured_at: float
    previous: Class | None = Field(description="Null for a view's first class.")
    current: Class
    active: list[str] | None = None


class Event(Message):
    family = "event"
    at: float
    kind: str
    reason: str
    source: str | None = None
    region: str | None = None
    tag: str | None = Field(default=None, description="Of the push that was refused.")

    @property
    def topic(self) -> str:
        return f"{self.family}/{self.kind}/"


class RegionStatus(Record):
    model: str
    health: str | None = Field(description="Of its last prediction.")
    unreliable: str | None


class SourceStatus(Record):
    uri: str = Field(description="Without credentials, path or query.")
    state: Literal["starting", "running", "lost", "finished", "failed"]
    read: int
    published: int
    queued: int
    drops: dict[str, int]
    frames_per_s: float
    watchdog: str
    activity: str = Field(description="idle, correcting, learning or held back.")
    why: str
    blind: str | None = Field(default=None, description="Why, while the camera is covered or hung.")
    unreliable: str | None = Field(default=None, description="Why, during a spell of unreliable answers.")
    updates: int
    rollbacks: int
    regions: dict[str, RegionStatus] = Field(default_factory=dict)


class Use(Record):
    used: float
    limit: float | None
    note: str | None = Field(default=None, description="Why `used` is over `limit`, if it is.")


class Status(Message):
    family = "status"
    at: float
    health: Literal["ok", "degraded", "stalled"]
    model: str
    method: str
    device: str
    frozen: bool = Field(description="Whether `ottad freeze` is in force.")
    sources: dict[str, SourceStatus]
    rates: dict[str, float]
    drops: dict[str, int]
    budget: dict[str, Use]


FAMILIES: dict[str, type[Message]] = {kind.family: kind for kind in (Prediction, Change, Event, Status)}


def json_schema() -> dict[str, Any]:
    return TypeAdapter(Prediction | Change | Event | Status).json_schema()
