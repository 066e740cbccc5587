"""The weights that have been rehearsed and proved, and which of them each frame needs."""

from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from ottad.adapt.state import Stateful, Tree
from ottad.auto.bank import Bank
from ottad.auto.look import Normal, daylight
from ottad.model.network import Weights

NEAR = 1.5  # in steps of a site's looks: frames this close are in the same condition
_MOST_CONDITIONS = 12
_GOOD_MARK = 0.9


class Condition(TypedDict):
    """Plain data, since it is saved."""

    look: Tensor
    weights: Weights | None  # its own, if they beat the general ones
    draft: Weights | None  # the latest rehearsed for it, which may not have passed yet
    frozen: bool  # the frozen model beat them all
    marks: Tensor  # of whichever serves: its recall of each of the teacher's classes under this condition
    rounds: int  # of rehearsal so far
    last_seen: int


class Choice(NamedTuple):
    weights: Weights | None  # None is the frozen model
    proved: bool | None  # None if no exam has settled it
    otherwise: Weights | None = None  # for when the frozen model is unsure


def _verdict(marks: Tensor) -> bool | None:
    """A simulated condition is only near the real one, so a middling mark says nothing either way."""
    mark, halfway_from_chance = float(marks.mean()), (1 + 1 / len(marks)) / 2
    return True if mark >= _GOOD_MARK else False if mark < halfway_from_chance else None


class Repertoire(Stateful):
    """General weights for any condition, and what has been learned about a few particular ones."""

    def __init__(self) -> None:
        self.general: Weights | None = None
        self.quantiles: list[Tensor] = []
        self.covered = torch.zeros(0, dtype=torch.bool)
        self.gathered = self.fixed_view = False
        self.conditions: list[Condition] = []
        self.batches = 0
        self.unusual = False  # how the last frame looked

    def load_state_dict(self, saved: Tree, device: torch.device) -> None:
        """Only weights belong on the device."""
        super().load_state_dict(saved, device)
        self.quantiles, self.covered = [quantile.cpu() for quantile in self.quantiles], self.covered.cpu()
        for condition in self.conditions:
            condition["look"], condition["marks"] = condition["look"].cpu(), condition["marks"].cpu()

    @property
    def normal(self) -> Normal:
        return Normal(*self.quantiles)

    def adopt(self, general: Weights, bank: Bank, *, gathered: bool) -> None:
        """What was measured against the weights before no longer holds."""
        self.general = {name: value.clone() for name, value in general.items()}
        self.quantiles, self.covered = [quantile.clone() for quantile in bank.normal], bank.covered.clone()
        self.gathered, self.fixed_view, self.conditions = gathered, bank.fixed_view, []

    def remember(self, look: Tensor, marks: Tensor) -> Condition:
        """Passing conditions, such as dusk's, make way before any that has weights of its own."""
        self.conditions.sort(key=lambda known: (known["weights"] is None, -known["last_seen"]))
        new = Condition(
            look=look, weights=None, draft=None, frozen=False, marks=marks, rounds=0, last_seen=self.batches
        )
        self.conditions = [*self.conditions[: _MOST_CONDITIONS - 1], new]
        return new

    def recognise(self, look: Tensor) -> Condition | None:
        if not self.conditions:
            return None
        distances = self.normal.distances([condition["look"] for condition in self.conditions], look)
        return self.conditions[distances.argmin()] if distances.min() < NEAR else None

    def choose(self, looks: Tensor) -> list[Choice]:
        """Frame by frame, so a condition that returns is served at once."""
        self.batches += 1
        normal = self.normal.holds(looks)
        self.unusual = not normal[-1]
        return [self._choose(look, normal=flag) for look, flag in zip(looks, normal, strict=True)]

    def _choose(self, look: Tensor, *, normal: bool) -> Choice:
        if normal and self.gathered:
            return Choice(None, proved=True)
        if normal:  # a model fitted to this very view is hard to beat on it
            return Choice(None, proved=True, otherwise=self.general) if self.fixed_view else Choice(self.general, True)
        if condition := self.recognise(look):
            condition["last_seen"] = self.batches
            return Choice(self.serving(condition), _verdict(condition["marks"]))
        return Choice(None, proved=None) if self.favours_frozen(look) else Choice(self.general, proved=True)

    def favours_frozen(self, look: Tensor) -> bool:
        """Gathered frames may be from one hour of one day, so other good light is no reason to leave the source."""
        return self.gathered and bool(daylight(look[None]))

    @property
    def latest(self) -> Weights | None:
        """The rehearsed weights for the last batch."""
        present = [known["weights"] for known in self.conditions if known["last_seen"] == self.batches]
        return next(filter(None, present), self.general)

    def serving(self, condition: Condition) -> Weights | None:
        return None if condition["frozen"] else condition["weights"] or self.general
