"""From a prediction for every frame to a message only when the class changes."""

from ottad.bus.messages import Change, Class, Prediction


class ChangeDetector:
    """For one view. Unreliable answers neither make a change nor interrupt one."""

    def __init__(self, frames: int) -> None:
        self._frames = frames
        self._current: Class | None = None
        self._first: Prediction | None = None
        self._streak = 0

    def observe(self, prediction: Prediction) -> Change | None:
        if not prediction.reliable:
            return None
        top = prediction.top[0]
        if self._first is None or self._first.top[0].index != top.index:
            self._first, self._streak = prediction, 0
        self._streak += 1
        if self._streak != self._frames or (self._current and self._current.index == top.index):
            return None
        previous, self._current, first = self._current, top, self._first
        return Change(
            source=first.source,
            region=first.region,
            frame=first.frame,
            captured_at=first.captured_at,
            previous=previous,
            current=top,
        )
