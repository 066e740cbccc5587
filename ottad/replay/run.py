"""Drives the engine through a labelled stream, beside the frozen model."""

import csv
import time
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import TextIO

import torch
from torch import Tensor
from tqdm import tqdm

from ottad.adapt.allowance import ADVANCE_FRAMES
from ottad.answers import Answers
from ottad.backends.backbone import Backbone
from ottad.config.schema import Config
from ottad.engine import Engine
from ottad.errors import UsageError
from ottad.model import runtime
from ottad.replay import scores
from ottad.replay.corrupt import corrupted
from ottad.replay.layouts import read_dataset
from ottad.replay.protocols import Item, Stream
from ottad.stream.geometry import Cutter
from ottad.stream.health import HealthCheck
from ottad.stream.images import BadMediaError
from ottad.types import Frame

FrozenAnswers = dict[int, "array[int]"]
"""The frozen model's top class for each part of a dataset and each row there, or -1 where it isn't known yet."""

_COLUMNS = [
    "frame",
    "loop",
    "domain",
    "label",
    "top1",
    "score",
    "source_top1",
    "model_version",
    "health",
    "correction",
    "reliable",
    "reused",
]
_MOST_ROLLBACKS_LISTED = 1000


def open_stream(data: Path, model: Backbone, config: Config) -> Stream:
    dataset = read_dataset(data, model)
    if config.replay.corrupt:
        dataset = corrupted(dataset, config.replay.corrupt, Cutter(model.input))
    return Stream(dataset, config.replay, config.adapt.seed)


class Replay:
    def __init__(self, model: Backbone, config: Config, stream: Stream, frozen: FrozenAnswers | None = None) -> None:
        self._model, self._config, self._stream = model, config, stream
        self.frozen: FrozenAnswers = {} if frozen is None else frozen
        self.engine = Engine(model, config)
        self._domains: dict[tuple[int, str], scores.Tally] = defaultdict(scores.Tally)
        self._classes: dict[int, scores.Tally] = defaultdict(scores.Tally)
        self._reliable = scores.Tally()
        self._timeline = scores.Timeline()
        self._rollbacks: list[scores.Rollback] = []
        self._frames = self._reused = self._peak_bytes = 0
        self._seconds = self._peak_ratio = 0.0

    def run(self, predictions: TextIO | None = None, *, progress: bool = True) -> scores.Result:
        rows = predictions and csv.writer(predictions)
        if rows:
            rows.writerow(_COLUMNS)
        loops, length = self._config.replay.loops, self._stream.length
        with tqdm(total=length and length * loops, unit="frame", disable=None if progress else True) as bar:
            for loop in range(loops):
                for items, frames in self._read_ahead():
                    played = self._play(loop, items, frames)
                    if rows:
                        rows.writerows(played)
                    bar.update(len(items))
        return self._result()

    def _read_ahead(self) -> Iterator[tuple[list[Item], list[Frame]]]:
        """The next batch is decoded while this one runs, if a core is free for it."""
        cut, check = Cutter(self._model.input), HealthCheck()

        def read(items: list[Item]) -> tuple[list[Item], list[Frame]]:
            frames = []
            for item in items:
                try:
                    pixels = cut(item.sample.load())
                except BadMediaError as error:
                    raise UsageError(f"{item.sample.where}: {error}") from None
                frames.append(Frame(pixels, health=check(pixels)))
            return items, frames

        batches = map(read, _batches(self._stream, self._config.budget.max_batch))
        if self._model.device.type == "cpu" and runtime.cores() <= torch.get_num_threads():
            yield from batches
            return
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(next, batches, None)
            while batch := coming.result():
                coming = reader.submit(next, batches, None)
                yield batch

    def _play(self, loop: int, items: list[Item], frames: list[Frame]) -> list[list[object]]:
        engine = self.engine
        if self._config.replay.protocol == "reset" and items[0].opens:
            engine.reset()
        start = time.perf_counter()
        images = self._model.to_images([frame.pixels for frame in frames])
        answers = engine.predict(images, [frame.health for frame in frames])
        self._note_memory()
        engine.update()
        self._seconds += time.perf_counter() - start
        self._note_memory()
        if engine.allowance.frames >= ADVANCE_FRAMES:
            self._peak_ratio = max(self._peak_ratio, engine.allowance.ratio_so_far)
        if answers.rollback and len(self._rollbacks) < _MOST_ROLLBACKS_LISTED:
            self._rollbacks.append(scores.Rollback(frame=self._frames, reason=answers.rollback))
        best, tops = (column.tolist() for column in answers.logits.softmax(1).max(1))
        rows: list[list[object]] = []
        for row, (item, source_top) in enumerate(zip(items, self._frozen_tops(items, images, answers), strict=True)):
            label, note = item.sample.label, answers.notes[row]
            tallies = [self._domains[loop, item.domain], self._timeline.current()]
            tallies += [self._classes[label]] if label is not None else []
            tallies += [self._reliable] if note.doubt is None else []
            for tally in tallies:
                tally.add(label, tops[row], source_top)
            self._reused += note.reused
            said = [note.version, note.health, note.correction, int(note.doubt is None), int(note.reused)]
            place = [self._frames + row, loop, _as_text(item.domain), label]
            rows.append([*place, tops[row], round(best[row], 6), source_top, *said])
        self._frames += len(items)
        return rows

    def _note_memory(self) -> None:
        """The process's own high-water mark would include a sweep's earlier runs."""
        self._peak_bytes = max(self._peak_bytes, runtime.used_bytes(self._model.device))

    def _frozen_tops(self, items: list[Item], images: Tensor, answers: Answers) -> list[int]:
        places = [item.identity for item in items]
        for part, row in places:
            known = self.frozen.setdefault(part, array("i"))
            known.extend([-1] * (row + 1 - len(known)))
        if any(self.frozen[part][row] < 0 for part, row in places):
            own = self._config.adapt.method == "source" and not any(note.reused for note in answers.notes)
            logits = answers.logits if own else self._model(images).logits
            for (part, row), top in zip(places, logits.argmax(1).tolist(), strict=True):
                self.frozen[part][row] = top
        return [self.frozen[part][row] for part, row in places]

    def _result(self) -> scores.Result:
        engine, method = self.engine, self._config.adapt.method
        loops: dict[int, scores.Tally] = defaultdict(scores.Tally)
        for (loop, _), tally in self._domains.items():
            loops[loop] += tally
        domains = [scores.DomainScore(**t.fields(name), loop=loop) for (loop, name), t in self._domains.items()]
        errors = [domain.error for domain in domains if domain.error is not None]
        classes = [tally.as_class(self._model.aliases[label][0]) for label, tally in sorted(self._classes.items())]
        return scores.Result(
            **sum(loops.values(), scores.Tally()).fields(method),
            model=self._model.name,
            method=method,
            mean_error=fmean(errors) if errors else None,
            classes=classes,
            balanced_accuracy=fmean(each.recall for each in classes) if classes else None,
            reliable_share=100 * self._reliable.frames / self._frames,
            reliable_accuracy=self._reliable.fields("")["accuracy"],
            reused_share=100 * self._reused / self._frames,
            domains=domains,
            loops=[scores.Score(**tally.fields(f"loop {loop + 1}")) for loop, tally in loops.items()],
            timeline=[scores.Score(**tally.fields("")) for tally in self._timeline.spans],
            frames_per_s=self._frames / self._seconds,
            compute_ratio=engine.allowance.ratio_so_far,
            peak_compute_ratio=self._peak_ratio or None,
            gflops_per_frame=engine.allowance.flops / self._frames / 1e9,
            updated_parameters=sum(parameter.numel() for parameter in engine.adapter.descent.parameters),
            peak_memory_mb=self._peak_bytes / 1e6,
            updates=engine.updates,
            rollbacks=engine.rollbacks,
            rollback_events=self._rollbacks,
        )


def _batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    batch: list[Item] = []
    for item in items:
        if batch and (item.opens or len(batch) == size):
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
