"""The thread that publishes status, saves state, and tells systemd that the loop still turns."""

import threading
import time
from collections import Counter, deque

from ottad.budget.allowance import ADVANCE_FRAMES
from ottad.bus.messages import RegionStatus, SourceStatus, Status, Use
from ottad.config import uris
from ottad.config.feeds import Feed
from ottad.daemon import notify
from ottad.daemon.readers import Reader
from ottad.daemon.service import Service
from ottad.files import as_text
from ottad.model import runtime
from ottad.views import view_name

_STALLED_S = 30.0
_RATE_S = 5
HISTORY_S = 120
_WORST_FIRST = ("backoff", "recovering", "suspect", "ok")
_NO_FRAMES = {"starting": "no frame has come yet", "lost": "the camera is lost: {}", "failed": "it has failed: {}"}


class Monitor(threading.Thread):
    def __init__(self, service: Service) -> None:
        super().__init__(name="monitor", daemon=True)
        self.history: deque[dict[str, Use]] = deque(maxlen=HISTORY_S)
        self._service = service
        self._done = threading.Event()
        self._alive_at = time.monotonic()
        self._counts: deque[tuple[float, dict[str, int], int]] = deque([(time.monotonic(), {}, 0)], maxlen=_RATE_S)

    def stop(self) -> None:
        """The last status has the final counts."""
        self._done.set()
        self.join(1)
        self._service.outputs.send(self.status())

    def run(self) -> None:
        service, ping_s = self._service, notify.watchdog_interval_s()
        progress, status_at, saved_at = None, 0.0, time.monotonic()
        while True:
            now = time.monotonic()
            # Passes count as progress too: one batch of a costly method can outlast the unit's WatchdogSec.
            if progress != (progress := (service.turns, sum(model.flops for model in service.models.values()))):
                self._alive_at = now
                if ping_s:
                    notify.notify(WATCHDOG=1)
            if now - status_at > 0.95:
                status_at = now
                self._publish()
            if service.save_soon or now - saved_at > service.config.state.save_every_s:
                service.save_soon, saved_at = False, now
                threading.Thread(target=service.engines.save, name="save", daemon=True).start()
            if self._done.wait(min(1.0, ping_s or 1.0)):
                return

    def _publish(self) -> None:
        status = self.status()
        published = {name: source.published for name, source in status.sources.items()}
        self._counts.append((time.monotonic(), published, sum(e.updates for e in self._service.engines.all())))
        self.history.append(status.budget)
        self._service.outputs.send(status)
        self._service.outputs.publisher.has_been_heard()

    def status(self) -> Status:
        service = self._service
        since, published, updates = self._counts[0]
        seconds = max(time.monotonic() - since, 1e-3)
        with service.inbox.lock:
            sources = {name: self._source(name, published.get(name, 0), seconds) for name in service.readers}
            gflops = service.inbox.scheduler.gflops_per_s()
        engines, budget = service.engines.all(), service.config.budget
        plain = sum(engine.allowance.frames * engine.model.forward_flops for engine in engines)
        answering = any(source.state in ("running", "finished") for source in sources.values())
        uses = {
            "compute_ratio": (
                sum(engine.allowance.flops for engine in engines) / max(plain, 1),
                budget.compute_ratio if any(engine.adapter.keeps_ratio for engine in engines) else None,
            ),
            "gflops_per_s": (gflops, budget.gflops_per_s),
            "memory_mb": (runtime.used_bytes(service.device, service.decoder_pids()) / 1e6, budget.memory_mb),
            "latency_ms": (service.outputs.latency_ms() if answering else 0, budget.latency_ms),
        }
        lent = any(engine.allowance.borrowing for engine in engines)
        troubled = any(s.state in ("lost", "failed") or s.blind or s.watchdog == "backoff" for s in sources.values())
        return Status(
            run=service.outputs.publisher.run,
            at=time.time(),
            health="stalled" if time.monotonic() - self._alive_at > _STALLED_S else "degraded" if troubled else "ok",
            model=", ".join(dict.fromkeys(model.name for model in service.models.values())),
            method=service.config.adapt.method,
            device=str(service.device),
            frozen=service.paused,
            sources=sources,
            rates={
                "frames_per_s": round(sum(source.frames_per_s for source in sources.values()), 2),
                "updates_per_s": round(max(sum(engine.updates for engine in engines) - updates, 0) / seconds, 2),
            },
            drops=sum((Counter(source.drops) for source in sources.values()), Counter()),
            budget={name: _use(name, *use, lent=lent) for name, use in uses.items()},
        )

    def _source(self, name: str, published_before: int, seconds: float) -> SourceStatus:
        service, reader = self._service, self._service.readers[name]
        queues = [service.inbox.scheduler.queues[feed.name] for feed in reader.feeds]
        read, published = sum(queue.read for queue in queues), sum(queue.published for queue in queues)
        drops: Counter[str] = sum((queue.drops for queue in queues), Counter())
        engines = [service.engines.of(feed) for feed in reader.feeds]
        engine = min(engines, key=lambda each: (_WORST_FIRST.index(each.watchdog.state), each.activity()[0] == "idle"))
        blind = reader.blindness.reason if reader.state == "running" else None
        activity, why = engine.activity()
        if missing := _NO_FRAMES.get(reader.state):
            activity, why = "idle", missing.format(as_text(reader.trouble))
        elif blind:
            activity, why = "idle", f"the camera is blind: {blind}"
        elif service.paused:
            activity, why = "held back", "`ottad freeze` keeps the weights as they are"
        elif activity == "idle" and (doubt := service.outputs.unreliable(name)):
            why = doubt
        regions = {region: self._region(feed, region) for feed in reader.feeds for region in feed.boxes if region}
        return SourceStatus(
            uri=as_text(uris.redact(reader.source.uri)),
            state=reader.state,
            read=read,
            published=published,
            queued=read - published - drops.total(),
            drops=drops,
            frames_per_s=round(max(published - published_before, 0) / seconds, 2),
            watchdog=engine.watchdog.state,
            activity=activity,
            why=why,
            blind=blind,
            unreliable=service.outputs.unreliable(name),
            updates=sum(each.updates for each in engines),
            rollbacks=sum(each.rollbacks for each in engines),
            regions={region.name: regions[region.name] for region in reader.source.regions},
        )

    def _region(self, feed: Feed, region: str) -> RegionStatus:
        outputs, view = self._service.outputs, view_name(feed.source.name, region)
        latest = outputs.latest.get(view)
        health = latest.health if latest else None
        return RegionStatus(model=feed.config.model.name, health=health, unreliable=outputs.unreliable(view))

    def overviews(self) -> dict[str, Reader]:
        """The readers that have a whole picture to draw views on."""
        return {name: reader for name, reader in self._service.readers.items() if reader.overview is not None}


def _use(name: str, used: float, limit: float | None, *, lent: bool) -> Use:
    used, note = round(used, 3), None
    if limit is not None and used > limit:
        note = (
            f"lent at the start, and paid back by frame {ADVANCE_FRAMES}"
            if lent and name == "compute_ratio"
            else "over budget"
        )
    return Use(used=used, limit=limit, note=note)
