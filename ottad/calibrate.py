"""Recording what good conditions look like."""

import logging
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from ottad.adapt import symptoms
from ottad.adapt.calibration import FLOOR_QUANTILE, Calibration
from ottad.adapt.conditions import Novelty
from ottad.adapt.site import variety
from ottad.config.schema import SourceConfig
from ottad.errors import UsageError
from ottad.model.backbone import Backbone
from ottad.stream import images
from ottad.stream.geometry import Cutter
from ottad.stream.health import HealthCheck
from ottad.stream.video import VideoProcess
from ottad.types import Pixels

MOST_FRAMES = 1024
_BATCH = 16
log = logging.getLogger(__name__)


def calibrate(model: Backbone, place: Path, source: SourceConfig | None = None) -> Calibration:
    """From the images and videos at `place`, cut as `source` cuts its frames. New scenes count, repeats don't."""
    cutter = Cutter(model.input, source.rotate, source.roi) if source else Cutter(model.input)
    frames = _sample(place, cutter)
    novelty, columns = Novelty(), []
    for start in tqdm(range(0, len(frames), _BATCH), desc="calibrating", unit="batch", disable=None):
        x = model.to_images(frames[start : start + _BATCH])
        seen = model(x, taps=True)
        columns.append((novelty.weigh(x).to(x.device) == 1, symptoms.measure(x), seen.taps, seen.logits))
    new, measured, taps, logits = map(torch.cat, zip(*columns, strict=True))
    taps, logits = taps[new], logits[new]
    return Calibration(
        scenes=new.sum(),
        variety=torch.tensor(variety(logits[torch.randperm(len(logits), generator=torch.Generator())])),
        confidence=logits.softmax(1).amax(1).mean(),
        symptoms=measured.mean(0),
        tap_mean=taps.mean(0),
        tap_std=taps.std(0, correction=0),
        logit_mean=logits.mean(0),
        logit_floor=logits.quantile(FLOOR_QUANTILE, dim=0),
    )


def _sample(place: Path, cutter: Cutter) -> list[Pixels]:
    """An even sample of the healthy frames, in order. It thins itself as it goes, so memory stays bounded."""
    if not place.exists():
        raise UsageError(f"{place} doesn't exist")
    files = images.files_under(place, images.SUFFIXES | images.VIDEO_SUFFIXES) if place.is_dir() else [place]
    if len(files) > MOST_FRAMES:
        files = [files[i] for i in np.linspace(0, len(files) - 1, MOST_FRAMES, dtype=int)]
    check, kept, stride = HealthCheck(), [], 1
    healthy = (
        p for file in tqdm(files, "reading", unit="file", disable=None) for p in _read(file, cutter) if check(p) == "ok"
    )
    for count, pixels in enumerate(healthy):
        if count % stride == 0:
            kept.append(pixels)
        if len(kept) > MOST_FRAMES:
            kept, stride = kept[::2], 2 * stride
    if not kept:
        raise UsageError(f"{place} has no images or video frames that show anything")
    return kept


def _read(file: Path, cutter: Cutter) -> Iterator[Pixels]:
    try:
        if file.suffix.lower() in images.SUFFIXES:
            yield cutter(images.read_image(file))
        else:
            with closing(VideoProcess(str(file), cutter, max_fps=5)) as video:
                yield from (item.pixels for item in video if not isinstance(item, str))
    except images.BadMediaError as error:
        log.warning("skipping the rest of %s: %s", file, error)
