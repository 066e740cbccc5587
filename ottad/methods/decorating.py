"""Methods that learn a change to the input."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from ottad.adapt import augment
from ottad.adapt.adapter import Adapter, Cost, Output, Steps
from ottad.adapt.losses import cross_entropy, soft_likelihood_ratio
from ottad.adapt.selection import RunningMean
from ottad.config.schema import Count, Fraction, NonNegative
from ottad.model.norms import STORED

_WIDTHS, _GROUPS = (3, 16, 16, 3), 4


class Slr(Adapter):
    """Train the norm layers and a small net on the input, on varied answers and `sureness` times their soft
    likelihood ratio.
    """

    paper, approximate = "Mummadi et al. 2021", True
    optimizer, lr, through_input = "adam", 6e-4, True
    refines = ("the net on the input",)
    sureness: NonNegative = 0.025

    def setup(self) -> None:
        net = {"kept": torch.ones(()), "scale": torch.ones(3, 1, 1), "shift": torch.zeros(3, 1, 1)}
        for depth, (inputs, outputs) in enumerate(pairwise(_WIDTHS)):
            net[str(depth)] = torch.randn(outputs, inputs, 3, 3, generator=self.random) / (9 * inputs) ** 0.5
        self.net = {name: value.to(self.model.device).requires_grad_() for name, value in net.items()}
        self.descent = self.new_descent([*self.student.parameters, *self.net.values()])
        self.mean = RunningMean(0.1, torch.ones(self.model.classes, device=self.model.device) / self.model.classes)

    def net_flops(self, n: int, learn: bool) -> int:
        weights = sum(9 * inputs * outputs for inputs, outputs in pairwise(_WIDTHS))
        return 2 * weights * self.model.input.height * self.model.input.width * n * (3 if learn else 1)

    def flops(self, n: int, learn: bool) -> float:
        return super().flops(n, learn) + self.net_flops(n, learn)

    def transformed(self, x: Tensor) -> Tensor:
        made = functional.conv2d(x, self.net["0"], padding=1)
        for depth in "12":
            made = functional.conv2d(functional.group_norm(made, _GROUPS).relu(), self.net[depth], padding=1)
        return self.net["scale"] * made.lerp(x, self.net["kept"]) + self.net["shift"]

    def step(self, x: Tensor, learn: bool) -> Steps:
        self.model.spend(self.net_flops(len(x), learn))
        with torch.set_grad_enabled(learn):
            logits = self.logits(self.transformed(x), grad=learn)
        yield Output(logits)
        assert self.mean.value is not None
        mean = self.mean.value.lerp(logits.softmax(1).mean(0), self.mean.rate)
        if self.descend(self.sureness * soft_likelihood_ratio(logits).mean() + mean @ (mean + 1e-12).log(), len(x)):
            self.mean.value = mean.detach()


class Dn(Adapter):
    """Learn two patches of `side` pixels that are added to frames, from a teacher's moving average of them.

    The second is anchored wherever it mattered, each time that confidence jumps by `jump`.
    """

    paper, approximate = "Gan et al. 2023", True
    trains, statistics, through_input = "none", STORED, True
    optimizer, lr = "adam", 1e-3
    refines = ("the patches on the input",)
    side: Count = 30
    jump: Fraction = 0.25
    teacher_momentum: Fraction = 0.999
    confidence: float | None = None

    def setup(self) -> None:
        side = min(self.side, self.model.input.height, self.model.input.width // 2)
        self.patches = torch.zeros(2, 3, side, side, device=self.model.device).requires_grad_()
        self.teacher, self.descent = self.patches.detach().clone(), self.new_descent([self.patches])
        self.anchor, self.weights, self.work = (torch.zeros_like(self.teacher[1]) for _ in range(3))

    def cost(self, n: int) -> Cost:
        return Cost(n, forward=n, backward=n)

    def decorated(self, x: Tensor, patches: Tensor) -> Tensor:
        """Side by side, in the middle."""
        both = torch.cat([*patches], 2)
        down, across = x.shape[2] - both.shape[1], x.shape[3] - both.shape[2]
        return x + functional.pad(both, (across // 2, across - across // 2, down // 2, down - down // 2))

    def step(self, x: Tensor, learn: bool) -> Steps:
        taught = self.logits(self.decorated(x, self.teacher))
        yield Output(taught)
        before = self.patches.detach().clone()
        logits = self.logits(self.decorated(augment.strong(x, self.random), self.patches), grad=True)
        penalty = (self.weights * (self.patches[1] - self.anchor) ** 2).sum()
        if self.descend(cross_entropy(taught, logits).mean() + penalty, len(x)):
            self.work -= (self.descent.grads[0] * (self.patches.detach() - before))[1]
            self.teacher.lerp_(self.patches.detach(), 1 - self.teacher_momentum)
            self.notice(float(taught.softmax(1).amax(1).mean()))

    def notice(self, confidence: float) -> None:
        if self.confidence is not None and abs(confidence - self.confidence) > self.jump:
            now = self.patches.detach()[1].clone()
            self.weights += self.work.relu() / ((now - self.anchor) ** 2 + 0.01)
            self.anchor, self.work = now, torch.zeros_like(now)
        self.confidence = confidence
