"""Self-learning against views that are learnt to be hard."""

import torch
from torch import Tensor

from ottad.adapt import augment, losses
from ottad.adapt.adapter import Cost, Output, Steps
from ottad.adapt.additions import InputMeans
from ottad.adapt.optim import Descent
from ottad.adapt.policy import Policy
from ottad.adapt.taught import Taught
from ottad.backends.eager import Pass
from ottad.config.schema import Positive, Whole
from ottad.model.norms import BATCH, Statistics, norm_layers


class Tesla(Taught):
    """Follow a teacher's mean over the frame and `crops` crops, also on a view that learns at `policy_lr` to unsettle
    the teacher while looking like the frame.
    """

    paper = "Tomar et al. 2023"
    trains, statistics, through_input = "body", Statistics(mix=1, track=0.1), True
    optimizer, lr, lr_batch = "heavy-ball-sgd", 1e-3, 128
    teacher_momentum = 0.9
    crops: Whole = 4
    policy_lr: Positive = 0.1

    def setup(self) -> None:
        super().setup()
        self.policy = Policy(self.model.device)
        parameters = [self.policy.logits, self.policy.strengths]
        self.policy_descent = Descent(parameters, "adam", self.policy_lr, None, 0, self.model.loss_scale)

    def cost(self, n: int) -> Cost:
        return Cost(n, forward=n * (4 + self.crops), backward=3 * n, graph=2 * n)

    def step(self, x: Tensor, learn: bool) -> Steps:
        if learn and x.isfinite().all():
            plain = self.gauged(x, self.statistics)
            self.harden(x, plain)
            self.learn(x, plain.logits)
        yield Output(self.answering(x).logits)

    def gauged(self, x: Tensor, statistics: Statistics) -> Pass:
        gauge = InputMeans(layers=tuple(norm_layers(self.model.net)))
        return self.model(x, self.teacher.weights, statistics, gauge, grad=x.requires_grad)

    def harden(self, x: Tensor, plain: Pass) -> None:
        pairs = self.policy.draw(len(x), self.random, evenly=True)
        hard = self.gauged(self.policy.edited(x, pairs), BATCH)
        unlike = (hard.stage_features - plain.stage_features).square().sum(1)
        if self.policy_descent.gradients(self.policy.loss(unlike - losses.entropy(hard.logits), pairs)):
            self.policy_descent.step(len(x))

    def learn(self, x: Tensor, plain: Tensor) -> None:
        crops = [augment.resized_crops(x, self.random, 0.8) for _ in range(self.crops)]
        target = losses.mean_prediction(torch.stack([plain, *(self.teacher(c, self.statistics).logits for c in crops)]))
        easy = self.logits([x, *crops][torch.randint(1 + self.crops, (), generator=self.random)], grad=True)
        view = self.policy.edited(x, self.policy.draw(len(x), self.random)).detach()
        hard = self.student(view, BATCH, grad=True).logits
        loss = (losses.cross_entropy(easy, target) + losses.divergence(target, hard)).mean()
        if self.descend(loss + losses.sameness(easy, target.argmax(1)), len(x)):
            self.teacher.follow(self.student, len(x))
