"""The plan, for a person."""

import math
import time
from collections.abc import Iterator, Mapping

from ottad.backends.backbone import Backbone
from ottad.budget.planner import Needs, Planner
from ottad.budget.queues import Plan, Queue
from ottad.budget.scheduler import Scheduler
from ottad.config import uris
from ottad.config.feeds import feeds_of
from ottad.config.schema import Config, SourceConfig
from ottad.stream.geometry import Cutter
from ottad.types import InputSpec

_CLASSES_SHOWN = 6


def describe(config: Config, models: Mapping[str, Backbone], planner: Planner) -> Iterator[tuple[str, str]]:
    fit, feeds = planner.fit(config), feeds_of(config)
    yield "sources", ", ".join(map(_source, config.sources)) or "none yet"
    yield "method", config.adapt.method
    yield "memory", f"up to {fit.peak_bytes / 1e6:.0f} MB of {fit.limit_bytes / 1e6:.0f}"
    for setup, plan in fit.plans.items():
        model = models[setup.model]
        yield "model", f"{model.name} on {model.device}, {model.forward_flops / 1e9:.2f} GFLOPs a frame"
        if len(fit.plans) > 1:
            yield "views", str(sum(len(feed.boxes) for feed in feeds if feed.setup == setup))
        names = [names[0] for names in model.aliases[:_CLASSES_SHOWN]]
        yield "classes", f"{model.classes}: {', '.join(names)}{', ...' if model.classes > len(names) else ''}"
        if any(None in feed.boxes.values() for feed in feeds if feed.setup == setup):
            yield "sees", _kept(model.input)
        widest = max(len(feed.boxes) for feed in feeds if feed.setup == setup)
        yield from _pace(config, planner.needs[setup], plan.for_views(widest))


def _source(source: SourceConfig) -> str:
    regions = f", {len(source.regions)} regions" if source.regions else ""
    return f"{source.name} ({uris.redact(source.uri)}{regions})"


def _kept(spec: InputSpec) -> str:
    wide, usual = (math.prod(Cutter(spec).kept(*size)[2:]) for size in ((1080, 1920), (1200, 1600)))
    if wide > 0.999:
        return "all of a frame"
    return f"the centre {wide:.0%} of a 16:9 frame, or {usual:.0%} of 4:3; `model.resize` or a `roi` changes that"


def _pace(config: Config, needs: Needs, plan: Plan) -> Iterator[tuple[str, str]]:
    """With the device to itself."""
    budget, live = config.budget, any(uris.is_live(source.uri) for source in config.sources)
    scheduler, seconds = Scheduler(budget, time.monotonic), Queue(plan, live).seconds if live else None
    batch, update_batch = (scheduler.largest(plan, seconds, learn=learn) for learn in (False, True))
    full_flops = needs.flops(batch, False)
    device_rate = full_flops / (needs.launch_s + full_flops * needs.seconds_per_flop)
    flops_per_s = min(device_rate, (budget.gflops_per_s or math.inf) * 1e9)
    serving, learns = flops_per_s * batch / needs.flops(batch, False), needs.frames_in_graph(1) > 0
    if needs.keeps_ratio:
        updates = f"within {budget.compute_ratio:g} times inference, when they help"
        speed = f"{serving:.0f}, or {serving / budget.compute_ratio:.0f} while it spends all that"
    elif learns and update_batch:
        per_s = flops_per_s / needs.flops(update_batch, True)
        updates = f"up to {per_s:.2g} a second, on up to {update_batch} frames"
        speed = f"{serving:.0f}, or {per_s * update_batch:.0f} with an update on every batch"
    else:
        updates, speed = "none fit the latency bound" if learns else "this method has none", f"{serving:.0f}"
    yield from (("batch size", f"up to {batch}"), ("updates", updates), ("frames/s", f"about {speed}"))
