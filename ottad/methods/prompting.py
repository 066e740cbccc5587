"""Methods that learn prompts: tokens among a ViT's patches, or the words before CLIP's class names."""

from itertools import batched
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from ottad.adapt import augment
from ottad.adapt.adapter import Adapter, Cost, Output, Steps
from ottad.adapt.additions import PROMPTS, Prompts
from ottad.adapt.losses import entropy, marginal_entropy
from ottad.adapt.search import Evolution
from ottad.adapt.selection import RunningMean
from ottad.adapt.weights import Student
from ottad.backends import footprint, vit
from ottad.backends.eager import Pass
from ottad.backends.flops import count_flops
from ottad.config.fields import Number
from ottad.config.schema import Count, Fraction, NonNegative
from ottad.methods.adacontrast import Voting
from ottad.methods.sourced import HOW_TO_CALIBRATE, Extending, calibration_of
from ottad.model.formats import clip_models
from ottad.model.norms import STORED

_STAGES = 4
_FOA_BATCH = 64
_CROPS_AT_ONCE = 4


def _prompts(method: Adapter, tokens: int, stages: int) -> Prompts:
    net = method.model.net
    if not (vit.reads_class_token(net) and isinstance(net.norm, nn.LayerNorm) and net.norm.bias is not None):
        raise method.unsuited(
            f"needs one of timm's ViTs that reads a class token after a LayerNorm, and {method.model.name} isn't one"
        )
    blocks = torch.arange(len(net.blocks)).tensor_split(min(stages, len(net.blocks)))
    return Prompts(tokens, tuple(int(stage[-1]) for stage in blocks))


class Foa(Adapter):
    """With no gradient: try `candidates` sets of `prompts` on each batch, and the last best one.

    The best is sure, and keeps the class tokens' statistics near the calibration's, which weighs `alignment`.
    """

    paper, needs = "Niu et al. 2024", "a ViT, a calibration"
    shared = (*Adapter.shared, "source", "scales", "centre")
    trains, statistics = "none", STORED
    refines = ("the prompts", "the shift of the features")
    prompts: Annotated[int, Field(ge=1, le=16), Number] = 3  # the search keeps the square of their size
    candidates: Count = 27
    alignment: NonNegative = 0.4

    def new_student(self, trained: list[str]) -> Student:
        addition = _prompts(self, self.prompts, stages=1)
        return Student(self.model, trained, addition, addition.fresh(self.model, self.random))

    def setup(self) -> None:
        if not (calibration := calibration_of(self)):
            raise self.unsuited(f"needs statistics of the source's features; {HOW_TO_CALIBRATE}")
        net, self.source = self.model.net, torch.stack([calibration.tap_mean, calibration.tap_std])
        # The stage features are the class tokens after the next norm layer, but for its scale and shift.
        self.scales = torch.cat([*(block.norm1.weight for block in net.blocks[1:]), net.norm.weight])
        self.centre = net.norm.weight * calibration.tap_mean[-net.embed_dim :] + net.norm.bias
        self.search, self.usual = Evolution(self.prompts * net.embed_dim, self.model.device), RunningMean(0.1)

    def cost(self, n: int) -> Cost:
        return Cost(n, forward=n * self.candidates)

    def step(self, x: Tensor, learn: bool) -> Steps:
        best, shift = self.student.trained[PROMPTS].data, self.shift()
        if learn and x.isfinite().all():
            sets = torch.cat([self.search.ask(self.candidates, self.random), best.view(1, -1)])
            tried = [self.prompted(x, each.view_as(best)) for each in sets]
            losses = torch.stack([self.loss(seen) for seen in tried])
            self.search.tell(sets, losses)
            self.usual.add(torch.cat([seen.features for seen in tried]).mean(0))
            best.copy_(sets[losses.argmin()].view_as(best))
            seen, self.updates = tried[losses.argmin()], self.updates + 1
        else:
            seen = self.prompted(x, best) if self.updates else self.model(x)
        yield Output(seen.logits + shift, frozen=not self.updates)

    def prompted(self, x: Tensor, prompts: Tensor) -> Pass:
        return self.model(x, {PROMPTS: prompts}, STORED, self.student.addition, stage_features=True)

    def loss(self, seen: Pass) -> Tensor:
        tokens = seen.stage_features
        moments = torch.stack([tokens.mean(0), tokens.std(0) if len(tokens) > 1 else self.source[1]])
        gap = ((moments - self.source) * self.scales).square().sum()
        return entropy(seen.logits).sum() + self.alignment * len(tokens) / _FOA_BATCH * gap

    def shift(self) -> Tensor | float:
        """Of the logits, when the features' recent mean is moved to the source's."""
        return 0.0 if self.usual.value is None else self.model.head()[0] @ (self.centre - self.usual.value)


class Dept(Extending, Voting):
    """Train the classifier and `prompts` tokens for each quarter of the blocks, which follow a teacher's and differ."""

    paper, needs = "Gao et al. 2022", "a ViT"
    trains, lr, lr_batch, weight_decay = "head", 5e-3, 128, 1e-4
    refines = ("the prompts",)
    teacher_momentum = 0.99
    prompts: Count = 4

    def new_addition(self) -> Prompts:
        return _prompts(self, self.prompts, _STAGES)

    def agreement(self, student: Pass, teacher: Pass, labels: Tensor) -> Tensor:
        shape = self.student.trained[PROMPTS].shape
        ours, theirs = (
            functional.normalize(seen.stage_features.unflatten(1, shape), dim=3) for seen in (student, teacher)
        )
        apart = 1 - (ours * theirs).sum(3).mean((0, 2))
        variety = (1 - ours @ ours.mT).sum((2, 3)).mean(0) / max(self.prompts * (self.prompts - 1), 1)
        return torch.arange(1.0, len(apart) + 1, device=apart.device).softmax(0) @ (0.1 * apart - 0.05 * variety)


class Tpt(Adapter):
    """For each frame alone: tune the words before the class names so that the surest `kept` share of `views` crops
    agree, predict, and forget.
    """

    paper, needs = "Shu et al. 2022", "CLIP"
    shared = (*Adapter.shared, "wording", "text_flops")
    trains, statistics = "none", STORED
    optimizer, lr, lr_batch, weight_decay = "decaying-adam", 5e-3, None, 0.01
    refines = ("each frame's own words",)
    views: Count = 64
    kept: Fraction = 0.1

    def setup(self) -> None:
        if not (wording := clip_models.wording_of(self.model)):
            raise self.unsuited(f"needs a CLIP model with class names in `model.labels`; {self.model.name} isn't one")
        self.wording, self.context = wording, wording.context.clone().requires_grad_()
        self.descent = self.new_descent([self.context])
        with torch.enable_grad():
            tuning = count_flops(lambda: torch.autograd.grad(wording(self.context, slice(1)).sum(), self.context))
        self.text_flops = len(wording.tokens) * (tuning + count_flops(lambda: wording(wording.context, slice(1))))

    def cost(self, n: int) -> Cost:
        return Cost(n, forward=n * (self.views - 1))

    def flops(self, n: int, learn: bool) -> float:
        return super().flops(n, learn) + learn * n * self.text_flops

    def scratch_bytes(self) -> int:
        return footprint.graph_bytes(lambda rows: self.wording(self.context, slice(rows))) * len(self.wording.tokens)

    def step(self, x: Tensor, learn: bool) -> Steps:
        logits, features, _ = self.model(x)
        if learn:
            logits = torch.cat([self.answer(*each) for each in zip(x.split(1), features.split(1), strict=True)])
        yield Output(logits, frozen=not learn)

    def answer(self, frame: Tensor, own: Tensor) -> Tensor:
        crops = (augment.resized_crops(frame, self.random, 0.08) for _ in range(self.views - 1))
        features = torch.cat([own, *(self.model(torch.cat(some)).features for some in batched(crops, _CROPS_AT_ONCE))])
        logits = self.model.by_class(features @ self.wording(self.context).T)
        surest = entropy(logits).argsort()[: max(int(self.kept * self.views), 1)]
        self.descend(marginal_entropy(logits[surest]), 1)
        logits = self.model.by_class(own @ self.wording(self.context.detach()).T)
        self.model.spend(self.text_flops)
        self.context.data.copy_(self.wording.context)
        self.descent.forget()
        return logits
