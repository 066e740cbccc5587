"""CSV manifests: `path,label[,domain]`."""

import os
from functools import partial
from itertools import groupby, islice
from pathlib import Path

from ottad.config import tables
from ottad.errors import UsageError
from ottad.replay.samples import Dataset, Labels, Sample, fixed
from ottad.stream.images import read_image

LIMIT_MB = 200
_TITLE_ROWS = 20


def read_manifest(path: Path, labels: Labels) -> Dataset:
    text = tables.read_text(path, LIMIT_MB)
    delimiter, header_line, header = _find_header(text, path)
    columns = [header.index(name) if name in header else None for name in ("path", "label", "domain")]
    entries = []
    for line, cells in tables.rows(text, delimiter, path):
        if line <= header_line or [cell.lower() for cell in cells] == header:
            continue
        where = f"{path}, row {line}"
        if any(cells[len(header) :]):
            raise UsageError(f"{where}: more cells than the header has; quote any that holds `{delimiter}`")
        file, label, domain = (cells[at] if at is not None and at < len(cells) else "" for at in columns)
        index = labels.index(label, where) if label else None
        entries.append((domain or "all", image_sample(path.parent, file, index, where)))
    if not entries:
        raise UsageError(f"{path} has no rows under its header")
    runs = groupby(entries, key=lambda entry: entry[0])
    return Dataset([fixed(name, [sample for _, sample in run]) for name, run in runs], in_order=True)


def image_sample(folder: Path, name: str, label: int | None, where: str) -> Sample:
    file = folder / name.replace("\\", "/")
    if not os.path.isfile(file):  # noqa: PTH113 (unlike Path's, it takes names that are too long)
        raise UsageError(f"{where}: there is no image `{name[:200]}`")
    return Sample(label, partial(read_image, file), f"{where}: {name}")


def _find_header(text: str, path: Path) -> tuple[str, int, list[str]]:
    for delimiter in tables.DELIMITERS:
        for line, cells in islice(tables.rows(text[:20_000], delimiter, path), _TITLE_ROWS):
            header = [cell.lower() for cell in cells]
            if {"path", "label"} <= set(header):
                if twice := [name for name in ("path", "label", "domain") if header.count(name) > 1]:
                    raise UsageError(f"{path}, row {line}: two columns are named `{twice[0]}`")
                return delimiter, line, header
    raise UsageError(f"{path} needs a header row that names the columns `path` and `label`, and maybe `domain`")
