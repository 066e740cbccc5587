"""A config's views, grouped into feeds: those of one source that have the same model and calibration."""

import hashlib
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ottad.config.schema import Config, ModelConfig, RegionConfig, SourceConfig
from ottad.errors import UsageError, suggest
from ottad.views import ALL_OF_IT, WHOLE, Box

SHARED = "+shared"  # no source can have this name
_READING = {"mean", "std", "resize", "scores"}
log = logging.getLogger(__name__)


class Setup(NamedTuple):
    model: str  # its config, as JSON
    calibration: Path | None

    @classmethod
    def of(cls, config: Config) -> "Setup":
        return cls(config.model.model_dump_json(), config.adapt.calibration)


@dataclass(frozen=True)
class Feed:
    """Its views are batched together, and share an adapted state."""

    name: str
    state_name: str
    source: SourceConfig
    boxes: dict[str, Box | None]  # by region
    config: Config  # with this feed's model and calibration
    setup: Setup


def feeds_of(config: Config) -> list[Feed]:
    """With no sources, there is one that stands for any camera."""
    feeds = []
    for source in config.sources or [SourceConfig(name="camera", uri="0")]:
        own = _with_choices(config, source)
        if not source.regions:
            feeds.append(_feed(config, own, own, source, {WHOLE: source.roi}))
        groups: dict[Setup, tuple[Config, dict[str, Box | None]]] = {}
        for region in source.regions:
            chosen = _with_choices(own, region)
            groups.setdefault(Setup.of(chosen), (chosen, {}))[1][region.name] = region.roi
        feeds += [_feed(config, own, chosen, source, boxes) for chosen, boxes in groups.values()]
    return feeds


def _with_choices(config: Config, place: SourceConfig | RegionConfig) -> Config:
    """A calibration suits one model, so it isn't handed down to another."""
    if place.model is None and place.calibration is None:
        return config
    model = _merged(config.model, place.model) if place.model else config.model
    inherited = config.adapt.calibration if model.model_dump() == config.model.model_dump() else None
    adapt = config.adapt.model_copy(update={"calibration": place.calibration or inherited})
    return config.model_copy(update={"model": model, "adapt": adapt})


def _merged(outer: ModelConfig, inner: ModelConfig) -> ModelConfig:
    given = inner.model_dump(exclude_unset=True) | {"threads": outer.threads}
    if "name" not in given:
        return outer.model_copy(update=given)
    return inner.model_copy(
        update={"device": outer.device, "precision": outer.precision, "backend": outer.backend} | given
    )


def _feed(top: Config, own: Config, chosen: Config, source: SourceConfig, boxes: dict[str, Box | None]) -> Feed:
    setup = Setup.of(chosen)

    def named(base: str, usual: Config) -> str:
        which = f"{chosen.model.name} {chosen.model.checkpoint} {chosen.model.labels} {chosen.model.input_size}"
        which += "".join(map(str, chosen.model.model_dump(include=_READING, exclude_defaults=True).items()))
        digest = hashlib.sha256(ascii((which, chosen.model.device, chosen.model.precision, setup.calibration)).encode())
        return base if setup == Setup.of(usual) else f"{base}+{digest.hexdigest()[:8]}"

    name = named(source.name, own)
    return Feed(name, name if top.adapt.per_source else named(SHARED, top), source, boxes, chosen, setup)


def choose_feed(config: Config, name: str | None, *, precut: bool = False) -> Feed:
    """The views that `--source` means: `SOURCE`, or `SOURCE/REGION`. It may be left out if all sources are alike.

    For images that are `precut`, only the model and calibration matter.
    """
    feeds = feeds_of(config)
    feed = (
        feeds[0] if precut and not name and len({feed.setup for feed in feeds}) == 1 else _chosen(config, feeds, name)
    )
    if precut:
        upright = feed.source.model_copy(update={"rotate": 0, "regions": []})
        return replace(feed, source=upright, boxes={WHOLE: ALL_OF_IT if any(feed.boxes.values()) else None})
    return feed


def _chosen(config: Config, feeds: list[Feed], name: str | None) -> Feed:
    source, _, region = (name or "").strip("/").partition("/")
    names = [each.name for each in config.sources]
    if source and source not in names:
        raise UsageError(f"--source: the config has no source `{source}`{suggest(source, names)}")
    if not source:
        if not _alike(feeds):
            raise UsageError(f"the config's sources differ in their views or models; give --source {_some(names)}")
        source = feeds[0].source.name
    feeds = [feed for feed in feeds if feed.source.name == source]
    regions = {each: feed for feed in feeds for each in feed.boxes if each}
    if region and region not in regions:
        raise UsageError(f"--source: `{source}` has no region `{region}`{suggest(region, regions)}")
    if region:
        return replace(regions[region], boxes={region: regions[region].boxes[region]})
    if len(feeds) == 1:
        return feeds[0]
    if (own := next((feed for feed in feeds if feed.name == source), None)) is None:
        raise UsageError(f"`{source}`'s regions have different models; give --source {source}/{_some([*regions])}")
    log.warning(
        "leaving out regions with another model or calibration: %s", ", ".join(sorted({*regions} - {*own.boxes}))
    )
    return own


def _alike(feeds: list[Feed]) -> bool:
    shapes: dict[str, list[object]] = {}
    for feed in feeds:
        shapes.setdefault(feed.source.name, []).append((feed.source.rotate, feed.boxes, feed.setup))
    first, *others = shapes.values()
    return all(shape == first for shape in others)


def _some(names: list[str]) -> str:
    return f"{names[0]}, or another of {', '.join(names[1:6])}{', ...' if len(names) > 6 else ''}"
