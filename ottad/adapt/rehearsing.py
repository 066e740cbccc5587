"""What the methods share that learn from a store of frames."""

from ottad.adapt.adapter import Adapter
from ottad.config.schema import Count


class FromStore(Adapter):
    """It learns every `memory` frames, from a store of that many."""

    optimizer, lr_batch = "adam", None
    memory: Count = 64
    frames = 0

    def most_rehearsed(self, n: int) -> int:
        """Frames of the store, during a batch of `n`."""
        return -(-n // self.memory) * self.memory

    def reserved_bytes(self) -> int:
        return self.memory * 3 * self.model.input.height * self.model.input.width

    def is_due(self) -> bool:
        """Call it once for each frame."""
        self.frames += 1
        return self.frames % self.memory == 0
