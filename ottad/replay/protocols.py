"""The order in which a dataset's samples are played."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from natsort import index_natsorted, ns

from ottad.config.schema import ReplayConfig
from ottad.errors import UsageError, suggest
from ottad.replay.samples import Dataset, Domain, Sample

_GRADUAL = (1, 2, 3, 4, 5, 4, 3, 2, 1)
_LEAST_CHUNK, _MOST_DRAWS = 10, 20


class Item(NamedTuple):
    sample: Sample
    domain: str
    identity: tuple[int, int]  # its part of the dataset and its row there, whatever the order
    opens: bool  # whether a new batch starts here


class Stream:
    """One loop. Making it lists every sample, so that bad input is found before the run."""

    def __init__(self, dataset: Dataset, config: ReplayConfig, seed: int) -> None:
        self._dataset, self._config, self._seed = dataset, config, seed
        names = list(dict.fromkeys(domain.name for domain in dataset.domains))
        for name in set(config.domains) - set(names):
            raise UsageError(f"`replay.domains`: the data has no domain `{name}`{suggest(name, names)}")
        if config.protocol == "gradual" and not dataset.severities:
            raise UsageError("`replay.protocol: gradual` needs a set with severities, or `replay.corrupt`")
        if config.protocol == "mixed" and dataset.sharded:
            raise UsageError("`replay.protocol: mixed` can't pool CCC's shards; their order is the benchmark")
        numbered = list(enumerate(dataset.domains))
        chosen = [entry for name in config.domains for entry in numbered if entry[1].name == name] or numbered
        self._parts = [
            (number * 10 + severity, domain, severity)
            for number, domain in chosen
            for severity in (_GRADUAL if config.protocol == "gradual" else [config.severity])
        ]
        self.length = None if dataset.sharded else sum(len(rows) for *_, rows in self._selections())

    def __iter__(self) -> Iterator[Item]:
        items = self._in_turn()
        if self._config.protocol != "mixed":
            return items
        pool = list(items)
        return (pool[place]._replace(opens=False) for place in self._random().permutation(len(pool)))

    def _random(self) -> np.random.Generator:
        return np.random.default_rng(self._seed)

    def _selections(self) -> Iterator[tuple[int, Domain, Sequence[Sample], Sequence[int]]]:
        taken: dict[str, int] = {}
        for part, domain, severity in self._parts:
            samples = domain.samples(severity)
            rows = self._order(samples)
            if limit := self._config.limit:
                already = 0 if self._dataset.severities else taken.get(domain.name, 0)  # a manifest may return to one
                rows = rows[: limit - already]
                taken[domain.name] = already + len(rows)
            yield part, domain, samples, rows

    def _order(self, samples: Sequence[Sample]) -> list[int]:
        """Files that were sorted into class folders tell their order by their names, unless each folder reuses them."""
        rows = list(range(len(samples)))
        if self._dataset.in_order:
            return rows
        if self._config.protocol != "camera":
            return list(self._random().permutation(len(samples)).tolist())
        names = [sample.name for sample in samples]
        return index_natsorted(names, alg=ns.IGNORECASE) if len(set(names)) == len(names) else rows

    def _in_turn(self) -> Iterator[Item]:
        apart = self._config.protocol == "reset" or not self._dataset.in_order
        for part, domain, samples, rows in self._selections():
            if self._config.protocol == "correlated":
                labels = np.array([-1 if samples[row].label is None else samples[row].label for row in rows])
                rows = [rows[place] for place in correlated_order(labels, self._config.dirichlet, self._random())]
            for place, row in enumerate(rows):
                yield Item(samples[row], domain.name, (part, row), apart and place == 0)


def correlated_order(labels: np.ndarray, concentration: float, random: np.random.Generator) -> list[int]:
    """Each class is split among as many chunks as there are classes by a Dirichlet draw, and is contiguous in each.

    Draws are repeated until every chunk has ten frames. If that is out of reach, the best draw is taken.
    """
    classes = [random.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    if concentration == 0 or not classes:
        return [int(place) for members in classes for place in members]
    best: list[list[np.ndarray]] = []
    best_least = -1
    for _ in range(_MOST_DRAWS):
        chunks: list[list[np.ndarray]] = [[] for _ in classes]
        sizes = np.zeros(len(classes), int)
        for members in classes:
            room = sizes < len(labels) / len(classes)
            shares = np.nan_to_num(random.dirichlet(np.full(len(classes), concentration))) * room
            shares = shares if shares.sum() > 0 else np.arange(len(classes)) == random.choice(np.flatnonzero(room))
            edges = (np.cumsum(shares) / shares.sum() * len(members) + 1e-9).astype(int)
            counts = np.diff(edges, prepend=0)
            sizes += counts
            for chunk in np.flatnonzero(counts):
                chunks[chunk].append(members[edges[chunk] - counts[chunk] : edges[chunk]])
        if sizes.min() > best_least:
            best, best_least = chunks, sizes.min()
        if best_least >= _LEAST_CHUNK:
            break
    return [int(place) for runs in best for turn in random.permutation(len(runs)) for place in runs[turn]]
