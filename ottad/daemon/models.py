"""The models in use, and which of them a reload must load again."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ottad.backends.backbone import Backbone
from ottad.budget.planner import Planner
from ottad.config.feeds import feeds_of
from ottad.config.schema import Config
from ottad.engine.opening import open_model, open_planner
from ottad.files import stamp
from ottad.model.loading import model_files


@dataclass(frozen=True)
class Loaded:
    models: dict[str, Backbone]  # by `Setup.model`
    planner: Planner
    stamps: Mapping[str, Mapping[Path, str]]  # of each model's files and calibrations, just before they were read


def load(config: Config, before: Loaded | None = None) -> Loaded:
    """A model stays as it is while its settings and files do."""
    feeds = {feed.setup: feed.config for feed in feeds_of(config)}
    stamps: dict[str, dict[Path, str]] = {}
    for setup, each in feeds.items():
        read = [*model_files(each.model), *filter(None, [setup.calibration])]
        stamps.setdefault(setup.model, {}).update({file: stamp([file]) for file in read})
    models = {}
    for key, files in stamps.items():
        if before and key in before.models and all(before.stamps[key].get(f, now) == now for f, now in files.items()):
            models[key] = before.models[key]
    if before and len(models) == len(stamps) and feeds.keys() <= before.planner.needs.keys():
        return before
    for setup, each in feeds.items():
        models[setup.model] = models.get(setup.model) or open_model(each)
    return Loaded(models, open_planner(config, models), stamps)
