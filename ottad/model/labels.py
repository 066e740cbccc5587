"""Class names, from a user's file or from the model."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from timm.data import ImageNetInfo, infer_imagenet_subset

from ottad.config import tables, yaml_text
from ottad.errors import UsageError

_HEADERS = ("index", "id"), ("name", "label", "class")
_NUMBERED = re.compile(r"(\d+)\s*(?P<mark>[:.)=](?!\d)|\s)\s*(\S.*)")
IMAGENET = "imagenet"
"""In place of a labels file."""


def class_names(net: Any, file: Path | None = None) -> list[list[str]]:
    """For each class, the name to publish, then the others that it answers to."""
    outputs = net.num_classes
    asked = _asks_for_imagenet(file)
    if file and not asked:
        return [[name] for name in read_labels(file, outputs)]
    about = {} if asked else getattr(net, "pretrained_cfg", {})
    if own := about.get("label_names"):
        names = _counted(_in_order(own, "the model's label_names"), outputs, "the model's config")
        # ImageNet's classes answer to their ids, and to each name in their descriptions.
        known = _imagenet_names(outputs)
        fits = known and sum(name in aliases for name, aliases in zip(names, known, strict=True)) > 0.9 * outputs
        return [[name, *known[index]] if fits else [name] for index, name in enumerate(names)]
    if beside := about.get("labels_file"):
        return [[name] for name in read_labels(beside, outputs)]
    if known := _imagenet_names(outputs):
        named = asked or getattr(net, "has_timms_head", False)
        return known if named else [[str(index), aliases[-1]] for index, aliases in enumerate(known)]
    if asked:
        raise UsageError(f"`model.labels`: no ImageNet has the head's {outputs} classes")
    return [[str(index)] for index in range(max(outputs, 2))]


def open_vocabulary(file: Path) -> list[str]:
    """For a model that takes any number of classes."""
    names = [each[0] for each in _imagenet_names(1000)] if _asks_for_imagenet(file) else read_labels(file, None)
    if len(names) < 2:
        raise UsageError(f"{file} should name at least two classes")
    return names


def _asks_for_imagenet(file: Path | None) -> bool:
    return file is not None and file.name == IMAGENET and not file.exists()


def _imagenet_names(outputs: int) -> list[list[str]]:
    """Empty unless some ImageNet has as many classes. Each one's id comes last."""
    if not (subset := infer_imagenet_subset({"num_classes": outputs})):
        return []
    info = ImageNetInfo(subset)
    full = map(info.index_to_description, range(outputs))
    return [[*text.split(", "), text, wnid] for text, wnid in zip(full, info.label_names(), strict=True)]


def read_labels(path: Path, classes: int | None) -> list[str]:
    text = tables.read_text(path, limit_mb=8)
    if path.suffix.lower() == ".json":
        try:
            names = _in_order(json.loads(text), path)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is not valid JSON: {error}") from None
    elif path.suffix.lower() in (".yaml", ".yml"):
        names = _in_order(yaml_text.parse(text, str(path)), path)
    else:
        names = _from_lines(text, path, classes)
    return _counted(names, classes, path) if classes else names


def _counted(names: list[str], classes: int, origin: object) -> list[str]:
    """One logit tells two classes apart, and a single name is that of the second."""
    if classes == 1 and len(names) in (1, 2):
        return names if len(names) == 2 else [f"not {names[0]}", names[0]]
    if len(names) != classes:
        raise UsageError(
            f"{origin} has {len(names)} labels, but the model's head has {classes} classes; "
            "`model.labels` should be a file with one name for each class, and nothing else"
        )
    return names


def _in_order(data: Any, origin: object) -> list[str]:
    """From a list, index to name, name to index, or one of those under a usual key."""
    if isinstance(data, dict):
        for wrapper in ("label_names", "id2label", "labels", "names", "classes", "class_to_idx"):
            if isinstance(data.get(wrapper), list | dict):
                return _in_order(data[wrapper], origin)
        pairs = [(_name(key, origin), _name(value, origin)) for key, value in data.items()]
        # Names may be numbers too, as in torchvision's `class_to_idx`, where only the indexes are unquoted.
        name_first = all(isinstance(key, str) and isinstance(value, int) for key, value in data.items())
        return _by_index([pair[::-1] for pair in pairs] if name_first else pairs, origin)
    if not isinstance(data, list):
        raise UsageError(f"{origin} should hold a list of names, or a mapping between names and indexes")
    return [_name(name, origin) for name in data]


def _name(value: Any, origin: object) -> str:
    if value is None or isinstance(value, list | dict) or not str(value).strip():
        raise UsageError(f"{origin} has {json.dumps(value)[:40]} where a class's name or index should be")
    return str(value).lower() if isinstance(value, bool) else " ".join(str(value).split())


def _by_index(pairs: list[tuple[str, str]], origin: object) -> list[str]:
    for candidate in (pairs, [pair[::-1] for pair in pairs]):
        numbered = sorted((int(index), name) for index, name in candidate if index.isdecimal())
        if [index for index, _ in numbered] == list(range(len(pairs))):
            return [name for _, name in numbered]
    raise UsageError(f"{origin}: class indexes should run from 0 to {len(pairs) - 1}, each once")


def _index_and_name(rows: Iterable[tuple[int, list[str]]]) -> Iterator[list[str]]:
    """Under a header that names those two columns, the others are left out."""
    columns: list[int] = []
    for _, row in rows:
        header = [cell.lower() for cell in row]
        found = [[header.index(name) for name in names if name in header] for names in _HEADERS]
        columns = columns or ([places[0] for places in found] if all(found) else [])
        cells = row + [""] * max(columns, default=0)
        yield [cells[columns[0]].removesuffix(".0"), cells[columns[1]]] if columns else row


def _from_lines(text: str, path: Path, classes: int | None) -> list[str]:
    """Only numbered rows may have a title or header above them: elsewhere, dropping a row could shift labels."""
    lines = [line.strip() for line in text.splitlines() if line.strip(tables.DELIMITERS + " ")]
    for delimiter in tables.DELIMITERS:
        table = [[cell for cell in row if cell] for row in _index_and_name(tables.rows(text, delimiter, path))]
        if len(table) == 1 and len(table[0]) == max(classes or len(table[0]), 2):
            return table[0]
        pairs = [(row[0], row[1]) for row in table if len(row) == 2 and any(cell.isdecimal() for cell in row)]
        if len(pairs) >= max(2, len(table) - 3):
            return _by_index(pairs, path)
    if len(numbered := [match for line in lines if (match := _NUMBERED.fullmatch(line))]) == len(lines):
        indexes = sorted(int(match[1]) for match in numbered)
        if indexes == list(range(len(lines))):
            if any(match["mark"].isspace() for match in numbered):
                raise UsageError(
                    f"{path} is ambiguous: in `{lines[0][:80]}`, the number may be an index or part of the name. "
                    f"Put an index and a comma before each name, as in `0,{lines[0][:80]}`"
                )
            return _by_index([(match[1], match[3]) for match in numbered], path)
    return [line.strip(tables.DELIMITERS + '"') for line in lines]
