"""A view that hasn't changed needs no pass."""

from torch import Tensor
from torch.nn import functional

_CELLS = 28  # along each side, so that anything of 1% of the view fills a cell
_CHANGE = 0.4  # of the view's own deviation, so the same by day and by night
_OLDEST_FRAMES = 30


def cells_of(images: Tensor) -> Tensor:
    """On the CPU."""
    return functional.adaptive_avg_pool2d(images, _CELLS).cpu()


class Stillness:
    """For one view. Frames are compared with the last one that was computed, so a slow change adds up."""

    def __init__(self) -> None:
        self._computed: Tensor | None = None
        self._limit = 0.0
        self._age = 0

    def unchanged(self, cells: Tensor, *, healthy: bool = True) -> bool:
        self._age += 1
        fresh = healthy and self._age <= _OLDEST_FRAMES
        if fresh and self._computed is not None and float((cells - self._computed).abs_().max()) < self._limit:
            return True
        self._computed, self._age = cells.clone() if healthy else None, 0
        self._limit = _CHANGE * float(cells.mean(0).std())
        return False
