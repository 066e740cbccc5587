"""Recording what good conditions look like."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from ottad import methods
from ottad.adapt.features import Spread
from ottad.auto import look, symptoms
from ottad.auto.bank import LEAST_PER_CLASS, Bank
from ottad.auto.calibration import FLOOR_QUANTILE, Calibration
from ottad.auto.conditions import Novelty
from ottad.auto.rehearsal import Rehearsal, finish, obstacle
from ottad.auto.site import variety
from ottad.backends.backbone import Backbone
from ottad.config.feeds import Feed
from ottad.config.schema import AdaptConfig
from ottad.errors import UsageError
from ottad.methods.sourced import WARM_UP_BATCH, WARM_UP_EPOCHS, Extending
from ottad.model.network import Weights
from ottad.stream import images
from ottad.stream.geometry import Cutter
from ottad.stream.opening import Opening
from ottad.stream.splitter import Shot, Splitter, cutters_of
from ottad.stream.video import VideoProcess
from ottad.types import FEW_CLASSES, Pixels
from ottad.views import WHOLE

MOST_FRAMES = 1024
KEPT_FRAMES = 384
_STEPS = 160
_BATCH = 16
_VIDEO_FPS = 5
log = logging.getLogger(__name__)


def calibrate(model: Backbone, place: Path, feed: Feed | None = None, users: Sequence[AdaptConfig] = ()) -> Calibration:
    """From the images and videos at `place`, cut into `feed`'s views. New scenes count, repeats don't.

    Those of its `users` that add parameters to the network get them warmed up.
    """
    kinds = ((methods.find(each.method), each.model_copy(update={"calibration": None})) for each in users)
    cold = [kind(model, config) for kind, config in kinds if issubclass(kind, Extending)]
    frames = _sample(place, cutters_of(feed, model.input) if feed else {WHOLE: Cutter(model.input)})
    warmed = {method.config.method: _warm_up(method, frames) for method in cold}
    return replace(calibration_of(model, frames, _rehearse), warmed=warmed)


def calibration_of(
    model: Backbone, frames: list[Pixels], rehearse: Callable[[Backbone, Bank], Weights | None]
) -> Calibration:
    novelty, columns = Novelty(), []
    for start in tqdm(range(0, len(frames), _BATCH), desc="calibrating", unit="batch", leave=False, disable=None):
        x = model.to_images(batch := frames[start : start + _BATCH])
        seen = model(x, stage_features=True)
        columns.append((novelty.weigh(x).to(x.device) == 1, symptoms.measure(x), look.measure(batch), *seen))
    new, measured, looks, logits, features, stage_features = map(torch.cat, zip(*columns, strict=True))
    bank = None
    if not obstacle(model):
        pixels = [torch.tensor(frame).permute(2, 0, 1) for frame in frames]
        bank = Bank.choose(pixels, logits.cpu(), features.cpu(), looks, KEPT_FRAMES)
    rehearsed = rehearse(model, bank) if bank else None
    spread = Spread.of(features, logits.argmax(1))
    stage_features, logits = stage_features[new], logits[new]
    return Calibration(
        scenes=new.sum(),
        variety=torch.tensor(variety(logits[torch.randperm(len(logits), generator=torch.Generator())])),
        confidence=logits.softmax(1).amax(1).mean(),
        symptoms=measured.mean(0),
        tap_mean=stage_features.mean(0),
        tap_std=stage_features.std(0, correction=0),
        logit_mean=logits.mean(0),
        logit_floor=logits.quantile(FLOOR_QUANTILE, dim=0),
        normal=look.Normal.of(looks),
        bank=bank if rehearsed else None,
        rehearsed=rehearsed,
        spread=spread,
    )


def describe(calibration: Calibration, model: Backbone) -> str:
    """What the user should know about the file."""
    if bank := calibration.bank:
        said = f"It holds {len(bank.pixels)} of your pictures, so only you can read it. Keep it private."
        missing = [names[0] for names, covered in zip(model.aliases, bank.covered, strict=True) if not covered]
        if missing:
            said += f"\nToo few frames show {', '.join(missing)}. With them, `auto` could correct more answers."
        return said
    if calibration.broad:
        return "It holds statistics alone, and no pictures."
    if model.classes <= FEW_CLASSES and (why := obstacle(model)):
        return f"The model can't be rehearsed, because {why}. `auto` takes from the file only what is normal here."
    if model.classes <= FEW_CLASSES:
        return (
            f"No rehearsal passed its exam: that takes at least {LEAST_PER_CLASS} clear frames each of two classes. "
            "`auto` takes from it only what is normal here, and won't train on it."
        )
    return "With so few scenes or classes, `auto` takes from it only what is normal here, and won't train on it."


def _rehearse(model: Backbone, bank: Bank) -> Weights | None:
    """Weights for any condition, if they pass their exam."""
    rehearsal = Rehearsal(model, bank, np.random.default_rng(0), sittings=3)
    with tqdm(total=_STEPS, desc="rehearsing", unit="step", disable=None) as bar:
        weights = finish(rehearsal.train(rehearsal.at_random, _STEPS), lambda _: bar.update())
    frozen = finish(rehearsal.examine(None, rehearsal.at_random))
    return None if finish(rehearsal.prove(weights, rehearsal.at_random, frozen)) is None else weights


def _warm_up(method: Extending, frames: list[Pixels]) -> Weights:
    steps = WARM_UP_EPOCHS * -(-len(frames) // WARM_UP_BATCH)
    counted = tqdm(method.warming_up(frames), f"warming up {method.config.method}", steps, unit="step", disable=None)
    return deque(counted, maxlen=1)[0]


def _sample(place: Path, cutters: dict[str, Cutter]) -> list[Pixels]:
    """An even sample of the healthy frames, in order. It thins itself as it goes, so memory stays bounded."""
    if not place.exists():
        raise UsageError(f"{place} doesn't exist")
    files = images.files_under(place, images.SUFFIXES | images.VIDEO_SUFFIXES) if place.is_dir() else [place]
    if len(files) > MOST_FRAMES:
        files = [files[i] for i in np.linspace(0, len(files) - 1, MOST_FRAMES, dtype=int)]
    split, album, counts = Splitter(cutters), images.Album(files), Counter[int]()
    kept: list[tuple[int, Pixels]] = []
    stride = 1
    counted = tqdm(files, "reading", unit="file", disable=None)
    for shot in (shot for file in counted for shot in _read(file, album, split)):
        for view, frame in enumerate(shot.frames):
            if frame.health != "ok":
                continue
            turn = counts[view] + view  # views take turns, so thinning keeps some of each
            counts[view] += 1
            if turn % stride == 0:
                kept.append((turn, frame.pixels.copy()))
            if len(kept) > MOST_FRAMES:
                stride *= 2
                kept = [entry for entry in kept if entry[0] % stride == 0]
    if not kept:
        raise UsageError(f"{place} has no images or video frames that show anything")
    return [pixels for _, pixels in kept]


def _read(file: Path, album: images.Album, split: Splitter) -> Iterator[Shot]:
    try:
        if file.suffix.lower() in images.SUFFIXES:
            yield split(album.read(file))
        else:
            with closing(VideoProcess(Opening(str(file)), split.cutters, max_fps=_VIDEO_FPS)) as video:
                yield from (item for item in video if isinstance(item, Shot))
    except images.BadMediaError as error:
        log.warning("skipping the rest of %s: %s", file, error)
