"""Many replays of one dataset. Each result is a file, so an interrupted sweep resumes."""

import hashlib
import json
import logging
from array import array
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import product
from math import prod
from multiprocessing import active_children, get_context
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from safetensors.numpy import load, save
from tqdm import tqdm

from ottad import methods
from ottad.config.loader import load_config
from ottad.config.schema import Config
from ottad.engine.store import Store, owner
from ottad.errors import OttadError, UnsuitedError, UsageError
from ottad.files import stamp, write_atomically
from ottad.model import runtime
from ottad.replay.footage import feed_for
from ottad.replay.inputs import data_files, model_files
from ottad.replay.run import Replay
from ottad.replay.scores import Result
from ottad.replay.scoring import FrozenAnswers

MOST_RUNS = 10_000
_STATE = "adapted.safetensors"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    name: str
    config: Config
    data: Path
    frames_stamp: str  # of the data's and the model's files
    calibration_stamp: str

    def _key(self, *sections: str, more: str = "") -> str:
        """Changes with the settings, and with any file that they lead to."""
        feed = feed_for(self.config)
        settings = feed.config.model_dump(mode="json", include=set(sections), exclude={"model": {"threads"}})
        views = [feed.source.rotate, feed.source.max_fps, feed.boxes, bool(self.config.sources)]
        return hashlib.sha256(json.dumps([settings, views, self.frames_stamp, more]).encode()).hexdigest()[:16]

    @property
    def result_name(self) -> str:
        given = f"{self.calibration_stamp} {sorted(self.config.budget.model_fields_set & {'max_batch'})}"
        return f"run-{self._key('model', 'adapt', 'budget', 'watchdog', 'replay', more=given)}.json"

    @property
    def frozen_name(self) -> str:
        return f"frozen-{self._key('model', 'replay')}.safetensors"

    def kept_config(self, out: Path) -> Path | None:
        """Where the config of its kept weights goes, if they are wanted."""
        return out / self.result_name.removesuffix(".json") / "ottad.yaml" if self.config.sweep.keep_weights else None


def expand(
    data: Path, file: Path | None, overrides: Mapping[str, Any], grid: Mapping[str, list[Any]], out: Path
) -> list[Run]:
    """Every run's config is checked before any starts. Methods in `grid` replace the file's `sweep.runs`."""
    sweep = load_config(file, overrides).sweep
    listed = [{}] if "adapt.method" in grid else sweep.runs or [{}]
    grid = {**sweep.grid, **grid}
    if not 0 < len(listed) * prod(map(len, grid.values())) <= MOST_RUNS:
        raise UsageError(f"`sweep` should make from 1 to {MOST_RUNS} runs")
    data, runs = data.absolute(), []
    data_stamp = cache(lambda spans: stamp(data_files(data, spans, leaving_out=out)))
    for own, *values in product(listed, *grid.values()):
        changes = own | dict(zip(grid, values, strict=True))
        config = load_config(file, {**overrides, **changes})
        methods.find(config.adapt.method).checked_options(config.adapt)
        named = {**changes, **changes.get("adapt.options", {})}
        shown = [f"{k.rpartition('.')[2]}={v}" for k, v in named.items() if k not in ("adapt.method", "adapt.options")]
        own_config = feed_for(config).config
        frames_stamp = data_stamp(config.replay.spans) + stamp(model_files(own_config.model))
        calibration_stamp = stamp(filter(None, [own_config.adapt.calibration]))
        runs.append(Run(" ".join([config.adapt.method, *shown]), config, data, frames_stamp, calibration_stamp))
    return runs


def play(run: Run, frozen: bytes | None, threads: int | None) -> tuple[Result, bytes, bytes]:
    """What a worker does. Only the data and the model need to be on its own disk."""
    run.config.model.threads = run.config.model.threads or threads
    runtime.release_memory()  # of the run before
    known: FrozenAnswers = {int(part): array("i", tops) for part, tops in (load(frozen) if frozen else {}).items()}
    replay = Replay.open(run.data, run.config, known)
    result = replay.run(progress=False)
    adapter, state = replay.engine.adapter, b""
    if run.config.sweep.keep_weights:
        state = Store(Path(), owner(adapter.model, adapter.config)).to_bytes(adapter.state_dict())
    return result, save({str(part): np.asarray(tops) for part, tops in replay.frozen.items()}), state


def _keep(run: Run, file: Path, state: bytes) -> None:
    """As a daemon would have left it, with only the model's and the method's settings."""
    config = feed_for(run.config).config
    settings = config.model_dump(mode="json", include={"model", "adapt"}, exclude_defaults=True)
    settings["adapt"] = settings.get("adapt", {}) | {"per_source": True}
    file.parent.mkdir(exist_ok=True)
    write_atomically(file.with_name(_STATE), state, private=True)  # some methods keep frames
    write_atomically(file, yaml.safe_dump(settings | {"state": {"dir": "."}}).encode())


def sweep(runs: list[Run], out: Path, *, jobs: int = 1, cluster: str | None = None) -> list[tuple[Run, Result]]:
    """The first run on each model and stream also makes the frozen comparison, and the others reuse it."""
    out.mkdir(parents=True, exist_ok=True)
    names = [(run, out / run.result_name, out / run.frozen_name) for run in runs]
    unfinished = (each for each in names if not (each[1].exists() and (each[0].kept_config(out) or each[1]).exists()))
    todo = list({entry[1]: entry for entry in unfinished}.values())
    first = list({entry[2]: entry for entry in reversed(todo) if not entry[2].exists()}.values())
    threads = None if cluster else max(1, runtime.cores() // jobs)
    failures = []
    with (
        _executor(jobs, cluster) as pool,
        tqdm(total=len(runs), initial=len(runs) - len(todo), unit="run", disable=None) as bar,
    ):
        for wave in (first, [entry for entry in todo if entry not in first]):
            known = {frozen: frozen.read_bytes() for frozen in {entry[2] for entry in wave} if frozen.exists()}
            futures = {pool.submit(play, entry[0], known.get(entry[2]), threads): entry for entry in wave}
            for future in as_completed(futures):
                run, result_file, frozen_file = futures[future]
                bar.update()
                try:
                    result, frozen, state = future.result()
                except UsageError as error:
                    if not (run.config.sweep.only_suited and isinstance(error, UnsuitedError)):
                        raise
                    log.warning("left out: %s", error)
                except Exception as error:
                    failures.append(f"{run.name}: {error!r}")
                else:
                    write_atomically(frozen_file, frozen)
                    write_atomically(result_file, result.model_dump_json(indent=1).encode())
                    if kept := run.kept_config(out):
                        _keep(run, kept, state)
    if failures:
        raise OttadError("some runs failed, and the same command will try only those again:\n" + "\n".join(failures))
    done = [(run, Result.model_validate_json(file.read_bytes())) for run, file, _ in names if file.exists()]
    if not done:
        raise UsageError("none of the sweep's methods suits the model")
    return [(run, result.model_copy(update={"name": run.name})) for run, result in done]


@contextmanager
def _executor(jobs: int, cluster: str | None) -> Iterator[Executor]:
    if cluster is None:
        context = get_context("forkserver")
        context.set_forkserver_preload([__name__])  # torch is imported once, for all the workers
        with ProcessPoolExecutor(jobs, context) as pool:
            try:
                yield pool
            except BaseException:
                for worker in active_children():  # an interrupt shouldn't wait for the runs in hand
                    worker.terminate()
                raise
        return
    try:
        from distributed import Client
    except ImportError:
        raise UsageError("--cluster needs Dask: pip install distributed") from None
    with Client(cluster, timeout=10) as client:
        yield client.get_executor(pure=False)
