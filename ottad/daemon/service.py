"""The inference loop, and what changes it from outside: commands and reloads."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from itertools import groupby
from queue import SimpleQueue
from typing import Any

import torch

from ottad import methods
from ottad.backends.backbone import Backbone
from ottad.budget.scheduler import Batch, Scheduler
from ottad.bus.control import REPLY_TIMEOUT_S, Request
from ottad.config import uris
from ottad.config.feeds import Feed, feeds_of
from ottad.config.schema import Config
from ottad.daemon import models, notify
from ottad.daemon.engines import Engines
from ottad.daemon.inbox import Inbox
from ottad.daemon.models import Loaded
from ottad.daemon.outputs import Outputs
from ottad.daemon.readers import Reader
from ottad.daemon.review import Review
from ottad.daemon.room import Room
from ottad.engine.opening import main_device
from ottad.errors import OttadError, suggest
from ottad.model import runtime
from ottad.stream.opening import RELEASE_S

_RELOADABLE = ("model", "budget", "sources", "review", "replay", "sweep")
_SUBSCRIBER_GRACE_S = 0.25  # for the rest of a new subscriber's topics to arrive
log = logging.getLogger(__name__)


class Service:
    def __init__(self, config: Config, outputs: Outputs) -> None:
        self.config, self.outputs = config, outputs
        self._loaded = models.load(config)
        self._room = Room(self._loaded.planner, self._loaded.planner.fit(config), self._replanned)
        self.review = Review()
        self.inbox = Inbox(Scheduler(config.budget, time.monotonic))
        self.engines = Engines(outputs.event)
        self.readers: dict[str, Reader] = {}
        self._feeds: dict[str, Feed] = {}
        self.paused = self.stopping = self.save_soon = False
        self.turns = 0
        self._errands: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._files_start_at = None if config.publish.wait_for_subscriber else 0.0
        self._install(config, self._new_readers(config, self._loaded))

    @property
    def models(self) -> dict[str, Backbone]:
        return self._loaded.models

    @property
    def device(self) -> torch.device:
        return main_device(self.models)

    def run(self) -> None:
        """Until `stopping` is set, or every source is a file that has ended."""
        while not (self.stopping or self._finished()):
            self.turns += 1
            self._run_errands()
            waiting = self._start_readers()
            if batch := self.inbox.take(may_learn=not self.paused, timeout_s=0.05 if waiting else 0.25):
                self._serve(batch)

    def close(self) -> None:
        for reader in self.readers.values():
            reader.stop()
        with self.inbox.lock:
            self.inbox.scheduler.abandon("shutdown")
        for reader in self.readers.values():
            if reader.is_alive() and uris.is_device(reader.source.uri):  # systemd kills what is left when we exit
                reader.join(RELEASE_S)

    @property
    def failed(self) -> bool:
        return any(reader.state == "failed" for reader in self.readers.values())

    def decoder_pids(self) -> list[int]:
        return [r.video.pid for r in self.readers.values() if r.video and r.is_alive()]

    def later(self, errand: Callable[[], Any]) -> "Future[Any]":
        """Run `errand` between two batches. Safe from any thread, and from a signal handler."""
        future: Future[Any] = Future()
        self._errands.put((errand, future))
        return future

    def command(self, request: Request) -> dict[str, Any]:
        future = self.later(lambda: self._obey(request))
        self.inbox.wake()
        try:
            return {"done": future.result(REPLY_TIMEOUT_S - 5)}
        except TimeoutError:
            raise OttadError("the daemon is in a long batch, and will do this after it") from None

    def reload(self, load: Callable[[], Config]) -> None:
        """Everything that can fail is done before anything is changed."""
        with notify.reloading():
            try:
                asked = load()
                adapt = self.config.adapt.model_copy(update={"calibration": asked.adapt.calibration})
                changes = {name: getattr(asked, name) for name in _RELOADABLE} | {"adapt": adapt}
                if not (config := self.config.model_copy(update=changes)).sources:
                    raise OttadError("it has no `sources`")
                loaded = models.load(config, self._loaded)
                fit, readers = loaded.planner.fit(config), self._new_readers(config, loaded)
            except Exception as error:  # no new model is worth the one that is serving
                cause = error if isinstance(error, OttadError | OSError) else repr(error)[:300]
                self.outputs.event("reload_rejected", f"the old config stays: {cause}")
                return
            new = [model.name for model in loaded.models.values() if model not in self.models.values()]
            self._loaded, self._room = loaded, Room(loaded.planner, fit, self._replanned)
            runtime.tune_allocator(tight_memory=config.budget.memory_mb is not None)
            self._install(config, readers)
            waiting = [name for name in Config.model_fields if getattr(asked, name) != getattr(config, name)]
            said = ["budgets and sources are as in the file", *(f"{name} is loaded anew" for name in new)]
            said += [f"changes to {', '.join(waiting)} need a restart"] if waiting else []
            self.outputs.event("reloaded", "; ".join(said))

    def _new_readers(self, config: Config, loaded: Loaded) -> dict[str, Reader]:
        """Readers that can go on are kept, so that a new model doesn't cost a camera's connection."""
        readers = {}
        reuses = config.budget.reuse and methods.find(config.adapt.method).reuses
        for name, group in groupby(feeds_of(config), key=lambda feed: feed.source.name):
            feeds = [(feed, loaded.models[feed.setup.model].input) for feed in group]
            reader = self.readers.get(name)
            if not (reader and reader.suits(feeds, reuses=reuses)):
                reader = Reader(feeds, self.inbox, self.outputs.event, reuses=reuses)
            readers[name] = reader
        return readers

    def _install(self, config: Config, readers: dict[str, Reader]) -> None:
        feeds = {feed.name: feed for feed in feeds_of(config)}
        for model in self.models.values():
            model.compiled.allowed &= config.budget.memory_mb is None
            model.compile()
        for feed in feeds.values():
            self.engines.open(feed, self.models[feed.setup.model])
            self.engines.of(feed).set_budget(config.budget)
        self.review.configure(config)
        with self.inbox.lock:
            scheduler = self.inbox.scheduler
            scheduler.set_budget(config.budget)
            for name, reader in self.readers.items():
                if readers.get(name) is not reader:
                    reader.stop()
                    self.outputs.interrupt(name)
                    if name in readers and (reader.source.watch or reader.cutters != readers[name].cutters):
                        scheduler.abandon("reload", [feed.name for feed in reader.feeds])
            for name in self._feeds.keys() - feeds:
                scheduler.remove(name)
            for name, reader in readers.items():
                reader.feeds = [feeds[feed.name] for feed in reader.feeds]
                for feed in reader.feeds if self.readers.get(name) is not reader else ():
                    scheduler.add(feed.name, self._room.fit.plans[feed.setup], live=reader.live, views=len(feed.boxes))
            self.config, self.readers, self._feeds = config, readers, feeds
        self.engines.keep_only(self.models)
        self._hand_out_plans()

    def _hand_out_plans(self) -> None:
        with self.inbox.lock:
            for name, queue in self.inbox.scheduler.queues.items():
                queue.plan = self._room.fit.plans[self._feeds[name].setup].for_views(queue.views)

    def _start_readers(self) -> bool:
        """Whether any is still waiting for a subscriber."""
        idle = [reader for reader in self.readers.values() if reader.ident is None]
        if idle and self._files_start_at is None and self.outputs.publisher.has_been_heard():
            self._files_start_at = time.monotonic() + _SUBSCRIBER_GRACE_S
        for reader in idle:
            if reader.live or (self._files_start_at is not None and time.monotonic() >= self._files_start_at):
                reader.start()
        return bool(idle)

    def _finished(self) -> bool:
        with self.inbox.lock:
            return all(each.ended and not each.frames for each in self.inbox.scheduler.queues.values())

    def _run_errands(self) -> None:
        while not self._errands.empty():
            errand, future = self._errands.get()
            try:
                future.set_result(errand())
            except OttadError as error:
                future.set_exception(error)

    def _obey(self, request: Request) -> str:
        if request.command != "rollback":
            self.paused = request.command == "freeze"
            said = "weights stay as they are" if self.paused else "weights may be updated again"
            self.outputs.event("frozen" if self.paused else "resumed", said)
            return said
        if request.source is not None and request.source not in self.readers:
            raise OttadError(f"there is no source `{request.source}`{suggest(request.source, self.readers)}")
        names = list(self.readers) if request.source is None else [request.source]
        engines = {self.engines.of(feed): name for name in names for feed in self.readers[name].feeds}
        for engine, name in engines.items():
            engine.rollback()
            self.outputs.event("rollback", "the operator asked for it", name)
        self.save_soon = True
        return f"back at the source weights: {', '.join(names)}"

    def _serve(self, batch: Batch) -> None:
        feed = self._feeds[batch.feed]
        engine = self.engines.of(feed)
        engine.paused = self.paused
        flops, start = engine.model.flops, time.monotonic()
        published = out_of_memory = False
        try:
            answers = engine.answer(batch)
            if answers.rollback:
                self.outputs.event("rollback", answers.rollback, feed.source.name)
                self.save_soon = True  # or a power cut would bring the rejected state back
            self.outputs.predictions(batch.frames, answers, engine.model)
            published = True
            self.readers[feed.source.name].answered(batch.frames)
            self.review.offer(feed.name, batch.frames, answers, engine.model)
            with self.inbox.lock:
                self.inbox.scheduler.published(batch)
            engine.update()
        except (RuntimeError, MemoryError) as error:
            if not runtime.is_out_of_memory(error) or (len(batch.frames) == 1 and not batch.learn):
                raise
            out_of_memory = True  # handled below, where the traceback has let go of its tensors
        with self.inbox.lock:
            self.inbox.scheduler.done(batch, engine.model.flops - flops, time.monotonic() - start)
            if not published:
                self.inbox.scheduler.put_back(batch)
        if out_of_memory:
            engine.restore(engine.trusted)
            for model in self.models.values():
                model.graphs.clear()
            runtime.release_memory()
            self._room.ran_out(feed.setup, batch)
        else:
            self._room.review(self._resting_bytes() if self.config.budget.memory_mb else 0)

    def _resting_bytes(self) -> int:
        return runtime.used_bytes(self.device, self.decoder_pids()) - runtime.cached_gpu_bytes(self.device)

    def _replanned(self, kind: str, reason: str) -> None:
        self._hand_out_plans()
        self.outputs.event(kind, reason)
