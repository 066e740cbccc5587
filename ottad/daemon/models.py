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
        files = [*model_files(each.model), *filter(None, [setup.calibration])]
        stamps.setdefault(setup.model, {}).update({file: stamp([file]) for file in files})
    models = {}
    for key in stamps.keys() & before.models if before else ():
        assert before
        if all(before.stamps[key].get(file, now) == now for file, now in stamps[key].items()):
            models[key], stamps[key] = before.models[key], {**before.stamps[key], **stamps[key]}
    if before and len(models) == len(stamps) and feeds.keys() <= before.planner.needs.keys():
        return before
    for setup, each in feeds.items():
        models[setup.model] = models.get(setup.model) or open_model(each)
    return Loaded(models, open_planner(config, models), stamps)
