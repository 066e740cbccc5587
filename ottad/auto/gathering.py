"""A calibration that the stream supplies itself, in its good periods. The frames stay in memory."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ottad.auto import look
from ottad.auto.bank import Bank
from ottad.backends.eager import Pass
from ottad.types import Pixels

MOST_FRAMES = 192
_LEAST_SEEN = 128


class _Kept(NamedTuple):
    pixels: Tensor
    logits: Tensor
    features: Tensor
    look: Tensor


class Gathering:
    """An even sample of each class over time. When it is full, the largest class is thinned."""

    def __init__(self) -> None:
        self._kept: dict[int, list[_Kept]] = {}
        self._strides: dict[int, int] = {}
        self._counts: dict[int, int] = {}

    def offer(self, frames: Sequence[Pixels], frozen: Pass) -> None:
        """Dark, flat, noisy or infrared frames are never taken for normal, even if they are all that has been seen."""
        looks = look.measure(frames)
        if not (rows := look.daylight(looks).nonzero()[:, 0].tolist()):
            return
        outputs = torch.cat([frozen.logits, frozen.features], 1).cpu()
        logits, features = outputs.split([frozen.logits.shape[1], frozen.features.shape[1]], 1)
        for row in (row for row in rows if logits[row].isfinite().all()):
            label = int(logits[row].argmax())
            self._counts[label] = self._counts.get(label, 0) + 1
            if self._counts[label] % self._strides.setdefault(label, 1):
                continue
            parts = torch.tensor(frames[row]).permute(2, 0, 1), logits[row], features[row], looks[row]
            self._kept.setdefault(label, []).append(_Kept(*(part.clone() for part in parts)))
            if sum(map(len, self._kept.values())) > MOST_FRAMES:
                largest = max(self._kept, key=lambda each: len(self._kept[each]))
                self._kept[largest] = self._kept[largest][::2]
                self._strides[largest] *= 2

    @property
    def seen(self) -> int:
        return sum(self._counts.values())

    def bank(self) -> Bank | None:
        if self.seen < _LEAST_SEEN:
            return None
        pixels, logits, features, looks = zip(*(kept for rows in self._kept.values() for kept in rows), strict=True)
        return Bank.choose([*pixels], torch.stack(logits), torch.stack(features), torch.stack(looks), MOST_FRAMES)
