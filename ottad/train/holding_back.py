"""Which pictures to test on. A picture's near-duplicates go with it, or the test would be of memory."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ottad.stream.stillness import cells_of
from ottad.types import Pixels

_SHARE, _MOST_SHARE = 0.15, 0.35
_COPY, _ALIKE = 2e-6, 0.15  # one less the correlation of layouts


def held_back(pictures: Sequence[Pixels], labels: Any) -> Any:
    """A mask. A class whose pictures are all copies of one has none."""
    chosen, random = np.zeros(len(pictures), bool), np.random.default_rng(0)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        groups = _groups([pictures[row] for row in rows.tolist()])
        sizes, count = Counter(groups.tolist()), 0
        most = max(_MOST_SHARE * len(rows), min(sizes.values()) if len(sizes) > 1 else 0)
        for group in random.permutation([*sizes]):
            if count < _SHARE * len(rows) and count + sizes[group] <= most:
                chosen[rows[groups == group]], count = True, count + sizes[group]
    return chosen


def _groups(pictures: Sequence[Pixels]) -> Any:
    """Single linkage. A fixed camera's pictures are all alike, so it stops while enough are left to hold back."""
    groups = np.arange(len(pictures))
    for distance, one, other in sorted(_spanning_tree(pictures)):
        joined = (groups == groups[one]) | (groups == groups[other])
        if distance > _ALIKE or (distance > _COPY and joined.mean() > 1 - _MOST_SHARE):
            break
        groups[joined] = groups[one]
    return groups


def _spanning_tree(pictures: Sequence[Pixels]) -> list[tuple[float, int, int]]:
    """Prim's algorithm."""
    layouts = np.stack([cells_of(picture)[..., 0].ravel() for picture in pictures])
    layouts -= layouts.mean(1, keepdims=True)
    layouts /= np.linalg.norm(layouts, axis=1, keepdims=True) + 1e-6
    distances = 1 - layouts @ layouts.T
    nearest, via, edges = np.full(len(pictures), np.inf), np.zeros(len(pictures), int), []
    latest = 0
    for _ in range(len(pictures) - 1):
        distances[:, latest] = nearest[latest] = np.inf
        via[distances[latest] < nearest] = latest
        nearest = np.minimum(nearest, distances[latest])
        latest = int(nearest.argmin())
        edges.append((float(nearest[latest]), int(via[latest]), latest))
    return edges
