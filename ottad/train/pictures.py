"""Class folders, read and cut as the daemon would cut them."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np
import torch
from tqdm import tqdm

from ottad.config import taught
from ottad.errors import UsageError
from ottad.stream import images
from ottad.stream.geometry import Cutter
from ottad.types import Pixels

MOST_IN_A_FOLDER = 2000
MOST_CLASSES = 1000
LEAST_PER_CLASS = 2
log = logging.getLogger(__name__)


class Example(NamedTuple):
    file: Path
    label: int
    origin: int  # which of the given folders it is from


class Examples(NamedTuple):
    classes: list[str]
    all: list[Example]


def list_examples(parents: Sequence[Path]) -> Examples:
    """Folders whose names differ only in case are one class."""
    names: dict[str, str] = {}
    found: dict[str, list[tuple[Path, int]]] = defaultdict(list)
    folders: dict[str, Path] = {}
    for origin, parent in enumerate(parents):
        for folder in _class_folders(parent):
            files = _thinned(images.files_under(folder), folder)
            name = " ".join(normalize("NFC", taught.label_of(folder.name, files[0]) if files else folder.name).split())
            if not name.isprintable() or not name:
                raise UsageError(f"{folder}: a class's name should be printable UTF-8 text")
            names.setdefault(name.casefold(), name)
            found[name.casefold()] += [(file, origin) for file in files]
            folders.setdefault(name.casefold(), folder)
    for key, pictures in found.items():
        if len(pictures) < LEAST_PER_CLASS:
            raise UsageError(
                f"{folders[key]} has {'only one picture' if pictures else 'no pictures'}; "
                f"a class needs at least {LEAST_PER_CLASS}, and five or more are better"
            )
    if not 2 <= len(names) <= MOST_CLASSES:
        there = f"there is only `{next(iter(names.values()))}`" if len(names) == 1 else f"there are {len(names)}"
        raise UsageError(f"a model needs from 2 to {MOST_CLASSES} classes, each a folder of pictures, and {there}")
    keys = sorted(names)
    examples = [Example(file, label, origin) for label, key in enumerate(keys) for file, origin in found[key]]
    return Examples([names[key] for key in keys], examples)


def _class_folders(parent: Path) -> list[Path]:
    if not parent.is_dir():
        raise UsageError(f"{parent} is not a folder")
    entries = images.visible(parent)
    if loose := [path for path in entries if path.suffix.lower() in images.SUFFIXES and not path.is_dir()]:
        if not any(map(Path.is_dir, entries)):
            raise UsageError(f"{parent} holds pictures; give the folder above it, which has a folder for each class")
        log.warning("leaving out %d pictures that are in no class's folder, such as %s", len(loose), loose[0])
    if not entries:
        raise UsageError(f"{parent} is empty; it should hold a folder of pictures for each class")
    return [path for path in entries if path.is_dir() and not (path / "model.safetensors").exists()]


def _thinned(files: list[Path], folder: Path) -> list[Path]:
    if len(files) <= MOST_IN_A_FOLDER:
        return files
    log.info("taking an even sample of %d of the %d pictures in %s", MOST_IN_A_FOLDER, len(files), folder)
    return [files[place] for place in np.linspace(0, len(files) - 1, MOST_IN_A_FOLDER, dtype=int)]


def read_pictures(files: Sequence[Path], cut: Cutter) -> list[Pixels]:
    """Every picture that can't be read is named at once."""
    album, as_it_is = images.Album(files), Cutter(cut.spec)

    def read(file: Path) -> Pixels | str:
        try:
            return (as_it_is if taught.is_taught(file) else cut)(album.read(file))
        except images.BadMediaError as error:
            return f"{file}: {error}"

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        results = list(tqdm(pool.map(read, files), "reading", len(files), unit="picture", disable=None))
    if faults := [each for each in results if isinstance(each, str)]:
        more = [f"and {len(faults) - 10} more"] if len(faults) > 10 else []
        raise UsageError("\n".join(["remove or replace the pictures that can't be read:", *faults[:10], *more]))
    return [each for each in results if not isinstance(each, str)]
