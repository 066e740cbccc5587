"""The watchdog's states: watching, or serving the frozen model for a while after a rollback."""

from collections.abc import Iterable
from typing import Literal

from ottad.config.schema import WatchdogConfig
from ottad.types import FEW_CLASSES
from ottad.watchdog.detectors import Collapse, Dissent, Overturns, Probe, sure_score
from ottad.watchdog.runs import Runs

State = Literal["ok", "suspect", "recovering", "backoff"]

RECOVERY_FRAMES = 16
_FIRST_FRAMES = 32  # are all probed
_MOST_DOUBLINGS = 8
_SUSPECT_RATE, _PROBATION_RATE = 0.5, 0.25  # of frames probed


class Watchdog:
    """Time is counted in frames, so a replay behaves as the daemon would.

    It is `thrifty` for a method that keeps to a compute ratio. Any other is watched closely wherever it is at risk.
    """

    def __init__(self, config: WatchdogConfig, classes: int, *, thrifty: bool = False) -> None:
        self._config, self._classes, self.enabled, self.thrifty = config, classes, config.enabled, thrifty
        self.least_gap = 1.0  # between routine probes, in frames, where compute is short
        self.forget()

    def forget(self) -> None:
        self._strikes = self._quiet_frames = self._hold_frames = 0
        self._owed = 1.0
        self.runs = Runs()
        self._new_detectors()

    def _new_detectors(self) -> None:
        self._overturns, self._collapse, self._dissent = Overturns(self._classes), Collapse(), Dissent()
        self._probes = 0

    @property
    def holding(self) -> bool:
        return self._hold_frames > 0

    @property
    def state(self) -> State:
        if self.holding:
            return "backoff" if self._strikes >= self._config.patience else "recovering"
        return "suspect" if self._overturns.suspicious or self._collapse.suspicious else "ok"

    @property
    def _strict(self) -> bool:
        return not self.thrifty and (self._classes <= FEW_CLASSES or self.runs.present)

    @property
    def watches_closely(self) -> bool:
        """Whether every frame is to be probed."""
        untried = self._probes < _FIRST_FRAMES or self._strikes > 0
        at_risk = untried or self._strict or self.runs.narrow or self.state == "suspect"
        return self.enabled and at_risk and not self.thrifty

    def withholds(self, probe: Probe) -> bool:
        """Under a close watch, whether the frozen model's answer is to be published in place of the method's."""
        if probe.adapted == probe.frozen:
            return False
        if not self._strict:
            return self._overturns.distrustful or self._collapse.distrustful
        outranked = probe.frozen_score >= min(probe.adapted_score, sure_score(self._classes))
        return outranked or self._dissent.distrustful or self.state == "suspect"

    def probes_due(self, frames: int) -> int:
        """How many of `frames` adapted answers to check: a trickle, more on probation, and half under suspicion."""
        if not self._config.enabled:
            return 0
        rate = 1 / max(self._config.probe_every, self.least_gap)
        if self.state == "suspect":
            rate = max(rate, _SUSPECT_RATE)
        elif self._strikes:
            rate = max(rate, _PROBATION_RATE / self.least_gap)
        self._owed = min(self._owed + frames * rate, frames + 1)
        return min(int(self._owed), frames)

    def observe(self, probes: Iterable[Probe], *, learned: bool = True) -> str | None:
        """The reason to roll back, if there is one. Only what was `learned` can collapse: a filter can't."""
        detectors: list[Collapse | Overturns | Dissent] = [self._collapse] if learned else []
        detectors += [self._overturns, self._dissent] if self._strict else [self._overturns]
        for probe in probes:
            self._owed, self._probes = max(0.0, self._owed - 1), self._probes + 1
            if reason := next(filter(None, (detector.observe(probe) for detector in detectors)), None):
                return reason
        return None

    def served(self, frames: int) -> None:
        if self.holding:
            self._hold_frames -= frames
            return
        self._quiet_frames += frames
        if self._quiet_frames >= self._config.backoff_frames:
            self._strikes, self._quiet_frames = max(0, self._strikes - 1), 0

    def rolled_back(self, *, strike: bool) -> None:
        """An operator's rollback is no strike against the method."""
        self._new_detectors()
        self._strikes += strike
        self._quiet_frames = 0
        excess = min(self._strikes - self._config.patience, _MOST_DOUBLINGS)
        backoff = self._config.backoff_frames * 2**excess if strike and excess >= 0 else 0
        self._hold_frames = max(self._hold_frames, backoff, RECOVERY_FRAMES)
