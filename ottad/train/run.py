"""`ottad train`, from start to finish."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from ottad.auto import look, restyle
from ottad.auto.bank import LEAST_PER_CLASS, Bank
from ottad.auto.corrections import names_conditions
from ottad.auto.rehearsal import obstacle
from ottad.backends.backbone import Backbone
from ottad.calibrate import KEPT_FRAMES, calibration_of
from ottad.config.feeds import Feed
from ottad.config.schema import ModelConfig
from ottad.errors import UsageError
from ottad.files import write_atomically
from ottad.model import norms, runtime
from ottad.model.foreign import Foreign
from ottad.model.loading import CALIBRATION, load_network
from ottad.model.network import Network, Weights
from ottad.model.saving import save_for_timm
from ottad.stream.splitter import cutters_of
from ottad.train import folder, variety
from ottad.train.fitting import Fitting
from ottad.train.holding_back import held_back
from ottad.train.pictures import list_examples, read_pictures
from ottad.train.report import Report
from ottad.types import Pixels

SIDE = 128
_LEAST_STEPS, _USUAL_STEPS, _STEPS_PER_PICTURE, _PICTURES_PER_STEP = 40, 340, 1.5, 10
_LAST_SHARE, _LAST_PACE = 0.3, 0.5  # of the steps, which take in the held-back pictures too
_USUAL_SHARE = 0.25  # of a class's largest folder
_SUSPECT_SCORE = 0.6


def train(parents: Sequence[Path], out: Path, feed: Feed, base: str) -> Report:
    folder.check_replaceable(out)
    if len(feed.boxes) > 1:
        which = f"--source {feed.source.name}/{next(iter(feed.boxes))}"
        raise UsageError(f"which region are the folders' classes for? Give one, as in {which}, or --precut for crops")
    classes, examples = list_examples([*dict.fromkeys(parents)])
    files, (labels, origins) = [each.file for each in examples], np.array([each[1:] for each in examples]).T
    model = starting_point(base, classes, feed.config.model)
    (cut,) = cutters_of(feed, model.input).values()
    pictures = read_pictures(files, cut)
    usual = _usual_frames(model, pictures, labels, origins)
    looks = look.measure(pictures)
    conditions = not (names_conditions(model) or variety.differ_in_light(looks, torch.from_numpy(labels)))
    levelled = conditions and not obstacle(model)
    fixed_view = look.share_a_background(torch.cat([look.layouts(model.to_images([each])) for each in usual]))
    views = variety.Variety(fixed_view, conditions, look.Normal.of(look.measure(usual)) if levelled else None)

    fitting, held = Fitting(model, pictures, labels, origins, views), held_back(pictures, labels)
    steps = int(max(min(_LEAST_STEPS + _STEPS_PER_PICTURE * len(files), _USUAL_STEPS), len(files) / _PICTURES_PER_STEP))
    last = round(_LAST_SHARE * steps)
    with tqdm(total=steps, desc="training", unit="step", disable=None) as bar:
        fitting.run(np.flatnonzero(~held), steps - last, 1, bar.update)
        scores = fitting.scores()
        suspects = _suspects(labels, scores, fitting.votes)
        fitting.run(np.arange(len(files)), last, _LAST_PACE, bar.update)

    with folder.replacing(out) as new:
        save_for_timm(model, new, {})
        _calibrate(new, usual, feed.config.model, levelled=levelled)
    notes = (
        [] if conditions else ["Light or weather seems to be what tells these classes apart, so none was simulated."]
    )
    return Report(classes, files, labels, held, scores, suspects, notes)


def starting_point(base: str, classes: list[str], wanted: ModelConfig) -> Network:
    """Of the user's own settings it takes how frames are read, so that they still suit the new model."""
    reading = wanted.model_dump(include={"device", "mean", "std", "resize", "input_size"}, exclude_none=True)
    config = ModelConfig.model_validate({"name": base, "input_size": SIDE, "resize": "squash"} | reading)
    if wanted.scores == "sigmoid":
        raise UsageError("`train` gives each picture one class, and `model.scores` is `sigmoid`")
    runtime.tune_process(runtime.pick_device(config.device), wanted.threads, tight_memory=False)
    if isinstance(net := load_network(config), Foreign):
        raise UsageError(f"--base should be a timm model, and {base} isn't one")
    torch.manual_seed(0)
    net.reset_classifier(len(classes))
    net.pretrained_cfg["label_names"] = classes
    return Network(net, config)


def _usual_frames(model: Network, pictures: list[Pixels], labels: Any, origins: Any) -> list[Pixels]:
    """An even sample of each class. A few added frames tend to be of hard conditions, so they are left out."""
    frames, random = [], np.random.default_rng(0)
    for label in range(model.classes):
        rows = np.flatnonzero(labels == label)
        sizes = np.bincount(origins[rows])
        rows = rows[sizes[origins[rows]] >= _USUAL_SHARE * sizes.max()]
        count = max(min(len(rows), KEPT_FRAMES // model.classes), 2 * LEAST_PER_CLASS)
        sample = [pictures[row] for row in rows[np.arange(count) * len(rows) // count]]
        if count > len(rows):
            sample = look.as_pixels(restyle.moved(model.to_images(sample), random, fixed_view=True))
        frames += sample
    return frames


def _suspects(labels: Any, scores: Any, votes: Any) -> Any:
    """A wrong label may be learned by heart in the end, but the scores that its picture got on the way still show."""
    seen = votes.sum(1, keepdims=True)
    opinions = (scores + votes) / (1 + seen)
    own = opinions[np.arange(len(labels)), labels]
    odds = opinions.max(1) / (opinions.max(1) + own)
    return [row for row in np.argsort(-odds) if odds[row] > _SUSPECT_SCORE]


def _calibrate(new: Path, frames: list[Pixels], wanted: ModelConfig, *, levelled: bool) -> None:
    """On the saved model, read as the daemon will read it. Its training was its rehearsal."""

    def own_weights(model: Backbone, _: Bank) -> Weights | None:
        return {name: model.source[name] for name in norms.trainable_names(model.net, "norm")} if levelled else None

    reading = wanted.model_dump(include={"device", "mean", "std"}, exclude_none=True)
    model = Backbone.load(ModelConfig(name=f"local-dir:{new}", **reading))
    write_atomically(new / CALIBRATION, calibration_of(model, frames, own_weights).to_bytes(model), private=True)
