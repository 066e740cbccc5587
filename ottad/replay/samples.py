"""What every data layout is read into."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ottad.errors import UsageError, suggest
from ottad.types import Pixels

CORRUPTIONS = (
    "gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur",
    "snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression",
)  # fmt: skip


class Sample(NamedTuple):
    label: int | None  # None: played, but not scored
    load: Callable[[], Pixels]
    where: str  # the file and row, for errors
    name: str = ""  # the file's own
    regions: Mapping[str, int | None] | None = None  # each one's label, in place of `label`


@dataclass(frozen=True)
class Domain:
    name: str
    samples: Callable[[int], Sequence[Sample]]
    """Takes a severity, which only corrupted sets heed. Called again for each loop, and may be lazy."""


@dataclass(frozen=True)
class Dataset:
    domains: list[Domain]
    in_order: bool = False  # its order is part of it, and batches run across its domains' edges
    benchmark: bool = True  # in a published layout, so not from the user's camera
    severities: bool = False
    sharded: bool = False  # too large to list before playing


def fixed(name: str, samples: Sequence[Sample]) -> Domain:
    return Domain(name, lambda _: samples)


def _plain(name: str) -> str:
    """macOS stores a folder's accents apart from their letters."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


class Labels:
    """Finds a class by its name, its wnid or its index."""

    def __init__(self, aliases: list[list[str]]) -> None:
        self.count = len(aliases)
        self._names = [names[0] for names in aliases]
        self._indexes: dict[str, set[int]] = {}
        for index, names in enumerate(aliases):
            for name in names:
                self._indexes.setdefault(_plain(name), set()).add(index)
        self.unnamed = all(name == str(index) for index, name in enumerate(self._names))
        self._numeric_names = any(name.isdecimal() and name != str(i) for i, name in enumerate(self._names))

    def knows(self, names: Iterable[str]) -> bool:
        return all(_plain(name) in self._indexes for name in names)

    def index(self, label: str, where: str) -> int:
        label = re.sub(r"^(\d+)[.,]0+$", r"\1", label)  # as pandas writes a column that has empty cells
        found = self._indexes.get(_plain(label), set())
        if len(found) > 1:  # a class's own name outranks another's synonym
            found = {index for index in found if _plain(self._names[index]) == _plain(label)} or found
        if len(found) > 1:
            raise UsageError(f"{where}: `{label}` names classes {sorted(found)}; use the index or the wnid")
        if found:
            return next(iter(found))
        if label.isdecimal() and len(label) < 10 and not self._numeric_names:
            return self.checked(int(label), where)
        raise UsageError(f"{where}: the model has no class `{label[:80]}`{suggest(label[:80], self._names)}")

    def checked(self, index: int, where: str) -> int:
        if not 0 <= index < self.count:
            raise UsageError(f"{where}: label {index} doesn't fit a model with {self.count} classes")
        return index
