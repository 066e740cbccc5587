"""Methods that make a frame's answer hold on changed views of it."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ottad.adapt import augment
from ottad.adapt.adapter import Adapter, Cost, Output, Steps
from ottad.adapt.losses import divergence, entropy, mean_prediction
from ottad.config.schema import Count, Fraction, NonNegative, Positive
from ottad.model.norms import BATCH, STORED, Statistics

_TRACKING = Statistics(mix=1, track=0.1)
_PATCH = 16
_RATES = 5, -100  # the projector's and the noise's, over the norm layers'. The noise climbs the loss.


class Ttpr(Adapter):
    """For `steps` steps, make a frame sure and two views of it agree with it. Then answer."""

    paper = "Sivaprasad and Fleuret 2021"
    trains, statistics = "all", _TRACKING
    optimizer, lr, weight_decay = "heavy-ball-sgd", 1e-4, 5e-4
    steps: Count = 5

    def cost(self, n: int) -> Cost:
        return Cost(n, forward=3 * n * self.steps, backward=3 * n * self.steps, graph=3 * n)

    def step(self, x: Tensor, learn: bool) -> Steps:
        if learn:
            views = torch.cat([x, augment.one_edit(torch.cat([x, x]), self.random)])
            for _ in range(self.steps):
                logits = self.logits(views, grad=True).unflatten(0, (3, -1))
                self.descend((entropy(logits[0]) + divergence(logits, mean_prediction(logits)).sum(0)).mean(), len(x))
        yield Output(self.student(x, STORED).logits)


class Tipi(Adapter):
    """Make answers hold under the worst change of `epsilon`, in the model's units. `sureness` weighs the entropy."""

    paper = "Nguyen et al. 2023"
    optimizer, statistics, through_input = "heavy-ball-sgd", _TRACKING, True
    epsilon: Positive = 2 / 255
    sureness: NonNegative = 1.0

    def cost(self, n: int) -> Cost:
        return Cost(n, forward=3 * n, backward=3 * n, graph=2 * n)

    def step(self, x: Tensor, learn: bool) -> Steps:
        def risk(change: Tensor) -> Tensor:
            return divergence(self.student(x + change, BATCH, grad=True).logits, clean.detach()).mean()

        if learn:
            clean, most = self.logits(x, grad=True), self.epsilon * self.model.deviation
            start = ((2 * torch.rand(x.shape, generator=self.random).to(x.device) - 1) * most).requires_grad_()
            (slope,) = torch.autograd.grad(risk(start) * self.model.loss_scale, start)
            worst = (start.detach() + most * slope.sign()).clamp(-most, most)
            self.descend(risk(worst) + self.sureness * entropy(clean).mean(), len(x))
        yield Output(self.student(x, STORED).logits)


class Spa(Adapter):
    """A frame teaches a view with a share `masked` of its low frequencies gone, and one with `noise` that it learns."""

    paper = "Niu et al. 2025"
    optimizer, lr, through_input = "heavy-ball-sgd", 0.01, True
    masked: Fraction = 0.2
    noise: Fraction = 0.4

    def setup(self) -> None:
        spec, device = self.model.input, self.model.device
        grid = math.ceil(spec.height / _PATCH), math.ceil(spec.width / _PATCH)
        self.projector = torch.eye(self.plain_head()[0].shape[1], device=device).requires_grad_()
        self.roots = torch.full((1, 1, *grid), self.noise**0.5, device=device).requires_grad_()  # of each patch's noise
        self.descent = self.new_descent([*self.student.parameters, self.projector, self.roots], _RATES)

    def cost(self, n: int) -> Cost:
        return Cost(n, forward=2 * n, backward=2 * n)

    def step(self, x: Tensor, learn: bool) -> Steps:
        plain = self.logits(x)
        yield Output(plain)
        shares = functional.interpolate(self.roots**2, scale_factor=_PATCH)[..., : x.shape[2], : x.shape[3]]
        noisy = x.lerp(torch.randn(x.shape[1:], generator=self.random).to(x.device) / 2 + 0.5, shares).clamp(0, 1)
        masked = augment.without_some_low_frequencies(x, self.random, self.masked)
        means = [losses.mean() for view in (masked, noisy) if len(losses := self.losses(view, plain))]
        if means and self.descend(torch.stack(means).sum(), len(x)):
            self.roots.data.mul_((self.noise / (self.roots.data.square().mean() + 1e-12)).sqrt()).clamp_(-1, 1)

    def losses(self, view: Tensor, plain: Tensor) -> Tensor:
        """Of the frames that are surer than their view."""
        features = self.student(view, self.statistics, grad=True).features
        logits = functional.linear(features @ self.projector.T, *self.model.head())
        return divergence(plain, logits)[plain.softmax(1).amax(1) > logits.softmax(1).amax(1)]
