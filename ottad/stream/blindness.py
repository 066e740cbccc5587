"""Whether a source that sends frames shows anything in them."""

from ottad.stream.splitter import Shot
from ottad.types import BLIND

_GOES_BLIND_S, _SEES_AGAIN_S = 2.0, 1.0


class Blindness:
    """`reason` is None while any view shows something."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self._since: float | None = None  # of shots that say otherwise

    def observe(self, shot: Shot) -> bool:
        """Whether it has just gone blind, or sees again."""
        reasons = [BLIND.get(frame.health) for frame in shot.frames]
        reason = reasons[0] if all(reasons) else None
        if bool(reason) == bool(self.reason):
            self.reason, self._since = reason, None
            return False
        self._since = shot.time_s if self._since is None else self._since
        if shot.time_s - self._since < (_GOES_BLIND_S if reason else _SEES_AGAIN_S):
            return False
        self.reason, self._since = reason, None
        return True
