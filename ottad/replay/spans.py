"""Videos whose labels are spans of time."""

import os
import re
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ottad.errors import UsageError
from ottad.replay.manifest import Row, file_beside, read_rows
from ottad.replay.samples import Labels
from ottad.stream.images import VIDEO_SUFFIXES

_TIME = re.compile(r"(?:(?:(\d{1,4}):)?(\d{1,6}):)?(\d{1,9}(?:[.,]\d*)?)", re.ASCII)
_ROUNDING_S = 0.001  # containers keep times to the millisecond


class Span(NamedTuple):
    start_s: float
    end_s: float
    label: int | None
    domain: str
    where: str


@dataclass(frozen=True)
class LabelledVideo:
    path: Path
    spans: dict[str, list[Span]]  # by region, in order

    def at(self, region: str, time_s: float) -> Span | None:
        """A span includes its start, and not its end."""
        spans, time_s = self.spans.get(region, []), time_s + _ROUNDING_S
        place = bisect_right(spans, time_s, key=lambda span: span.start_s) - 1
        return spans[place] if place >= 0 and time_s < spans[place].end_s else None


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir()


def names_videos(data: Path) -> bool:
    """Whether `data` is a video, or a manifest of some."""
    return is_video(data) or (not data.is_dir() and is_video(file_beside(Path(), next(read_rows(data)).path[-200:])))


def spans_file(data: Path, given: Path | None) -> Path:
    return given or data.with_suffix(".csv") if is_video(data) else data


def read_videos(data: Path, given: Path | None, labels: Labels) -> list[LabelledVideo]:
    """`data` is a manifest of spans, or a video whose spans are `given` or lie beside it."""
    if not (file := spans_file(data, given)).exists():
        raise UsageError(f"{data} needs its labels in {file}, or in --spans FILE: a CSV of `start`, `end` and `label`")
    videos: dict[Path, dict[str, list[Span]]] = defaultdict(lambda: defaultdict(list))
    for row in read_rows(file, ("start", "end", "label")):
        video = file_beside(file.parent, row.path)
        if is_video(data) and row.path and video.name != data.name:
            continue
        video = data if is_video(data) else video
        if not os.path.isfile(video):  # noqa: PTH113 (unlike Path's, it takes names that are too long)
            raise UsageError(f"{row.where}: there is no video `{row.path[:200]}`")
        videos[video][row.region].append(_span(row, labels))
    if not videos:
        raise UsageError(f"{file} has no rows for {data.name}")
    return [
        LabelledVideo(path, {name: _in_order(each) for name, each in spans.items()}) for path, spans in videos.items()
    ]


def _span(row: Row, labels: Labels) -> Span:
    start_s, end_s = _seconds(row.start, "start", row.where), _seconds(row.end, "end", row.where)
    if end_s <= start_s:
        raise UsageError(f"{row.where}: `end` should come after `start`")
    return Span(start_s, end_s, labels.index(row.label, row.where) if row.label else None, row.domain, row.where)


def _seconds(text: str, column: str, where: str) -> float:
    if not (found := _TIME.fullmatch(text)):
        raise UsageError(f"{where}: `{column}` should be seconds, as in 75.5, or a time in the video, as in 0:01:15.5")
    hours, minutes, seconds = found.groups("0")
    return 3600 * int(hours) + 60 * int(minutes) + float(seconds.replace(",", "."))


def _in_order(spans: list[Span]) -> list[Span]:
    spans = sorted(spans, key=lambda span: span.start_s)
    for before, after in pairwise(spans):
        if after.start_s < before.end_s:
            raise UsageError(f"{after.where}: its span overlaps that of {before.where}")
    return spans
