"""Conjugate pseudo-labels: the test loss follows from the training loss."""

from torch import Tensor

from ottad.adapt.adapter import Adapter, Cost, Output, Steps
from ottad.adapt.losses import conjugate_poly
from ottad.config.schema import NonNegative, Positive


class ConjugatePoly(Adapter):
    """For models trained with Poly-1 at `epsilon`. Steps on logits over `temperature`, then predicts."""

    paper = "Goyal et al. 2022"
    lr, lr_batch = 1e-3, 200
    temperature: Positive = 1.0
    epsilon: NonNegative = 8.0

    def cost(self, n: int) -> Cost:
        return Cost(n, forward=n, backward=n)

    def step(self, x: Tensor, learn: bool) -> Steps:
        if learn:
            self.descend(conjugate_poly(self.logits(x, grad=True) / self.temperature, self.epsilon).mean(), len(x))
        yield Output(self.logits(x))


class ConjugateCe(ConjugatePoly):
    """For models trained with cross-entropy, where the conjugate loss is entropy."""

    epsilon = 0.0
