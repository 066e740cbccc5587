"""The memory that one more frame needs, from passes of one and two frames, so that measuring can't overshoot."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_LIVE_AT_ONCE = 4  # tensors of the widest layer's size: its input, its output, a residual and a workspace


def widest_bytes(run: Callable[[int], object]) -> int:
    """For a pass with no gradient. `run` takes a number of frames."""
    sizes = [0]

    def note(_: nn.Module, __: object, output: object) -> None:
        sizes.append(output.nbytes if isinstance(output, Tensor) else 0)

    with nn.modules.module.register_module_forward_hook(note):
        run(1)
    return _LIVE_AT_ONCE * max(sizes)


def graph_bytes(run: Callable[[int], object]) -> int:
    """What autograd keeps for the backward pass. The difference leaves out the weights."""

    def kept(frames: int) -> int:
        storages: dict[int, Tensor] = {}

        def note(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.detach()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            run(frames)
        return sum(tensor.untyped_storage().nbytes() for tensor in storages.values())

    return kept(2) - kept(1)
