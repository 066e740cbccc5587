"""A batch's frames as a tensor, made only for the rows that need one."""

from collections.abc import Sequence

from torch import Tensor

from ottad.model.network import Network
from ottad.types import Pixels


class Images:
    def __init__(self, model: Network, frames: Tensor | Sequence[Pixels]) -> None:
        self._model, self._frames = model, frames
        self._rows = list(range(len(frames))) if isinstance(frames, Tensor) else []
        self._made = frames if isinstance(frames, Tensor) else None

    def __getitem__(self, rows: list[int]) -> Tensor:
        if self._made is not None and rows == self._rows:
            return self._made
        if isinstance(self._frames, Tensor):
            return self._frames[rows]
        self._rows, self._made = rows, self._model.to_images(self.given(rows))
        return self._made

    def given(self, rows: list[int]) -> list[Pixels]:
        """Their bytes, or none if the batch came as a tensor."""
        return [] if isinstance(self._frames, Tensor) else [self._frames[row] for row in rows]
