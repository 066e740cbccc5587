"""Labelled data, cut into the frames that the daemon would see."""

from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ottad.backends.backbone import Backbone
from ottad.config.feeds import Feed, choose_feed
from ottad.config.schema import Config, ReplayConfig
from ottad.errors import UsageError, suggest
from ottad.files import as_text
from ottad.replay.corrupt import corrupted
from ottad.replay.layouts import read_dataset
from ottad.replay.protocols import Stream
from ottad.replay.samples import Dataset, Labels
from ottad.replay.spans import LabelledVideo, names_videos, read_videos
from ottad.stream.geometry import Cutter
from ottad.stream.images import BadMediaError
from ottad.stream.opening import Opening
from ottad.stream.splitter import Shot, Splitter, cutters_of
from ottad.stream.video import VideoProcess
from ottad.types import FEW_CLASSES, Frame
from ottad.views import WHOLE


class Truth(NamedTuple):
    label: int | None
    domain: str
    identity: tuple[int, int]  # its part of the data and its place there, whatever the order


class Take(NamedTuple):
    """One picture's frames, and what each of them shows."""

    frames: list[Frame]
    truths: list[Truth]
    opens: bool = False  # whether a new batch starts here
    time_s: float | None = None  # in a video


@dataclass(frozen=True)
class Footage:
    cutters: dict[str, Cutter]
    protocol: str
    fps: float | None  # a camera's, if it is known
    length: int | None  # in pictures

    def takes(self) -> Iterator[Take]:
        raise NotImplementedError


@dataclass(frozen=True)
class Pictures(Footage):
    stream: Stream

    def takes(self) -> Iterator[Take]:
        split = Splitter(self.cutters)
        for sample, domain, (part, row), opens in self.stream:
            try:
                frames = split(sample.load()).frames
            except BadMediaError as error:
                raise UsageError(f"{sample.where}: {error}") from None
            labels = [sample.regions.get(frame.region) if sample.regions else sample.label for frame in frames]
            places = enumerate(labels, row * len(frames))
            yield Take(frames, [Truth(label, as_text(domain), (part, place)) for place, label in places], opens)


@dataclass(frozen=True)
class Videos(Footage):
    videos: list[LabelledVideo]
    max_fps: float | None
    limit: int | None

    def takes(self) -> Iterator[Take]:
        for part, video in enumerate(self.videos):
            try:
                with closing(VideoProcess(Opening(str(video.path)), self.cutters, max_fps=self.max_fps)) as decoder:
                    shots = (item for item in decoder if isinstance(item, Shot))
                    for row, shot in enumerate(islice(shots, self.limit)):
                        yield Take(shot.frames, [*_truths(video, shot, part, row)], time_s=shot.time_s)
            except BadMediaError as error:
                raise UsageError(f"{video.path}: {error}") from None


def _truths(video: LabelledVideo, shot: Shot, part: int, row: int) -> Iterator[Truth]:
    for place, frame in enumerate(shot.frames, row * len(shot.frames)):
        span = video.at(frame.region if frame.region in video.spans else WHOLE, shot.time_s)
        yield Truth(span.label if span else None, (span and span.domain) or as_text(video.path.stem), (part, place))


def feed_for(config: Config) -> Feed:
    return choose_feed(config, config.replay.source, precut=config.replay.precut)


def open_footage(data: Path, model: Backbone, feed: Feed) -> Footage:
    """All that is wrong with the labels is found here, before the run."""
    replay = feed.config.replay
    if replay.fps and replay.protocol not in (None, "camera"):
        raise UsageError(f"--fps is for the protocol `camera`, not `{replay.protocol}`")
    if names_videos(data):
        return _videos(read_videos(data, replay.spans, Labels(model.aliases)), model, feed)
    if replay.spans:
        raise UsageError("--spans is for a video")
    dataset = read_dataset(data, model)
    cutters = {WHOLE: Cutter(model.input)} if dataset.benchmark else cutters_of(feed, model.input)
    if not dataset.benchmark:
        for sample in (sample for domain in dataset.domains for sample in domain.samples(0)):
            _check_regions(sample.regions or [WHOLE], feed, sample.where)
    if replay.corrupt:
        if len(cutters) > 1 or any(sample.regions for sample in dataset.domains[0].samples(replay.severity)):
            raise UsageError("`replay.corrupt` takes images with one label each, and one view of them")
        ((region, cut),) = cutters.items()
        dataset, cutters = corrupted(dataset, replay.corrupt, cut), {region: Cutter(model.input)}
    protocol = _protocol(dataset, model, feed.config)
    stream = Stream(dataset, replay.model_copy(update={"protocol": protocol}), feed.config.adapt.seed)
    fps = replay.fps or feed.source.max_fps if protocol == "camera" else None
    return Pictures(cutters, protocol, fps, stream.length, stream)


def _protocol(dataset: Dataset, model: Backbone, config: Config) -> str:
    """With no camera in the config, many classes or a batch size are the marks of a benchmark."""
    if config.replay.protocol or config.replay.fps:
        return config.replay.protocol or "camera"
    like_a_paper = model.classes > FEW_CLASSES or "max_batch" in config.budget.model_fields_set
    return "continual" if dataset.benchmark or (like_a_paper and not config.sources) else "camera"


def _videos(videos: list[LabelledVideo], model: Backbone, feed: Feed) -> Videos:
    replay: ReplayConfig = feed.config.replay
    if replay.corrupt or replay.domains or replay.protocol not in (None, "camera", "continual"):
        raise UsageError("a video plays as it was recorded: --corrupt, --domains and other orders are for images")
    for video in videos:
        for region, spans in video.spans.items():
            _check_regions([region], feed, spans[0].where)
    max_fps = None if replay.fps else feed.source.max_fps
    cutters = cutters_of(feed, model.input)
    return Videos(cutters, replay.protocol or "camera", replay.fps, None, videos, max_fps, replay.limit)


def _check_regions(named: Collection[str], feed: Feed, where: str) -> None:
    source, known = feed.source.name, [region.name for region in feed.source.regions]
    for region in named:
        if region == WHOLE and len(feed.boxes) > 1:
            raise UsageError(
                f"{where}: which of `{source}`'s regions is this label for? Give a `region` column, or "
                f"--source {source}/{known[0]}, or --precut if the images are crops already"
            )
        if region != WHOLE and region not in known:
            more = suggest(region[:80], known) if known else "; give --config with a source that has `regions`"
            raise UsageError(f"{where}: there is no region `{region[:80]}`{more}")
