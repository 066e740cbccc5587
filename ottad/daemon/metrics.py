"""Status as Prometheus metrics."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ottad.bus.messages import Status

_COUNTERS = {
    "read": ("ottad_frames_read", "Frames taken from the source."),
    "published": ("ottad_frames_published", "Frames whose prediction was sent."),
    "updates": ("ottad_updates", "Adaptation steps."),
    "rollbacks": ("ottad_rollbacks", "Returns to the source weights."),
}


class StatusCollector(Collector):
    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield GaugeMetricFamily("ottad_healthy", "1 if health is ok.", status.health == "ok")
        for field, (name, meaning) in _COUNTERS.items():
            counter = CounterMetricFamily(name, meaning, labels=["source"])
            for source, state in status.sources.items():
                counter.add_metric([source], getattr(state, field))
            yield counter
        up = GaugeMetricFamily("ottad_source_up", "1 while frames arrive.", labels=["source"])
        drops = CounterMetricFamily("ottad_frames_dropped", "Frames with no prediction.", labels=["source", "reason"])
        for source, state in status.sources.items():
            up.add_metric([source], state.state == "running")
            for reason, count in state.drops.items():
                drops.add_metric([source, reason], count)
        used = GaugeMetricFamily(
            "ottad_budget_used", "In the budget's unit. A multiply-add is 2 FLOPs.", labels=["budget"]
        )
        limit = GaugeMetricFamily("ottad_budget_limit", "In the budget's unit.", labels=["budget"])
        for budget, use in status.budget.items():
            used.add_metric([budget], use.used)
            if use.limit is not None:
                limit.add_metric([budget], use.limit)
        yield from (up, drops, used, limit)
