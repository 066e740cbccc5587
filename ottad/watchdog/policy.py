"""The watchdog's states: watching, or serving the frozen model for a while after a rollback."""

from collections.abc import Iterable
from typing import Literal

from ottad.config.schema import WatchdogConfig
from ottad.watchdog.detectors import Collapse, Overturns, Probe
from ottad.watchdog.runs import Runs

State = Literal["ok", "suspect", "recovering", "backoff"]

RECOVERY_FRAMES = 16
_FIRST_FRAMES = 32  # are all probed
_MOST_SAVED = 4  # answers that a method may overturn in a row, where frames come in runs
_CLOSE_CALL = 0.25  # of the frozen model's top score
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
        self.runs, self._saved = Runs(self._classes), 0.0
        self._new_detectors()

    def _new_detectors(self) -> None:
        self._overturns, self._collapse = Overturns(self._classes), Collapse()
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
    def watches_closely(self) -> bool:
        """Whether every frame is to be probed."""
        untried = self._probes < _FIRST_FRAMES or self._strikes > 0
        at_risk = untried or self.runs.present or self.runs.narrow or self.state == "suspect"
        return self.enabled and at_risk and not self.thrifty

    def withholds(self, probe: Probe) -> bool:
        """Under a close watch, whether the frozen model's answer is to be published in place of the method's.

        In runs, nothing tells a gain from a loss. So a method may overturn a set share of answers, on close calls.
        """
        share = self._config.overturn_share
        self._saved = min(self._saved + share, _MOST_SAVED)
        if probe.adapted == probe.frozen:
            return False
        if share == 1 or not self.runs.present:
            return self._overturns.distrustful or self._collapse.distrustful
        if self._saved < 1 or self.state == "suspect" or probe.support < _CLOSE_CALL * probe.frozen_score:
            return True
        self._saved -= 1
        return False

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
        for probe in probes:
            self._owed, self._probes = max(0.0, self._owed - 1), self._probes + 1
            if reason := (learned and self._collapse.observe(probe)) or self._overturns.observe(probe):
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
