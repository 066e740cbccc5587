"""Predict, guard, update."""

from collections.abc import Sequence
from contextlib import suppress

from torch import Tensor

from ottad import methods
from ottad.adapt.adapter import Adapter, Steps
from ottad.adapt.state import Tree
from ottad.auto.calibration import calibration_for
from ottad.auto.look import Normal
from ottad.backends.backbone import Backbone
from ottad.budget.allowance import UNLIMITED, Allowance, Ceiling
from ottad.budget.scheduler import Batch
from ottad.config.schema import BudgetConfig, Config
from ottad.engine.answers import Answers
from ottad.engine.guard import Guard
from ottad.engine.images import Images
from ottad.engine.snapshots import Snapshots
from ottad.engine.views import Views
from ottad.errors import UsageError
from ottad.types import FrameHealth, Pixels
from ottad.watchdog.policy import Watchdog

_REPEATS = ("frozen", "hung")


class Engine:
    """Call `predict`, publish its answers, then call `update`.

    With `keep_trusted`, `trusted` is the latest state that the watchdog has since confirmed.
    """

    def __init__(self, model: Backbone, config: Config, *, keep_trusted: bool = False) -> None:
        self.model, self._config = model, config
        self._method = methods.find(config.adapt.method)
        self.allowance = Allowance(model)
        self.watchdog = Watchdog(config.watchdog, model.choices, thrifty=self._method.keeps_ratio)
        self._snapshots = Snapshots(enabled=keep_trusted)
        self._guard = Guard(model, self.watchdog, self.allowance, self._snapshots)
        self._views = Views(model, _normal_looks(model, config))
        self.updates = self.rollbacks = 0
        self.paused = False
        self._pending: Steps | None = None
        self.set_budget(config.budget)
        self._build_adapter(None)

    @property
    def trusted(self) -> Tree | None:
        return self._snapshots.trusted

    def set_budget(self, budget: BudgetConfig) -> None:
        self.reuse = budget.reuse and self._method.reuses
        if self._method.keeps_ratio:
            self.allowance.set_ratio(budget.compute_ratio)
            self.watchdog.least_gap = self.allowance.frames_per_probe

    def predict(
        self,
        frames: Tensor | Sequence[Pixels],
        health: Sequence[FrameHealth],
        *,
        views: Sequence[str] = (),
        scenes: Sequence[int | None] = (),
        learn: bool = True,
        ceiling: Ceiling = UNLIMITED,
    ) -> Answers:
        """Only healthy frames that have changed reach the method. `views` names each frame's, if there are several.

        A view whose scene is the same, or a hung camera, keeps its last answer. The rest get the frozen model's.
        """
        images, count = Images(self.model, frames), len(frames)
        views, holding = views or [""] * count, self.watchdog.holding
        self.allowance.open(count, ceiling)
        self._pending, answers = None, Answers.pending(health, self.model.classes)
        healthy = [flag == "ok" and not holding for flag in health]
        still = (
            self._views.unchanged(views, scenes, health) if self.reuse and scenes and not holding else [False] * count
        )
        if rows := [row for row in range(count) if healthy[row] and not still[row]]:
            self._ask_method(images, views, rows, answers, unhealthy=count - sum(healthy), learn=learn)
        if not (holding or answers.rollback):
            self._views.repeat(views, answers, [still[row] or health[row] in _REPEATS for row in range(count)])
        if rows := answers.unanswered():
            answers.fill_from_source(rows, self.model(images[rows]).logits.cpu())
        self._views.conclude(views, answers, images)
        answers.mark(self.watchdog.state)
        self.watchdog.served(0 if answers.rollback else count)
        self._practice_frames = count if learn and not (holding or answers.rollback) else 0
        self._settle()
        return answers

    def answer(self, batch: Batch) -> Answers:
        """`predict`, for a batch of frames."""
        pixels, health, views, scenes = zip(*((f.pixels, f.health, f.view, f.scene) for f in batch.frames), strict=True)
        return self.predict(pixels, health, views=views, scenes=scenes, learn=batch.learn, ceiling=batch.ceiling)

    def update(self) -> None:
        """Let the method finish the step that `predict` began, and use what is left of the budget."""
        pending, frames = self._pending, self._practice_frames
        self._pending, self._practice_frames = None, 0
        if pending is not None:
            next(pending, None)
        if frames:
            self.adapter.practise(frames)
        self._settle()

    def restore(self, state: Tree | None) -> None:
        """Go to a saved state, or with None to the source weights."""
        self._count_updates()
        self._build_adapter(state)
        self._snapshots.start_from(state, self.adapter)

    def reset(self) -> None:
        """Start again with no trace, as a benchmark does between domains."""
        self.restore(None)
        self.watchdog.forget()
        self._views.forget()

    def rollback(self, *, strike: bool = False) -> None:
        self.restore(None)
        self.watchdog.rolled_back(strike=strike)
        self.rollbacks += 1

    def activity(self) -> tuple[str, str]:
        if self.watchdog.holding:
            return "held back", "the watchdog is serving the frozen model after a rollback"
        return self.adapter.activity()

    def _build_adapter(self, state: Tree | None) -> None:
        """Always anew, so that no optimiser, teacher or memory survives a rollback."""
        self.adapter: Adapter = self._method(self.model, self._config.adapt, self.allowance)
        if state is not None:
            self.adapter.load_state_dict(state, self.model.device)
        self._pending = None
        self._practice_frames, self._counted_updates = 0, self.adapter.updates
        self._views.forget_answers()

    def _ask_method(
        self, images: Images, views: Sequence[str], rows: list[int], answers: Answers, *, unhealthy: int, learn: bool
    ) -> None:
        """The guard comes first, so the batch that gives a collapse away is answered by the frozen model."""
        x = images[rows]
        self.adapter.paused, self.adapter.pixels = self.paused, images.given(rows)
        steps = self.adapter.step(x, learn)
        with self.allowance.reserving(unhealthy):
            with self.allowance.reserving(len(x) if self.watchdog.watches_closely else 0):
                output = next(steps)
            logits = output.logits.detach().cpu()
            judgement = self._guard.judge(self.adapter, output, logits, x, [views[row] for row in rows])
        answers.rollback = judgement.rollback
        if answers.rollback:
            self.rollback(strike=True)
        else:
            self._pending, answers.last_seen = (
                steps if learn else None,
                (x if output.images is None else output.images)[-1],
            )
            answers.fill_from_method(rows, logits, output, self.adapter.updates)
        if judgement.frozen is not None:
            answers.fill_from_source([rows[place] for place in judgement.withheld], judgement.frozen)

    def _settle(self) -> None:
        self.allowance.settle()
        self._count_updates()

    def _count_updates(self) -> None:
        if self._method.reuses and self.adapter.updates != self._counted_updates:
            self._views.forget_answers()
        self.updates += self.adapter.updates - self._counted_updates
        self._counted_updates = self.adapter.updates


def _normal_looks(model: Backbone, config: Config) -> Normal | None:
    """Only `auto` needs a calibration, so only it complains of one that doesn't fit."""
    with suppress(UsageError):
        return given.normal if (given := calibration_for(config.adapt.calibration, model)) else None
    return None
