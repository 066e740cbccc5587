"""Drives the engine through labelled footage, beside the frozen model."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import inf
from pathlib import Path
from typing import TextIO

import torch
from tqdm import tqdm

from ottad.backends.backbone import Backbone
from ottad.budget.allowance import ADVANCE_FRAMES
from ottad.budget.scheduler import Batch
from ottad.config.feeds import Setup
from ottad.config.schema import Config
from ottad.engine import Engine, open_model
from ottad.engine.opening import open_planner
from ottad.errors import UsageError
from ottad.model import runtime
from ottad.replay import pacing, scores
from ottad.replay.footage import Footage, Videos, feed_for, open_footage
from ottad.replay.pacing import Cue, Cued
from ottad.replay.scoring import FrozenAnswers, Scoring

_MOST_ROLLBACKS_LISTED = 1000
_READ_AHEAD_FRAMES = 32
_PASSES_WORTH_COMPILING = 512


class Replay:
    def __init__(self, model: Backbone, config: Config, footage: Footage, frozen: FrozenAnswers | None = None) -> None:
        self._model, self._config, self._footage = model, config, footage
        self.frozen: FrozenAnswers = {} if frozen is None else frozen
        self.engine = Engine(model, config)
        self._rollbacks: list[scores.Rollback] = []
        self._batches = self._peak_bytes = 0
        self._seconds = self._peak_ratio = 0.0

    @classmethod
    def open(cls, data: Path, config: Config, frozen: FrozenAnswers | None = None) -> "Replay":
        """With the views, model and calibration of the source that `config.replay` means."""
        feed = feed_for(config)
        model = open_model(feed.config)
        return cls(model, feed.config, open_footage(data, model, feed), frozen)

    def run(self, predictions: TextIO | None = None, *, progress: bool = True) -> scores.Result:
        footage, loops = self._footage, self._config.replay.loops
        scoring, dropped = Scoring(self._model, self.frozen, predictions), 0
        takes = ((loop, take) for loop in range(loops) for take in footage.takes())
        total = footage.length and footage.length * loops
        with tqdm(takes, total=total, unit="frame", disable=None if progress else True) as counted:
            shots, serve = self._read_ahead(pacing.cued(counted, footage.fps)), partial(self._serve, scoring)
            if footage.protocol == "camera":
                camera = self._camera()
                camera.play(shots, serve)
                dropped = camera.dropped
            else:
                pacing.in_full_batches(shots, self._config.budget.max_batch, serve)
        if not scoring.frames:
            raise UsageError(f"the budgets dropped all {dropped} frames")
        return self._result(scoring, dropped)

    def _camera(self) -> pacing.Camera:
        config, setup = self._config.model_copy(update={"sources": []}), Setup.of(self._config)
        plan = open_planner(config, {setup.model: self._model}).fit(config).plans[setup]
        timed = self._footage.fps is not None or isinstance(self._footage, Videos)
        return pacing.Camera(config.budget, plan, len(self._footage.cutters), timed=timed)

    def _read_ahead(self, shots: Iterator[Cued]) -> Iterator[Cued]:
        """The next pictures are decoded while this batch runs, if a core is free for that."""
        if self._model.device.type == "cpu" and runtime.cores() <= torch.get_num_threads():
            yield from shots
            return
        with ThreadPoolExecutor(1) as reader:
            ahead = max(1, _READ_AHEAD_FRAMES // len(self._footage.cutters))
            coming = deque(reader.submit(next, shots, None) for _ in range(ahead))
            while shot := coming.popleft().result():
                coming.append(reader.submit(next, shots, None))
                yield shot

    def _serve(self, scoring: Scoring, batch: Batch, cues: list[Cue]) -> tuple[float, float]:
        engine = self.engine
        if self._footage.protocol == "reset" and cues[0].opens:
            engine.reset()
        if not self._batches and self._worth_compiling():
            self._model.compile(self._model.to_images([frame.pixels for frame in batch.frames]))
        flops, start = engine.allowance.flops, time.perf_counter()
        answers = engine.answer(batch)
        self._note_memory()
        engine.update()
        seconds = time.perf_counter() - start
        self._note_memory()
        self._seconds += seconds
        self._batches += 1
        if engine.allowance.frames >= ADVANCE_FRAMES:
            self._peak_ratio = max(self._peak_ratio, engine.allowance.ratio_so_far)
        if answers.rollback and len(self._rollbacks) < _MOST_ROLLBACKS_LISTED:
            self._rollbacks.append(scores.Rollback(frame=scoring.frames, reason=answers.rollback))
        scoring.add(batch.frames, cues, answers, by_frozen_model=self._config.adapt.method == "source")
        return engine.allowance.flops - flops, seconds

    def _worth_compiling(self) -> bool:
        cost = self.engine.adapter.cost(1)
        passes = 1 if cost.backward else cost.serve + cost.forward  # those that come with a gradient stay eager
        return (self._footage.length or inf) * len(self._footage.cutters) * passes >= _PASSES_WORTH_COMPILING

    def _note_memory(self) -> None:
        """The process's own high-water mark would include a sweep's earlier runs."""
        self._peak_bytes = max(self._peak_bytes, runtime.used_bytes(self._model.device))

    def _result(self, scoring: Scoring, dropped: int) -> scores.Result:
        engine, method = self.engine, self._config.adapt.method
        return scores.Result(
            **scoring.fields(method),
            model=self._model.name,
            method=method,
            protocol=self._footage.protocol,
            fps=self._footage.fps,
            mean_batch=scoring.frames / self._batches,
            dropped=dropped,
            frames_per_s=scoring.frames / self._seconds,
            compute_ratio=engine.allowance.ratio_so_far,
            peak_compute_ratio=self._peak_ratio or None,
            gflops_per_frame=engine.allowance.flops / scoring.frames / 1e9,
            updated_parameters=sum(parameter.numel() for parameter in engine.adapter.descent.parameters),
            peak_memory_mb=self._peak_bytes / 1e6,
            updates=engine.updates,
            rollbacks=engine.rollbacks,
            rollback_events=self._rollbacks,
        )
