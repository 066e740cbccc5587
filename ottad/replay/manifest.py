"""CSV manifests: a row for each image, or for each region of one."""

import os
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

from ottad.config import tables
from ottad.errors import UsageError
from ottad.replay.samples import Dataset, Labels, Sample, fixed
from ottad.stream.images import Album

LIMIT_MB = 200
_TITLE_ROWS = 20


class Row(NamedTuple):
    """A column that the file lacks is empty."""

    where: str
    path: str = ""
    label: str = ""
    domain: str = ""
    region: str = ""
    start: str = ""
    end: str = ""


_COLUMNS = Row._fields[1:]


def read_rows(path: Path, needed: tuple[str, ...] = ("path", "label")) -> Iterator[Row]:
    text = tables.read_text(path, LIMIT_MB)
    delimiter, header_line, header = _find_header(text, path, needed)
    columns = {name: header.index(name) for name in _COLUMNS if name in header}
    empty = True
    for line, cells in tables.rows(text, delimiter, path):
        if line <= header_line or [cell.lower() for cell in cells] == header:
            continue
        where, empty = f"{path}, row {line}", False
        if any(delimiter in cell and "\n" in cell for cell in cells):
            first = line - sum(cell.count("\n") for cell in cells)
            raise UsageError(f'{path}, row {first}: a `"` is opened and not closed, and swallows the rows after it')
        if any(cells[len(header) :]):
            raise UsageError(f"{where}: more cells than the header has; quote any that holds `{delimiter}`")
        yield Row(where, **{name: cells[at] for name, at in columns.items() if at < len(cells)})
    if empty:
        raise UsageError(f"{path} has no rows under its header")


def read_manifest(path: Path, labels: Labels) -> Dataset:
    """Rows for the regions of one image make one sample, wherever they stand. A region's second row starts another."""
    entries: list[tuple[str, Sample]] = []
    pictures: dict[tuple[str, int], dict[str, int | None]] = {}
    seen: Counter[tuple[str, str]] = Counter()
    album = Album()
    for row in read_rows(path):
        label = labels.index(row.label, row.where) if row.label else None
        if not row.region:
            entries.append((row.domain or "all", image_sample(album, path.parent, row.path, label, row.where)))
            continue
        seen[row.path, row.region] += 1
        if (key := (row.path, seen[row.path, row.region])) not in pictures:
            pictures[key] = {}
            sample = image_sample(album, path.parent, row.path, None, row.where)
            entries.append((row.domain or "all", sample._replace(regions=pictures[key])))
        pictures[key][row.region] = label
    runs = groupby(entries, key=lambda entry: entry[0])
    return Dataset([fixed(name, [sample for _, sample in run]) for name, run in runs], in_order=True, benchmark=False)


def file_beside(folder: Path, name: str) -> Path:
    return folder / name.replace("\\", "/")


def image_sample(album: Album, folder: Path, name: str, label: int | None, where: str) -> Sample:
    file = file_beside(folder, name)
    if not os.path.isfile(file):  # noqa: PTH113 (unlike Path's, it takes names that are too long)
        raise UsageError(f"{where}: there is no image `{name[:200]}`")
    return Sample(label, album.add(file), f"{where}: {name}", name=file.name)


def _find_header(text: str, path: Path, needed: tuple[str, ...]) -> tuple[str, int, list[str]]:
    for delimiter in tables.DELIMITERS:
        for line, cells in islice(tables.rows(text[:20_000], delimiter, path), _TITLE_ROWS):
            header = [cell.lower() for cell in cells]
            if set(needed) <= set(header):
                if twice := [name for name in _COLUMNS if header.count(name) > 1]:
                    raise UsageError(f"{path}, row {line}: two columns are named `{twice[0]}`")
                return delimiter, line, header
    names = " and ".join(f"`{name}`" for name in needed)
    raise UsageError(f"{path} needs a header row that names the columns {names}, and maybe `domain` and `region`")
