"""Counting FLOPs, where a multiply-add is two."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


def _convolution_backward(grad: Any, x: Any, weight: Any, *options: Any, **_: Any) -> int:
    """Each gradient costs what the forward pass did. Torch's own formula forgets the groups."""
    transposed, wanted = options[4], options[7]
    places = (x if transposed else grad)[2:]
    return 2 * grad[0] * math.prod(places) * math.prod(weight) * sum(wanted[:2])


def count_flops(run: Callable[[], object]) -> int:
    """Torch's counter doesn't see into fused attention on the CPU, so attention runs unfused."""
    formulas = {torch.ops.aten.convolution_backward: _convolution_backward}
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        run()
    return counter.get_total_flops()
