"""One self-contained HTML page about one or more replays."""

import math
from itertools import accumulate
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ottad.files import as_text
from ottad.replay.scores import Result, gain, how_played

_WIDTH, _HEIGHT = 880, 300
_PALETTE = ("#0072b2", "#b84d00", "#007a59", "#a8457e", "#8f6400", "#3a5fcd", "#7a5195", "#6b6b1f")
_SHOWN_AT_FIRST = 4


def render(results: list[Result], title: str) -> str:
    longest = max(result.frames for result in results)
    ranked = sorted(results, key=lambda result: -(result.accuracy or 0))
    accuracies = [value or 0 for result in results for value in (result.accuracy, result.source_accuracy)]
    low, high = math.floor(min(accuracies) / 5 - 0.2) * 5, math.ceil(max(accuracies) / 5 + 0.2) * 5
    octaves = max(1, math.ceil(math.log2(max(result.compute_ratio for result in results)) + 0.1))

    def height_of(accuracy: float | None) -> float:
        return _HEIGHT * (high - (accuracy or 0)) / (high - low)

    runs: list[dict[str, Any]] = [
        {
            "result": result,
            "gain": gain(result),
            "colour": _PALETTE[rank % len(_PALETTE)],
            "shown": rank < _SHOWN_AT_FIRST,
            "line": _line(result, "accuracy", longest),
            "rollbacks": [(_WIDTH * event.frame / longest, event) for event in result.rollback_events],
            "x": _WIDTH * max(0.0, math.log2(result.compute_ratio)) / octaves,
            "y": height_of(result.accuracy),
        }
        for rank, result in enumerate(ranked)
    ]
    _spread_labels(runs)
    baselines = {(result.model, result.frames, result.source_accuracy): result for result in reversed(ranked)}
    frozen = [
        {"result": result, "line": _line(result, "source_accuracy", longest), "y": height_of(result.source_accuracy)}
        for result in baselines.values()
    ]
    pages = Environment(loader=PackageLoader("ottad.replay", "."), autoescape=True, undefined=StrictUndefined)
    return pages.get_template("report.html").render(
        title=as_text(title),
        played=how_played(ranked[0]),
        width=_WIDTH,
        height=_HEIGHT,
        runs=runs,
        frozen=frozen,
        models=list(dict.fromkeys(result.model for result in results)),
        by_domain=_by_domain([*baselines.values()], ranked),
        time_axes=([f"{longest * tick / 4:,.0f}" for tick in range(5)], [100, 75, 50, 25, 0]),
        cost_axes=([2**tick for tick in range(octaves + 1)], [f"{high - (high - low) * t / 5:g}" for t in range(6)]),
    )


def _by_domain(baselines: list[Result], runs: list[Result]) -> dict[tuple[str, int], list[float | None]]:
    """For each domain and loop, each frozen model's accuracy and then each run's."""
    columns = [{(d.name, d.loop): d.source_accuracy for d in result.domains} for result in baselines]
    columns += [{(d.name, d.loop): d.accuracy for d in result.domains} for result in runs]
    return {place: [each.get(place) for each in columns] for column in columns for place in column}


def _line(result: Result, field: str, longest: int) -> str:
    ends = accumulate(span.frames for span in result.timeline)
    points = [(end - span.frames / 2, getattr(span, field)) for end, span in zip(ends, result.timeline, strict=True)]
    points = [(0, points[0][1]), *points, (result.frames, points[-1][1])]
    return " ".join(f"{_WIDTH * x / longest:.1f},{_HEIGHT * (1 - y / 100):.1f}" for x, y in points if y is not None)


def _spread_labels(runs: list[dict[str, Any]]) -> None:
    """A point keeps its label only if no better run's is in the way. The rest show theirs on hover."""
    for place, run in enumerate(runs):
        near = (o for o in runs[:place] if o["labelled"] and abs(o["y"] - run["y"]) < 12)
        run["labelled"] = not any(
            abs(o["x"] - run["x"]) < 8 * max(len(r["result"].name) for r in (o, run)) for o in near
        )
