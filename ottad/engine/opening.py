"""From a config to models that are ready to run, and their planner."""

import logging
from collections.abc import Mapping

import torch

from ottad import methods
from ottad.backends.backbone import Backbone
from ottad.budget.planner import Planner
from ottad.config.feeds import feeds_of
from ottad.config.schema import Config
from ottad.engine.measuring import measure_memory, measure_needs
from ottad.model import runtime

log = logging.getLogger(__name__)


def open_model(config: Config) -> Backbone:
    """Check the method, tune the process, and load the model."""
    methods.find(config.adapt.method).checked_options(config.adapt)
    tight_memory = config.budget.memory_mb is not None
    runtime.tune_process(runtime.pick_device(config.model.device), config.model.threads, tight_memory=tight_memory)
    model = Backbone.load(config.model)
    if tight_memory:  # neither gives its working memory back
        model.graphs.enabled = model.compiled.allowed = False
    where = f"{model.device} in {model.precision}, with {torch.get_num_threads()} threads"
    log.info("%s (%d classes) runs on %s", model.name, model.classes, where)
    return model


def open_models(config: Config) -> dict[str, Backbone]:
    """Each distinct model that a view uses, once, by `Setup.model`."""
    configs = {feed.setup.model: feed.config for feed in feeds_of(config)}
    return {key: open_model(each) for key, each in configs.items()}


def open_planner(config: Config, models: Mapping[str, Backbone]) -> Planner:
    configs = {feed.setup: feed.config for feed in feeds_of(config)}
    needs = {setup: measure_needs(models[setup.model], each) for setup, each in configs.items()}
    return Planner(needs, measure_memory(main_device(models)))


def main_device(models: Mapping[str, Backbone]) -> torch.device:
    """The GPU, if any model is on one."""
    return max((model.device for model in models.values()), key=lambda device: device.type == "cuda")
