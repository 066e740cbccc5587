"""The thread that publishes status, saves state, and tells systemd that the loop still turns."""

import threading
import time
from collections import Counter, deque

from ottad.bus.messages import SourceStatus, Status, Use
from ottad.config import uris
from ottad.daemon import notify
from ottad.daemon.service import Service
from ottad.model import runtime

_STALLED_S = 30.0
_RATE_S = 5
HISTORY_S = 120


class Monitor(threading.Thread):
    def __init__(self, service: Service) -> None:
        super().__init__(name="monitor", daemon=True)
        self.history: deque[Status] = deque(maxlen=HISTORY_S)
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
            if progress != (progress := (service.turns, service.model.flops)):
                self._alive_at = now
                if ping_s:
                    notify.notify(WATCHDOG=1)
            if now - status_at > 0.95:
                status_at = now
                self._publish()
            if service.save_soon or now - saved_at > service.config.state.save_every_s:
                service.save_soon, saved_at = False, now
                threading.Thread(target=service.lanes.save, name="save", daemon=True).start()
            if self._done.wait(min(1.0, ping_s or 1.0)):
                return

    def _publish(self) -> None:
        status = self.status()
        published = {name: source.published for name, source in status.sources.items()}
        self._counts.append((time.monotonic(), published, sum(e.updates for e in self._service.lanes.engines.values())))
        self.history.append(status)
        self._service.outputs.send(status)
        self._service.outputs.publisher.has_been_heard()

    def status(self) -> Status:
        service = self._service
        since, published, updates = self._counts[0]
        seconds = max(time.monotonic() - since, 1e-3)
        with service.inbox.lock:
            sources = {name: self._source(name, published.get(name, 0), seconds) for name in service.readers}
            gflops = service.inbox.scheduler.gflops_per_s()
        engines, budget = service.lanes.engines.values(), service.config.budget
        plain = sum(engine.allowance.frames for engine in engines) * service.model.forward_flops
        uses = {
            "compute_ratio": (
                sum(engine.allowance.flops for engine in engines) / max(plain, 1),
                budget.compute_ratio if any(engine.adapter.rationed for engine in engines) else None,
            ),
            "gflops_per_s": (gflops, budget.gflops_per_s),
            "memory_mb": (runtime.used_bytes(service.model.device, service.decoder_pids()) / 1e6, budget.memory_mb),
            "latency_ms": (max(service.outputs.latencies_ms.copy(), default=0), budget.latency_ms),
        }
        troubled = any(s.state in ("lost", "failed") or s.watchdog == "backoff" for s in sources.values())
        return Status(
            run=service.outputs.publisher.run,
            at=time.time(),
            health="stalled" if time.monotonic() - self._alive_at > _STALLED_S else "degraded" if troubled else "ok",
            model=service.model.name,
            method=service.config.adapt.method,
            device=str(service.model.device),
            frozen=service.frozen,
            sources=sources,
            rates={
                "frames_per_s": round(sum(source.frames_per_s for source in sources.values()), 2),
                "updates_per_s": round((sum(engine.updates for engine in engines) - updates) / seconds, 2),
            },
            drops=sum((Counter(source.drops) for source in sources.values()), Counter()),
            budget={name: Use(used=round(used, 3), limit=limit) for name, (used, limit) in uses.items()},
        )

    def _source(self, name: str, published_before: int, seconds: float) -> SourceStatus:
        service = self._service
        reader, queue, engine = service.readers[name], service.inbox.scheduler.queues[name], service.lanes.of(name)
        activity, why = engine.activity()
        if service.frozen:
            activity, why = "held back", "`ottad freeze` keeps the weights as they are"
        return SourceStatus(
            uri=uris.redact(reader.source.uri).encode(errors="backslashreplace").decode(),
            state=reader.state,
            read=queue.read,
            published=queue.published,
            queued=queue.read - queue.published - queue.drops.total(),
            drops=queue.drops,
            frames_per_s=round(max(queue.published - published_before, 0) / seconds, 2),
            watchdog=engine.watchdog.state,
            activity=activity,
            why=why,
            unreliable=spell.reason if (spell := service.outputs.spells.get(name)) else None,
            updates=engine.updates,
            rollbacks=engine.rollbacks,
        )
