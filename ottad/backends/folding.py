"""Frozen convolutions on the CPU, with the BatchNorm that follows each folded in and the weights packed once."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from ottad.backends.kernels import is_plain_convolution

_onednn = torch.ops.mkldnn


class Folding:
    """Set `active` only for float32 passes of the source weights, with stored statistics and no gradient."""

    def __init__(self) -> None:
        self.active = False
        self._packed: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self._folded: set[nn.Module] = set()

    def absorbs(self, norm: nn.Module) -> bool:
        return self.active and norm in self._folded

    def prepare(self, net: nn.Module, run: Callable[[], Tensor]) -> None:
        """Pairs are found by watching `run`. That can't see a second use of an output, so the result is checked."""
        last: list[Any] = [None, None]

        def pair(norm: Any, given: tuple[Tensor]) -> None:
            conv, output = last
            if given[0] is output:
                statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
                weight, bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
                shape = [1, conv.in_channels, *output.shape[2:]]
                self._packed[conv] = _onednn._reorder_convolution_weight(weight, *_geometry(conv), shape), bias
                self._folded.add(norm)
                conv.forward = partial(self._convolve, conv, conv.forward)

        with ExitStack() as hooks:
            for module in net.modules():
                if is_plain_convolution(module):
                    hook = module.register_forward_hook(
                        lambda conv, _, output: last.__setitem__(slice(2), (conv, output))
                    )
                    hooks.enter_context(hook)
                elif isinstance(module, nn.BatchNorm2d) and module.track_running_stats:
                    hooks.enter_context(module.register_forward_pre_hook(pair))
            expected = run()
        self.active = True
        if (run() - expected).norm() > 1e-4 * expected.norm():
            self._packed, self._folded = {}, set()
        self.active = False

    def _convolve(self, conv: nn.Conv2d, unfolded: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if self.active and conv in self._packed:
            return _onednn._convolution_pointwise(x, *self._packed[conv], *_geometry(conv), "none", [], "")
        return unfolded(x)


def _geometry(conv: nn.Conv2d) -> tuple[Any, ...]:
    return conv.padding, conv.stride, conv.dilation, conv.groups
