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
_BUDGETS = {  # in base units
    "compute_ratio": ("compute", "ratio", 1, "All FLOPs over those of plain inference."),
    "gflops_per_s": ("compute", "flops_per_second", 1e9, "Over the last 10 s. A multiply-add is 2."),
    "memory_mb": ("memory", "bytes", 1e6, "Of the process tree and the GPU."),
    "latency_ms": ("latency", "seconds", 1e-3, "The worst of the last 5 s, from capture to publication."),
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
        blind = GaugeMetricFamily("ottad_source_blind", "1 while the camera is covered or hung.", labels=["source"])
        drops = CounterMetricFamily("ottad_frames_dropped", "Frames with no prediction.", labels=["source", "reason"])
        for source, state in status.sources.items():
            up.add_metric([source], state.state == "running")
            blind.add_metric([source], state.blind is not None)
            for reason, count in state.drops.items():
                drops.add_metric([source, reason], count)
        yield from (up, blind, drops)
        for budget, use in status.budget.items():
            name, unit, factor, meaning = _BUDGETS[budget]
            yield GaugeMetricFamily(f"ottad_{name}_{unit}", meaning, use.used * factor)
            if use.limit is not None:
                yield GaugeMetricFamily(f"ottad_{name}_limit_{unit}", f"From `budget.{budget}`.", use.limit * factor)
