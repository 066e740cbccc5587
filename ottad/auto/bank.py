"""Frames from good conditions, with the frozen model's answers: all that rehearsal learns from and is examined on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ottad.auto import look

LEAST_PER_CLASS = 6
_SURE_SCORE = 0.5
_HELD_BACK_BLOCKS, _BLOCKS = (3, 9), 12
_EXAM_FRAMES, _LEAST_EXAM_FRAMES_PER_CLASS = 32, 4


@dataclass(frozen=True)
class Bank:
    pixels: list[Tensor]  # each (3, H, W), in bytes. They aren't stacked, so banks share what they have in common.
    logits: Tensor
    features: Tensor
    looks: Tensor
    held_back: Tensor  # never learned from

    @classmethod
    def choose(cls, pixels: list[Tensor], logits: Tensor, features: Tensor, looks: Tensor, most: int) -> "Bank | None":
        """At most `most` frames, shared evenly between classes and spread over time. One class alone teaches nothing.

        Neighbouring frames are alike, so whole stretches of them are held back.
        """
        scores, labels = logits.softmax(1).max(1)
        groups = [((labels == label) & (scores > _SURE_SCORE)).nonzero()[:, 0] for label in labels.unique()]
        groups = sorted((rows for rows in groups if len(rows) >= LEAST_PER_CLASS), key=len)
        if len(groups) < 2:
            return None
        kept: list[int] = []
        held_back: list[bool] = []
        for done, rows in enumerate(groups):
            count = min(len(rows), (most - len(kept)) // (len(groups) - done))
            kept += rows[np.linspace(0, len(rows) - 1, count, dtype=int)].tolist()
            blocks = np.arange(count) * _BLOCKS // count
            held_back += (np.isin(blocks, _HELD_BACK_BLOCKS) | (np.arange(count) == count // 4)).tolist()
        frames = [pixels[row] for row in kept]
        return cls(frames, logits[kept], features[kept], looks[kept], torch.tensor(held_back))

    @cached_property
    def labels(self) -> Tensor:
        return self.logits.argmax(1)

    @cached_property
    def covered(self) -> Tensor:
        """Whether each of the model's classes is here."""
        return self.labels.bincount(minlength=self.logits.shape[1]) > 0

    @cached_property
    def normal(self) -> look.Normal:
        return look.Normal.of(self.looks)

    @cached_property
    def layouts(self) -> Tensor:
        return torch.cat([look.layouts(frame[None].float()) for frame in self.pixels])

    @cached_property
    def fixed_view(self) -> bool:
        return look.share_a_background(self.layouts)

    @cached_property
    def exam_rows(self) -> Tensor:
        """The same number of held-back frames from each class."""
        classes = int(self.covered.sum())
        count = classes * max(_EXAM_FRAMES // classes, _LEAST_EXAM_FRAMES_PER_CLASS)
        return self.draw(count, np.random.default_rng(0), held_back=True)

    def draw(self, count: int, random: np.random.Generator, *, held_back: bool) -> Tensor:
        """Rows that take each class in turn, and repeat a frame only when its class has run out."""
        pool = self.held_back == held_back
        groups = [(pool & (self.labels == label)).nonzero()[:, 0].numpy() for label in self.labels[pool].unique()]
        turns = -(-count // len(groups))
        columns = [np.concatenate([random.permutation(rows) for _ in range(turns // len(rows) + 1)]) for rows in groups]
        return torch.from_numpy(np.stack([column[:turns] for column in columns], 1).flatten()[:count])

    def images(self, rows: Tensor, device: torch.device) -> Tensor:
        return torch.stack([self.pixels[row] for row in rows.tolist()]).to(device).float().div_(255)
