"""Every config key, with its type, range, default and meaning."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)

from ottad.config import places, uris
from ottad.config.fields import (
    Count,
    File,
    Name,
    NonNegative,
    Number,
    Positive,
    Roi,
    Section,
    Whole,
    key,
)
from ottad.config.fields import Fraction as Fraction
from ottad.config.fields import Switch as Switch
from ottad.config.model import ModelConfig as ModelConfig

MAX_VIEWS = 1024
DEFAULT_ENDPOINT = "tcp://127.0.0.1:5555"


def _unquoted(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _refuse_twins(names: list[str], things: str) -> None:
    if twice := next((name for name, count in Counter(names).items() if count > 1), None):
        raise ValueError(f"has two {things} named `{twice}`")


def _off(value: Any) -> Any:
    return None if value is False or str(value).lower() in ("off", "no", "false") else value


class RegionConfig(Section):
    name: Name = key(..., "Letters, digits, `_`, `-` and `.`.")
    roi: Roi = key(..., "`[left, top, width, height]` as fractions of the rotated frame.")
    model: ModelConfig | None = key(None, "Its own model, with the keys of `model`. Default: the source's.")
    calibration: File | None = key(None, "Its own. Default: the source's, if the model is too.")


def _as_written(schema: dict[str, Any]) -> None:
    """In a file, a source may be a bare URI, and needs no name."""
    schema.update(type=["object", "string", "integer"], required=["uri"])
    schema["properties"]["uri"]["type"] = ["string", "integer"]


class SourceConfig(Section):
    model_config = ConfigDict(json_schema_extra=_as_written)
    name: Name = key(..., "Letters, digits, `_`, `-` and `.`. Default: the file's name, or `cam0`, `cam1`, ...")
    uri: str = key(..., "A stream or snapshot URL, a camera's number, a video, a folder, or an endpoint to push to.")
    watch: bool = key(False, "For a folder: keep taking pictures as they are uploaded, each once.")
    password_env: str | None = key(None, "The environment variable that holds the camera's password.")
    password_credential: str | None = key(None, "The systemd credential that holds it.")
    rotate: Annotated[Literal[0, 90, 180, 270], BeforeValidator(_unquoted)] = key(0, "Degrees clockwise.")
    roi: Roi | None = key(None, "`[left, top, width, height]` as fractions of the rotated frame.")
    regions: list[RegionConfig] = key(list, "Parts of the frame that each get their own answers.", max_length=MAX_VIEWS)
    model: ModelConfig | None = key(None, "Its own model, with the keys of `model`.")
    calibration: File | None = key(None, "Its own. Default: `adapt.calibration`, unless it has its own model.")
    max_fps: Positive | None = key(
        None, "Take at most this many frames a second of a camera's or video's time. Snapshots: 1."
    )
    timeout_s: Positive = key(5.0, "A live source that is silent this long is reopened.")
    certificate: File | None = key(None, "For `https` and `rtsps`: the camera's own, or its authority's, as PEM.")
    size: tuple[Count, Count] | None = key(
        None, "`[width, height]` to ask of a USB camera. Its default is often 640 by 480."
    )
    fps: Positive | None = key(None, "The frame rate to ask of it.")
    format: str | None = key(None, "The format to ask of it, such as `MJPG`.", pattern=r"^[A-Za-z0-9]{3,4}$")

    @field_validator("uri")
    @classmethod
    def _uri(cls, uri: str, info: ValidationInfo) -> str:
        return uris.normalise(uri, info.context or Path())

    @field_validator("watch")
    @classmethod
    def _of_a_folder(cls, watch: bool, info: ValidationInfo) -> bool:
        if watch and uris.is_live(info.data.get("uri", "")):
            raise ValueError("is only for a folder")
        return watch

    @field_validator("size", "fps", "format")
    @classmethod
    def _of_a_device(cls, value: Any, info: ValidationInfo) -> Any:
        uri = info.data.get("uri", "0")
        if not uris.is_device(uri) or uri.startswith("gstreamer:"):
            raise ValueError("is only for a camera's number or device path; to take fewer frames, set `max_fps`")
        return value

    @field_validator("regions")
    @classmethod
    def _regions(cls, regions: list[RegionConfig], info: ValidationInfo) -> list[RegionConfig]:
        _refuse_twins([region.name for region in regions], "regions")
        if regions and info.data.get("roi"):
            raise ValueError("can't go with the source's `roi`; each region has its own, of the whole frame")
        return regions


class AdaptConfig(Section):
    method: str = key("auto", "One of `ottad methods`.")
    lr: Positive | None = key(None, "Used as given. Default: the method's, scaled to the batch.")
    optimizer: Literal["sgd", "adam"] | None = key(None, "Default: the method's.")
    trainable: Literal["norm", "all"] | None = key(None, "Default: the method's.")
    calibration: File | None = key(None, "From `ottad calibrate`. Default: the one in the model's folder.")
    options: dict[str, Any] = key(dict, "The method's own options: see `ottad methods NAME`.")
    per_source: bool = key(True, "`false` makes all sources share one adapted state.")
    seed: Whole = key(0, "Seeds augmentation and replay's order.", lt=2**32)


class BudgetConfig(Section):
    max_batch: Count = key(16, "A batch closes at this many frames.", le=1024)
    max_wait_ms: NonNegative = key(50.0, "Or when its first frame has waited this long.", le=60_000)
    compute_ratio: Annotated[float, Number] = key(1.3, "`auto` only: all FLOPs over those of plain inference.", ge=1)
    reuse: bool = key(True, "`auto` and `source`: a view that hasn't changed keeps its answer.")
    gflops_per_s: Positive | None = key(None, "Over any 10 s. A multiply-add counts as two.")
    memory_mb: Positive | None = key(None, "For the process tree and the GPU together, in millions of bytes.")
    latency_ms: Positive | None = key(None, "From capture to publication, for live sources.")


class WatchdogConfig(Section):
    enabled: bool = key(True, "Non-finite scores are withheld even when this is off.")
    probe_every: Count = key(16, "At least one frame in this many is also shown to the frozen model.")
    overturn_share: Fraction = key(
        0.025, "Of answers, the most that a published method may change while frames come in runs. 1 is no limit."
    )
    patience: Count = key(3, "After this many rollbacks close together, back off.")
    backoff_frames: Count = key(1024, "How long the first back-off serves the frozen model. It doubles.")


class CurveConfig(Section):
    secret_key: File = key(..., "The daemon's `.key_secret` file from `ottad keys`.")
    clients: File = key(..., "A folder with the `.key` file of each subscriber that may listen.")


class PublishConfig(Section):
    endpoint: str = key(DEFAULT_ENDPOINT, "`tcp://ADDRESS:PORT` or `ipc://PATH`.")
    wait_for_subscriber: bool = key(False, "File sources start once someone listens.")
    top_k: Count = key(5, "Classes in each prediction.", le=100)
    change_frames: Count = key(5, "A new class must hold this many frames in a row to count as a change.")
    curve: CurveConfig | None = key(None, "Encrypts, and admits only the listed subscribers.")

    @field_validator("endpoint")
    @classmethod
    def _endpoint(cls, endpoint: str) -> str:
        return places.checked_endpoint(endpoint)


class MqttConfig(Section):
    host: str = key(..., "The broker.", min_length=1)
    port: Count = key(1883, "Its port.", le=65535)
    username: str | None = key(None, "The account.")
    password_env: str | None = key(None, "The environment variable that holds its password.")
    password_credential: str | None = key(None, "The systemd credential that holds it.")
    tls: bool = key(False, "Verified against the system's certificates.")
    prefix: str = key("ottad", "Starts every topic. Give each daemon on a broker its own.", pattern=r"^[\w/-]+$")
    discovery_prefix: str = key("homeassistant", "Home Assistant's.", pattern=r"^[\w/-]+$")


class ControlConfig(Section):
    endpoint: str | None = key(None, "`ipc://PATH`. Default: `control` in the runtime directory.")

    @field_validator("endpoint")
    @classmethod
    def _endpoint(cls, endpoint: str) -> str:
        places.socket_path(endpoint)
        return endpoint


class HttpConfig(Section):
    listen: Annotated[str | None, BeforeValidator(_off, str | bool | None)] = key(
        "127.0.0.1:9555", "`ADDRESS:PORT`, or `off`."
    )
    hosts: list[str] = key(list, "Host names, besides `localhost` and IP addresses, that the page may be opened under.")

    @field_validator("listen")
    @classmethod
    def _listen(cls, listen: str | None) -> str | None:
        if listen is not None:
            places.host_and_port(listen)
        return listen


class StateConfig(Section):
    dir: File = key(places.state_directory, "Default: the state directory.")
    save_every_s: Positive = key(600.0, "Changed state is saved this often, and at exit.")


class ReviewConfig(Section):
    enabled: bool = key(False, "Keep a sample of frames, for a person to file under their classes on the page.")
    frames: Count = key(100, "The most that wait, in memory.", le=1000)
    dir: File | None = key(None, "Where filed frames go. Default: `review` in `state.dir`.")


class ReplayConfig(Section):
    protocol: Literal["camera", "continual", "reset", "gradual", "mixed", "correlated"] | None = key(
        None, "The order of play. Default: `camera` for your own recordings, and `continual` for benchmarks."
    )
    fps: Positive | None = key(None, "The camera's rate. Default: the source's `max_fps`, or the video's own.", le=1e4)
    source: str | None = key(None, "Whose views, model and calibration to use: `SOURCE` or `SOURCE/REGION`.")
    precut: bool = key(False, "The images are rotated and cropped already.")
    spans: File | None = key(None, "A video's labels. Default: the CSV file beside it, with its name.")
    loops: Count = key(1, "Times through the stream, with no reset between.")
    corrupt: list[str] = key(list, "Corruptions to apply to a clean set, or `[all]`.")
    severity: Count = key(5, "For corrupted sets and `corrupt`.", le=5)
    dirichlet: NonNegative = key(0.1, "Concentration for `correlated`. 0 sorts by class.")
    domains: list[str] = key(list, "Play only these, in this order.")
    limit: Count | None = key(None, "At most this many frames of each domain.")


class SweepConfig(Section):
    runs: list[dict[str, Any]] = key(list, "Each run's dotted keys and values.")
    grid: dict[str, list[Any]] = key(dict, "Dotted keys with lists of values. Every run is crossed with each.")
    only_suited: bool = key(False, "Leave out a method that can't work on the model. `--methods all` sets it.")
    keep_weights: bool = key(False, "Keep each run's last state, with a config that `ottad export` takes.")


class Config(Section):
    model: ModelConfig = Field(default_factory=ModelConfig)
    sources: list[SourceConfig] = Field(default_factory=list, max_length=MAX_VIEWS)
    adapt: AdaptConfig = Field(default_factory=AdaptConfig)
    budget: BudgetConfig = Field(default_factory=BudgetConfig)
    watchdog: WatchdogConfig = Field(default_factory=WatchdogConfig)
    publish: PublishConfig = Field(default_factory=PublishConfig)
    mqtt: MqttConfig | None = None
    control: ControlConfig = Field(default_factory=ControlConfig)
    http: HttpConfig = Field(default_factory=HttpConfig)
    state: StateConfig = Field(default_factory=StateConfig)
    review: ReviewConfig = Field(default_factory=ReviewConfig)
    replay: ReplayConfig = Field(default_factory=ReplayConfig)
    sweep: SweepConfig = Field(default_factory=SweepConfig)

    @property
    def review_dir(self) -> Path:
        return self.review.dir or self.state.dir / "review"

    @field_validator("sources", mode="before")
    @classmethod
    def _named(cls, sources: Any) -> Any:
        """A bare URI is a source too, and a source with no name gets one that no other has."""
        if not isinstance(sources, list) or len(sources) > MAX_VIEWS:
            return sources
        sources = [{"uri": source} if isinstance(source, str | int) else source for source in sources]
        entries = [source for source in sources if isinstance(source, dict)]
        for position, source in enumerate(sources):
            if isinstance(source, dict) and source.get("name") is None:
                taken = {str(other.get("name")) for other in entries}
                source["name"] = uris.default_name(str(source.get("uri")), position, taken)
        return sources

    @field_validator("sources")
    @classmethod
    def _distinct(cls, sources: list[SourceConfig]) -> list[SourceConfig]:
        _refuse_twins([source.name for source in sources], "sources")
        if (views := sum(len(source.regions) or 1 for source in sources)) > MAX_VIEWS:
            raise ValueError(f"has {views} views, and the limit is {MAX_VIEWS}")
        return sources
