"""What a method adds to a network for a pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Generator, Tensor

from ottad.model.network import Network, Weights

Hooks = dict[str, Callable[[Tensor, Tensor], Tensor | None]]
"""By a layer's name. Each gets the layer's input and output, and may give another output."""


@dataclass(frozen=True)
class Addition:
    """It holds no tensors: its parameters come with each pass's weights. Equal additions cost the same."""

    tokens: int = 0  # that it puts after a transformer's class token

    def fresh(self, network: Network, random: Generator) -> Weights:
        """Its parameters before any learning, under names that the network doesn't have."""
        return {}

    def hooks(self, weights: Mapping[str, Tensor], report: list[Tensor]) -> Hooks:
        """What they append to `report`, each (B, any width), comes back as the pass's stage features."""
        return {}


NOTHING = Addition()
