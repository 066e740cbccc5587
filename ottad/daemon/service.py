"""The inference loop, and what changes it from outside: commands and reloads."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from itertools import groupby
from queue import SimpleQueue
from typing import Any

from ottad import methods
from ottad.budget.scheduler import Batch, Scheduler
from ottad.bus.control import REPLY_TIMEOUT_S, Request
from ottad.config import uris
from ottad.config.feeds import Feed, feeds_of
from ottad.config.schema import Config
from ottad.daemon import notify
from ottad.daemon.engines import Engines
from ottad.daemon.inbox import Inbox
from ottad.daemon.outputs import Outputs
from ottad.daemon.readers import Reader
from ottad.daemon.room import Room
from ottad.engine.opening import main_device, open_models, open_planner
from ottad.errors import OttadError, suggest
from ottad.model import runtime
from ottad.stream.opening import RELEASE_S

_RELOADABLE = ("budget", "sources", "replay", "sweep")
_SUBSCRIBER_GRACE_S = 0.25  # for the rest of a new subscriber's topics to arrive
log = logging.getLogger(__name__)


class Service:
    def __init__(self, config: Config, outputs: Outputs) -> None:
        self.config, self.outputs = config, outputs
        self.models = open_models(config)
        self.device = main_device(self.models)
        self._planner = open_planner(config, self.models)
        self._room = Room(self._planner, self._planner.fit(config), self._replanned)
        for model in self.models.values():
            model.compile()
        self.inbox = Inbox(Scheduler(config.budget, time.monotonic))
        self.engines = Engines(self.models, outputs.event)
        self.readers: dict[str, Reader] = {}
        self._feeds: dict[str, Feed] = {}
        self.paused = self.stopping = self.save_soon = False
        self.turns = 0
        self._errands: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._files_start_at = None if config.publish.wait_for_subscriber else 0.0
        self._install(config, self._new_readers(config))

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
                loaded = load()
                config = self.config.model_copy(update={name: getattr(loaded, name) for name in _RELOADABLE})
                if not config.sources:
                    raise OttadError("it has no `sources`")
                self._check_loaded(config)
                fit, readers = self._planner.fit(config), self._new_readers(config)
            except OttadError as error:
                self.outputs.event("reload_rejected", f"the old config stays: {error}")
                return
            self._room.start_from(fit)
            runtime.tune_allocator(tight_memory=config.budget.memory_mb is not None)
            for model in self.models.values():
                model.compiled.allowed &= config.budget.memory_mb is None
            self._install(config, readers)
            waiting = [name for name in Config.model_fields if getattr(loaded, name) != getattr(config, name)]
            more = f"; changes to {', '.join(waiting)} need a restart" if waiting else ""
            self.outputs.event("reloaded", f"budgets and sources are as in the file{more}")

    def _check_loaded(self, config: Config) -> None:
        for feed in feeds_of(config):
            if feed.setup not in self._planner.needs:
                raise OttadError(f"a new model or calibration for `{feed.source.name}` needs a restart")
            self.engines.check(feed)

    def _new_readers(self, config: Config) -> dict[str, Reader]:
        readers = {}
        for name, group in groupby(feeds_of(config), key=lambda feed: feed.source.name):
            feeds = [(feed, self.models[feed.setup.model].input) for feed in group]
            reuses = config.budget.reuse and methods.find(config.adapt.method).reuses
            reader = self.readers.get(name)
            if not (reader and reader.source == feeds[0][0].source and (reader.reuses == reuses or not reader.live)):
                reader = Reader(feeds, self.inbox, self.outputs.event, reuses=reuses)
            readers[name] = reader
        return readers

    def _install(self, config: Config, readers: dict[str, Reader]) -> None:
        feeds = {feed.name: feed for reader in readers.values() for feed in reader.feeds}
        for feed in feeds.values():
            self.engines.open(feed)
            self.engines.of(feed).set_budget(config.budget)
        with self.inbox.lock:
            scheduler = self.inbox.scheduler
            scheduler.set_budget(config.budget)
            for name, reader in self.readers.items():
                if readers.get(name) is not reader:
                    reader.stop()
                    self.outputs.interrupt(name)
            for name in self._feeds.keys() - feeds:
                scheduler.remove(name)
            for name, reader in readers.items():
                for feed in reader.feeds if self.readers.get(name) is not reader else ():
                    scheduler.add(feed.name, self._room.fit.plans[feed.setup], live=reader.live, views=len(feed.boxes))
            self.config, self.readers, self._feeds = config, readers, feeds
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
