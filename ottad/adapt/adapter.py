"""What every method is: a recipe that answers a batch, and then may learn from it."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, get_origin, get_type_hints

import torch
from pydantic import create_model
from torch import Tensor

from ottad.adapt.optim import Descent
from ottad.adapt.state import Stateful
from ottad.adapt.weights import Student, WeightSet
from ottad.backends.backbone import INPUT, Backbone
from ottad.budget.allowance import Allowance
from ottad.config.loader import validate
from ottad.config.schema import AdaptConfig, Section
from ottad.errors import UnsuitedError
from ottad.model import norms
from ottad.model.network import Weights
from ottad.types import Pixels
from ottad.watchdog.detectors import Probe


@dataclass(frozen=True)
class Output:
    logits: Tensor
    images: Tensor | None = None  # what the network saw, if the method changed the input
    corrections: Sequence[str | None] = ()  # and the name of each frame's change
    frozen: bool = False  # the source network's own answers, so the watchdog has nothing to check
    learned: bool = True  # false if the source weights answered, and only the input or the scores were changed
    versions: Sequence[int] = ()  # if its frames were answered by different weights
    proved: Sequence[bool | None] = ()  # whether those passed on held-back frames, which the watchdog then checks


Steps = Generator[Output]
_NARROWER = ("low", "norm"), ("body", "all")  # a method keeps its own form of what `adapt.trainable` asks


@dataclass(frozen=True)
class Cost:
    """The most passes that a batch needs, in frames. A method may run more only if its allowance has them.

    Budgets are planned on this, and charged the real count.
    """

    serve: float  # forward, when it isn't learning
    forward: float = 0  # further forward, when it is
    backward: float = 0
    graph: float | None = None  # frames in autograd graphs at once, if fewer than `backward`


class Adapter(Stateful):
    """Subclasses set the class attributes, build their parts in `setup` and write `step`.

    An attribute annotated with a range from `ottad.config.schema`, such as `Fraction`, is an option in YAML.
    Options are settings, not state: they are never saved.
    """

    paper = ""
    approximate: ClassVar[bool] = False  # no official code was found, so some steps and defaults are our own
    needs: ClassVar[str] = ""  # beyond a classifier, for `ottad methods`
    calibrated: ClassVar[bool] = False  # whether its state is only good with the calibration that it began with
    through_input: ClassVar[bool] = False  # whether its gradients reach the pixels
    keeps_ratio: ClassVar[bool] = False  # whether `budget.compute_ratio` applies
    reuses: ClassVar[bool] = False  # whether `budget.reuse` applies: a published method sees every frame
    needs_softmax: ClassVar[bool] = True
    refines: tuple[str, ...] = ()  # names of what it does to the network's output
    trains: norms.Trainable = "norm"
    optimizer = "sgd"
    lr = 2.5e-4
    lr_batch: int | None = 64  # the batch that `lr` suits; None: never rescaled
    weight_decay = 0.0
    statistics = norms.BATCH
    shared: tuple[str, ...] = ("model", "config", "allowance", "trains", "shared", "paused", "pixels")
    paused = False  # by `ottad freeze`. Unlike a batch that there is no time to learn from, it rules out a reset too.
    pixels: Sequence[Pixels] = ()  # the batch in hand as bytes on the CPU, if it came that way

    def __init__(self, model: Backbone, config: AdaptConfig, allowance: Allowance | None = None) -> None:
        self.model, self.config, self.allowance = model, config, allowance or Allowance(model)
        vars(self).update(self.checked_options(config))
        self.shared = (*self.shared, *self.options())
        if config.trainable and self.trains != "none" and (self.trains, config.trainable) not in _NARROWER:
            self.trains = config.trainable
        self.random = torch.Generator().manual_seed(config.seed)
        self.student = self.new_student(norms.trainable_names(model.net, self.trains))
        self._check_suits(model)
        self.descent = self.new_descent(self.student.parameters)
        self.updates = 0
        self.setup()

    def _check_suits(self, model: Backbone) -> None:
        if model.multi_label and self.needs_softmax:
            raise self.unsuited("needs a softmax, and `model.scores` is `sigmoid`; use `auto`, `norm` or `source`")
        if model.opaque_flops and (self.trains != "none" or self.through_input) and not self.keeps_ratio:
            raise self.unsuited("trains weights, and an ONNX graph's can't be; use `auto` or `source`")
        if self.trains != "none" and not (self.student.trained or self.keeps_ratio):
            raise self.unsuited(f"trains norm layers, and {model.name} has none; set `adapt.trainable: all`")

    def unsuited(self, why: str) -> UnsuitedError:
        return UnsuitedError(f"`adapt.method`: `{self.config.method}` {why}")

    @classmethod
    @cache
    def options(cls) -> dict[str, tuple[Any, Any]]:
        """Each option's type and default."""
        hints = get_type_hints(cls, include_extras=True)
        return {name: (hint, getattr(cls, name)) for name, hint in hints.items() if get_origin(hint) is Annotated}

    @classmethod
    def checked_options(cls, config: AdaptConfig) -> dict[str, Any]:
        if not config.options:
            return {}
        fields: dict[str, Any] = cls.options()
        schema = create_model("Options", __base__=Section, **fields)
        return validate(schema, config.options, under="adapt.options").model_dump(exclude_unset=True)

    def new_student(self, trained: list[str]) -> Student:
        return Student(self.model, trained)

    def new_descent(self, parameters: list[Tensor], factors: Sequence[float] = ()) -> Descent:
        lr, lr_batch = (self.config.lr, None) if self.config.lr else (self.lr, self.lr_batch)
        asked = self.config.optimizer or self.optimizer
        kind = self.optimizer if self.optimizer.endswith(asked) else asked  # a method keeps its own form of SGD
        return Descent(parameters, kind, lr, lr_batch, self.weight_decay, self.model.loss_scale, factors)

    def plain_head(self) -> tuple[Tensor, Tensor]:
        """The weight and bias, for a method that stands in for them."""
        if not self.model.has_plain_head:
            raise self.unsuited(f"stands in for one linear head, and {self.model.name} has more, or none")
        return self.model.head()

    def setup(self) -> None:
        """Build the method's own parts."""

    def step(self, x: Tensor, learn: bool) -> Steps:
        """Yield one `Output` for `x`, (B, 3, H, W) in [0, 1].

        Code after the `yield` runs once the output is published, and only if `learn` is true and the
        watchdog agrees. Without `learn`, no weights may change.
        """
        raise NotImplementedError

    def practise(self, frames: int) -> None:
        """Work that needs no new frame, between batches of `frames`."""

    def known_answers(self, count: int) -> list[Probe]:
        """For a method whose output is `proved`: its answers to frames whose right answer is known."""
        return []

    def cost(self, n: int) -> Cost:
        return Cost(n, backward=0 if self.trains == "none" else n)

    def flops(self, n: int, learn: bool) -> float:
        """`cost`, in counted FLOPs."""
        cost, addition = self.cost(n), self.student.addition
        reached = [*self.student.trained, *[INPUT] * self.through_input] if cost.backward else []
        forward, backward = self.model.forward_flops_with(addition), self.model.backward_flops(reached, addition)
        return (cost.serve + learn * cost.forward) * forward + learn * cost.backward * backward

    def reserved_bytes(self) -> int:
        """The most that the method's banks and queues will grow to."""
        return 0

    def scratch_bytes(self) -> int:
        """The most that it keeps between batches outside its state, and so outside each snapshot."""
        return 0

    def activity(self) -> tuple[str, str]:
        """What it is doing, and why, for status."""
        return ("idle", "this method doesn't learn") if not self.updates else ("learning", "it updates whenever it may")

    @property
    def answering(self) -> WeightSet:
        """The weights whose answers are published."""
        return self.student

    def exported(self) -> Weights:
        """What stands in for the network's own weights."""
        return {name: value for name, value in self.answering.weights.items() if name in self.model.source}

    def beyond_weights(self) -> list[str]:
        """What its answers depend on that exported weights don't hold."""
        if self.model.statistic_names and self.statistics.mix and not self.statistics.track:
            return ["BatchNorm's use of each batch's own statistics", *self.refines]
        return [*self.refines]

    def logits(self, x: Tensor, grad: bool = False) -> Tensor:
        return self.student(x, self.statistics, grad=grad).logits

    def descend(self, loss: Tensor, frames: int) -> bool:
        """One optimiser step, unless the loss or its gradient is not finite. The mean of nothing isn't."""
        stepped = self.descent.gradients(loss) and self.descent.step(frames)
        self.updates += stepped
        return stepped

    def restart(self) -> None:
        """Back to the source weights, with a new optimiser."""
        self.student.reset()
        self.descent.forget()
