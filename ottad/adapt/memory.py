"""What methods remember of past frames."""

import math
from collections import Counter

import torch
from torch import Tensor
from torch.nn import functional

from ottad.adapt.losses import entropy
from ottad.adapt.state import Stateful, Tree


class Fifo(Stateful):
    """The newest `size` rows of a few aligned tensors, in a ring."""

    shared = ("size",)

    def __init__(self, size: int) -> None:
        self.size, self.written = size, 0
        self.rings: list[Tensor] = []

    def __len__(self) -> int:
        return min(self.written, self.size)

    @property
    def columns(self) -> list[Tensor]:
        """The rows held, in no particular order."""
        return [ring[: len(self)] for ring in self.rings]

    def newest(self, count: int) -> list[Tensor]:
        """Up to `count` rows, oldest first."""
        places = torch.arange(self.written - min(count, len(self)), self.written) % self.size
        return [ring[places] for ring in self.rings]

    def push(self, *columns: Tensor) -> None:
        columns = tuple(column.detach()[-self.size :] for column in columns)
        self.rings = self.rings or [column.new_zeros(self.size, *column.shape[1:]) for column in columns]
        places = torch.arange(self.written, self.written + len(columns[0])) % self.size
        for ring, column in zip(self.rings, columns, strict=True):
            ring[places] = column
        self.written += len(places)

    def clear(self) -> None:
        self.written = 0

    def load_state_dict(self, saved: Tree, device: torch.device) -> None:
        """Its size is a setting, which may have changed since."""
        super().load_state_dict(saved, device)
        if self.rings and len(self.rings[0]) != self.size:
            size, self.size = self.size, len(self.rings[0])
            newest = self.newest(size)
            self.size, self.written, self.rings = size, 0, []
            self.push(*newest)


def nearest(features: Tensor, bank: Tensor, count: int) -> Tensor:
    """(B, count) rows of `bank`, which holds unit vectors, by cosine."""
    return (features.detach() @ bank.T).topk(min(count, len(bank))).indices


class BalancedMemory(Stateful):
    """RoTTA's CSTU: a class-balanced store that prefers fresh and certain frames."""

    shared = ("size", "classes")

    def __init__(self, size: int, classes: int) -> None:
        self.size, self.classes = size, classes
        self.frames: list[Tensor] = []
        self.labels: list[int] = []
        self.doubts: list[float] = []
        self.ages: list[int] = []

    def offer(self, x: Tensor, logits: Tensor) -> None:
        doubts = (entropy(logits) / math.log(max(self.classes, 2))).tolist()
        for frame, label, doubt in zip(x, logits.argmax(1).tolist(), doubts, strict=True):
            if math.isfinite(doubt) and (place := self._place(label, doubt)) is not None:
                slot = slice(place, place + 1)
                self.frames[slot] = [(frame * 255).round().byte()]
                self.labels[slot], self.doubts[slot], self.ages[slot] = [label], [doubt], [0]
            self.ages = [age + 1 for age in self.ages]

    def _badness(self, age: int, doubt: float) -> float:
        return 1 / (1 + math.exp(-age / self.size)) + doubt

    def _place(self, label: int, doubt: float) -> int | None:
        held = Counter(self.labels)
        under_quota = held[label] < self.size / self.classes
        if under_quota and len(self.labels) < self.size:
            return len(self.labels)
        most = max(held.values())
        rivals = [i for i, other in enumerate(self.labels) if (held[other] == most if under_quota else other == label)]
        badness, worst = max((self._badness(self.ages[i], self.doubts[i]), i) for i in rivals)
        return worst if badness > self._badness(0, doubt) else None

    def sample(self) -> tuple[Tensor, Tensor]:
        """The frames, and weights that fall with age."""
        frames = torch.stack(self.frames).float() / 255
        return frames, torch.sigmoid(-frames.new_tensor(self.ages) / self.size)


class Reservoir(Stateful):
    """NOTE's store, which keeps the predicted classes even."""

    shared = ("size",)

    def __init__(self, size: int, classes: int) -> None:
        self.size = size
        self.frames: list[Tensor] = []
        self.labels: list[int] = []
        self.seen = [0] * classes

    def offer(self, frame: Tensor, label: int, random: torch.Generator, *, always: bool) -> None:
        """Unless `always`, a frame of a largest class gets in only as often as keeps a fair sample of that class."""
        self.seen[label] += 1
        place, held = len(self.labels), Counter(self.labels)
        if place == self.size:
            most, (chance, pick) = max(held.values()), torch.rand(2, generator=random).tolist()
            if held[label] == most and not always and chance >= most / self.seen[label]:
                return
            rivals = [i for i, other in enumerate(self.labels) if held[other] == most]
            rivals = [i for i in rivals if self.labels[i] == label] or rivals
            place = rivals[int(pick * len(rivals))]
        self.frames[place : place + 1], self.labels[place : place + 1] = [(frame * 255).round().byte()], [label]

    def images(self) -> Tensor:
        return torch.stack(self.frames).float() / 255


class Supports(Stateful):
    """T3A's most certain features of each class, starting from the classifier's own rows."""

    shared = ("classes", "per_class", "kept")

    def __init__(
        self, weight: Tensor, bias: Tensor, per_class: int, *, unit_length: bool = True, scores: bool = False
    ) -> None:
        self.classes, self.per_class = len(weight), per_class
        self.kept = functional.normalize if unit_length else torch.clone
        logits = functional.linear(weight, weight, bias)
        self.features, self.labels, self.doubts = self.kept(weight), logits.argmax(1), entropy(logits)
        self.scores = logits.softmax(1) if scores else None

    def add(self, features: Tensor, logits: Tensor) -> None:
        finite = logits.isfinite().all(1)
        features = torch.cat([self.features, self.kept(features[finite])])
        labels = torch.cat([self.labels, logits[finite].argmax(1)])
        doubts = torch.cat([self.doubts, entropy(logits[finite])])
        order = doubts.argsort(stable=True)
        order = order[labels[order].argsort(stable=True)]
        rank = torch.arange(len(order), device=order.device) - torch.searchsorted(labels[order], labels[order])
        keep = order[rank < self.per_class]
        self.features, self.labels, self.doubts = features[keep], labels[keep], doubts[keep]
        if self.scores is not None:
            self.scores = torch.cat([self.scores, logits[finite].softmax(1)])[keep]

    def means(self) -> Tensor:
        """(classes, width). A class with no supports has zeros."""
        labels, rows = self.labels.sort(stable=True)
        starts = torch.searchsorted(labels, torch.arange(self.classes, device=labels.device))
        return functional.embedding_bag(rows, self.features, starts)  # `index_add` has no fixed order on a GPU
