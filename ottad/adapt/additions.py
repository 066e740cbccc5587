"""Prompts, branches and gauges that methods add to a network."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Generator, Tensor
from torch.nn import functional

from ottad.backends.addition import Addition, Hooks
from ottad.model.moments import Moments, spread
from ottad.model.network import Network, Weights

PROMPTS = "+prompts"
_PROMPT_DEVIATION = 0.02
_EPSILON = 1e-5


@dataclass(frozen=True)
class Prompts(Addition):
    """`tokens` fresh ones for each stage of a ViT's blocks. It reports what each stage made of its own."""

    last_blocks: tuple[int, ...] = ()

    def fresh(self, network: Network, random: Generator) -> Weights:
        drawn = torch.randn(len(self.last_blocks), self.tokens, network.net.embed_dim, generator=random)
        return {PROMPTS: (_PROMPT_DEVIATION * drawn).to(network.device)}

    def hooks(self, weights: Mapping[str, Tensor], report: list[Tensor]) -> Hooks:
        def swap(stage: int, _: Tensor, x: Tensor) -> Tensor:
            old = self.tokens if stage else 0
            report.append(x[:, 1 : 1 + old].flatten(1))
            if stage == len(self.last_blocks):
                return x
            return torch.cat([x[:, :1], weights[PROMPTS][stage].expand(len(x), -1, -1), x[:, 1 + old :]], 1)

        places = ["patch_drop", *(f"blocks.{block}" for block in self.last_blocks)]
        return {place: partial(swap, stage) for stage, place in enumerate(places)}


@dataclass(frozen=True)
class LowRanks(Addition):
    """For each of the `linear` weights, a branch of each of the `ranks`. They act only once folded into it."""

    linear: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()

    def fresh(self, network: Network, random: Generator) -> Weights:
        made = {}
        for name in self.linear:
            outputs, inputs = network.source[name].shape
            made[f"+{name}.down"] = torch.cat([torch.randn(r, inputs, generator=random) / r**2 for r in self.ranks])
            made[f"+{name}.up"] = torch.zeros(outputs, sum(self.ranks))
        return {name: value.to(network.device) for name, value in made.items()}

    def folded(self, network: Network, weights: Weights, scales: list[float]) -> Weights:
        """The network's own `weights`, with each rank's branch in them at its scale."""
        by_rank = torch.tensor(scales).repeat_interleave(torch.tensor(self.ranks)).to(network.device)
        own = {name: value for name, value in weights.items() if name in network.source}
        for name in self.linear:
            plain = own.get(name, network.source[name])
            own[name] = plain.addmm(weights[f"+{name}.up"] * by_rank, weights[f"+{name}.down"])
        return own

    def folding_flops(self, network: Network) -> int:
        return 2 * sum(self.ranks) * sum(network.source[name].numel() for name in self.linear)


@dataclass(frozen=True)
class SideBranches(Addition):
    """Beside each of a CNN's `stages` but the first, a convolution of the stage's input. It starts as the identity.

    Given the source's moments of a stage's output, it also moves each batch's to those. While learning, it reports how
    far it changes each stage's output.
    """

    stages: tuple[str, ...] = ()

    def fresh(self, network: Network, random: Generator) -> Weights:
        widths, made = {stage["module"]: stage["num_chs"] for stage in network.net.feature_info}, {}
        for before, stage in pairwise(self.stages):
            inputs, outputs = widths[before], widths[stage]
            made[f"+{stage}.kernel"] = torch.randn(outputs, inputs, 3, 3, generator=random) / (9 * inputs) ** 0.5
            made |= {f"+{stage}.{name}": torch.ones(outputs) for name in ("scale", "branch_scale")}
            made |= {f"+{stage}.{name}": torch.zeros(outputs) for name in ("shift", "branch_shift", "gate")}
        return {name: value.to(network.device) for name, value in made.items()}

    def hooks(self, weights: Mapping[str, Tensor], report: list[Tensor]) -> Hooks:
        last: list[Tensor] = []

        def beside(stage: str, _: Tensor, output: Tensor) -> Tensor:
            own = {name.rpartition(".")[2]: w for name, w in weights.items() if name.rpartition(".")[0] == f"+{stage}"}
            last[:] = [_joined(last[0], output, own) if own else output]
            if own and own["gate"].requires_grad and torch.is_grad_enabled():
                change = (last[0] - output.detach()).abs().mean()
                report.append(_reaching_only(list(own.values()), change).expand(len(output), 1))
            return last[0]

        return {stage: partial(beside, stage) for stage in self.stages}


def _reaching_only(parameters: list[Tensor], loss: Tensor) -> Tensor:
    """The same loss, with a gradient for these alone. That is taken now, so what it needs isn't kept."""
    slopes = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
    tangent = torch.stack(
        [each.flatten() @ slope.flatten() for each, slope in zip(parameters, slopes, strict=True)]
    ).sum()
    return loss.detach() + (tangent - tangent.detach())


def _joined(x: Tensor, output: Tensor, own: Weights) -> Tensor:
    stride = [round(before / after) for before, after in zip(x.shape[2:], output.shape[2:], strict=True)]
    branch = functional.conv2d(x, own["kernel"], stride=stride, padding=1)[..., : output.shape[2], : output.shape[3]]
    scale, shift = own["scale"], own["shift"]
    if output[:, 0].numel() == 1:  # no variance to measure
        return output * spread(scale, output) + spread(shift, output)
    branch = functional.batch_norm(branch, None, None, own["branch_scale"], own["branch_shift"], True).relu_()
    if "moments" in own:
        source = Moments(*own["moments"].detach())
        scale, shift = scale * (source.variance + _EPSILON).sqrt(), shift + scale * source.mean
        trunk = functional.batch_norm(output, None, None, scale, shift, True, eps=_EPSILON)
    else:
        trunk = output * spread(scale, output) + spread(shift, output)
    return trunk.addcmul(branch, spread(own["gate"], branch))


@dataclass(frozen=True)
class InputMeans(Addition):
    """Reports the means of the `layers`' inputs, scaled so that a squared distance is a mean over layers."""

    layers: tuple[str, ...] = ()

    def hooks(self, weights: Mapping[str, Tensor], report: list[Tensor]) -> Hooks:
        def note(x: Tensor, _: Tensor) -> None:
            means = x.mean((-2, -1)).view(len(x), -1) if x.ndim > 2 else x
            report.append(means / (means.shape[1] * len(self.layers)) ** 0.5)

        return dict.fromkeys(self.layers, note)


@dataclass(frozen=True)
class OutputMoments(Addition):
    """Reports each channel's mean in the output of each of the `layers`, then its mean square."""

    layers: tuple[str, ...] = ()

    def hooks(self, weights: Mapping[str, Tensor], report: list[Tensor]) -> Hooks:
        def note(_: Tensor, x: Tensor) -> None:
            report.extend(power.mean((2, 3)) for power in (x.float(), x.float().square()))

        return dict.fromkeys(self.layers, note)
