"""Copies of the adapted state that are safe to save, or to go back to."""

from ottad.adapt.adapter import Adapter
from ottad.adapt.state import Tree, tensors
from ottad.watchdog.detectors import SETTLING_PROBES


class Snapshots:
    """A copy becomes `trusted` only after enough further probes to have shown a collapse in it."""

    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled
        self.trusted: Tree | None = None
        self._candidate: Tree | None = None
        self._probes = 0.0

    def start_from(self, state: Tree | None, adapter: Adapter) -> None:
        """With no saved state, the new adapter's own is trusted, so that a rollback gets saved."""
        self._candidate, self._probes = None, 0.0
        self.trusted = state or (adapter.state_dict() if self._enabled else None)

    def confirm(self, adapter: Adapter, probes: float, *, calm: bool) -> None:
        if not self._enabled:
            return
        self._probes += probes
        if not calm:
            self._candidate = None
        elif self._candidate is None or self._probes >= SETTLING_PROBES:
            if self._candidate is not None and all(tensor.isfinite().all() for tensor in tensors(self._candidate)):
                self.trusted = self._candidate
            self._candidate, self._probes = adapter.state_dict(), 0
