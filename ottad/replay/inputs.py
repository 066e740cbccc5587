"""The files that a replay or a calibration reads."""

import os
from collections.abc import Iterator
from pathlib import Path

from ottad.config.schema import Config
from ottad.model.loading import model_files
from ottad.replay.manifest import file_beside, read_rows
from ottad.replay.spans import is_video, spans_file
from ottad.stream import images

_RESULT_SUFFIXES = (".json", ".csv", ".html")


def data_files(data: Path, spans: Path | None, leaving_out: Path | None = None) -> Iterator[Path]:
    if data.is_dir():
        yield from _under(data, leaving_out)
    elif is_video(data):
        yield from (data, spans_file(data, spans))
    else:
        yield data
        yield from (file_beside(data.parent, row.path) for row in read_rows(data))


def media_under(folder: Path) -> Iterator[Path]:
    return (file for file in _under(folder, None) if file.suffix.lower() in images.SUFFIXES | images.VIDEO_SUFFIXES)


def replay_files(data: Path, config: Config) -> Iterator[Path]:
    """Earlier results that were left among the data aren't part of it."""
    yield from model_files(config.model)
    yield from filter(None, [config.adapt.calibration])
    for file in data_files(data, config.replay.spans):
        if not data.is_dir() or file.suffix.lower() not in _RESULT_SUFFIXES:
            yield file


def _under(folder: Path, leaving_out: Path | None) -> Iterator[Path]:
    """Links to folders are followed, once each."""
    visited = {leaving_out.resolve()} if leaving_out else set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in visited and parent != str(folder):
            folders.clear()
            continue
        visited.add(real)
        folders.sort()
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))
