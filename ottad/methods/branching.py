"""Methods that train branches beside the network's layers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ottad.adapt import augment
from ottad.adapt.adapter import Cost, Output, Steps
from ottad.adapt.additions import LowRanks, OutputMoments, SideBranches
from ottad.adapt.losses import entropy, symmetric_cross_entropy
from ottad.adapt.selection import reliable
from ottad.adapt.taught import Taught
from ottad.adapt.weights import Teacher, WeightSet
from ottad.config.schema import Count, Fraction, NonNegative
from ottad.methods.sourced import Extending
from ottad.model.moments import Moments, normalised
from ottad.model.network import Weights
from ottad.model.norms import STORED, Statistics

_BRANCH_RATE = 0.4  # times the other weights'


class Vida(Extending, Taught):
    """A mean teacher with branches of rank 1 and `rank` in attention, which the teacher follows at `branch_momentum`.

    The more that `views` views disagree, the further apart their scales; the wide one leads from `unsure` up.
    """

    paper, needs = "Liu et al. 2023", "attention"
    shared = (*Extending.shared, "branches")
    trains, lr, lr_batch, warm_up_lr = "all", 5e-7, 50, 1e-4
    rank: Count = 128
    views: Count = 10
    unsure: NonNegative = 0.2
    branch_momentum: Fraction = 0.8

    def new_addition(self) -> LowRanks:
        attention = [each for each in self.model.net.named_modules() if "Attention" in type(each[1]).__name__]
        layers = {name: layer for prefix, module in attention for name, layer in module.named_modules(prefix=prefix)}
        if not (linear := [f"{name}.weight" for name, layer in layers.items() if isinstance(layer, nn.Linear)]):
            raise self.unsuited(f"needs a transformer's attention layers, and {self.model.name} has none")
        self.branches = LowRanks(linear=tuple(linear), ranks=(1, self.rank))
        return self.branches

    def setup(self) -> None:
        self.teacher = Teacher(self.student, self.teacher_momentum, self.freeze_teacher_after, self.branch_momentum)
        self.descent = self.new_descent(self.student.parameters, [_BRANCH_RATE] * len(self.student.added))
        self.scales = [1.0, 1.0]

    def cost(self, n: int) -> Cost:
        return Cost(n, forward=n * (self.views + 1 + self.student_answers), backward=n)

    def flops(self, n: int, learn: bool) -> float:
        attention = n * self.model.backward_flops(self.branches.linear) * (self.trains != "all")
        return super().flops(n, learn) + learn * attention + (1 + 5 * learn) * self.branches.folding_flops(self.model)

    def folded(self, weights: WeightSet, grad: bool = False) -> Weights:
        self.model.spend(self.branches.folding_flops(self.model) * (3 if grad else 1))
        with torch.set_grad_enabled(grad):
            return self.branches.folded(self.model, weights.weights, self.scales)

    def logits(self, x: Tensor, grad: bool = False, of: WeightSet | None = None) -> Tensor:
        return self.model(x, self.folded(of or self.student, grad), self.statistics, grad=grad).logits

    def exported(self) -> Weights:
        return self.folded(self.answering)

    def step(self, x: Tensor, learn: bool) -> Steps:
        if learn and x.isfinite().all():
            self.weigh(x)
        answers = self.logits(x, of=self.answering)
        yield Output(answers)
        target = self.logits(x, of=self.teacher) if self.student_answers else answers
        if self.descend(symmetric_cross_entropy(target, self.logits(x, grad=True)).mean(), len(x)):
            self.teacher.follow(self.student, len(x))

    def weigh(self, x: Tensor) -> None:
        teacher, views = self.folded(self.teacher), (augment.strong(x, self.random) for _ in range(self.views))
        logits = torch.stack([self.model(view, teacher, self.statistics).logits for view in views])
        doubt = 0.1 * float(logits.var(0, correction=min(self.views - 1, 1)).mean())
        self.scales = [1 - doubt, 1 + doubt] if doubt >= self.unsure else [1 + doubt, 1 - doubt]


def _keeping_nothing(_: str, layer: Any, x: Tensor) -> Tensor:
    """Torch's own BatchNorm keeps its input for the backward pass, even when frozen."""
    return normalised(layer, x, Moments.stored(layer), learns=False)


class Ecotta(Extending):
    """Train only a branch beside each stage of a frozen CNN, on reliable frames. `anchor` holds the stages' outputs."""

    paper, approximate, needs = "Song et al. 2023", True, "a CNN"
    shared = (*Extending.shared, "widths")
    trains, statistics = "none", Statistics(mix=1, own=_keeping_nothing)
    optimizer, lr = "heavy-ball-sgd", 5e-3
    refines = ("the side branches",)
    anchor: NonNegative = 0.25

    def new_addition(self) -> SideBranches:
        net = self.model.net
        layers, stages = dict(net.named_modules()), getattr(net, "feature_info", [])
        self.widths = {stage["module"]: stage["num_chs"] for stage in stages if stage["module"] in layers}
        on_tokens = len({stage["reduction"] for stage in stages}) < 2 or "NHWC" in str(getattr(net, "output_fmt", ""))
        if on_tokens or len(self.widths) < len(stages):
            raise self.unsuited(f"needs one of timm's CNNs, with its stages, and {self.model.name} isn't one")
        return SideBranches(stages=tuple(self.widths))

    def start_from(self, batches: Iterator[Tensor]) -> Weights:
        gauge = OutputMoments(layers=tuple(self.widths))
        seen = torch.cat([self.model(x, None, STORED, gauge).stage_features for x in batches]).mean(0)
        added = super().start_from(batches)
        parts = [part.view(2, -1) for part in seen.split([2 * width for width in self.widths.values()])]
        for stage, (mean, square) in list(zip(self.widths, parts, strict=True))[1:]:
            added[f"+{stage}.moments"] = torch.stack([mean, (square - mean**2).clamp(min=0)])
        return added

    def cost(self, n: int) -> Cost:
        return Cost(n, backward=n)

    def step(self, x: Tensor, learn: bool) -> Steps:
        logits, _, changes = self.student(x, self.statistics, grad=learn)
        yield Output(logits)
        sure = entropy(logits)[reliable(logits)]
        self.descend(sure.sum() / max(len(sure), 1) + self.anchor * changes.sum(1).mean(), len(x))
