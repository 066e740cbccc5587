"""Whether frames come in runs, as a camera's do. The published methods assume that they are shuffled."""

from collections import Counter, deque

_WINDOW, _LEAST = 32, 8
_RUNNING_SHARE = 0.25  # of frames that go on from the one before
_SURE_SCORE = 0.5
_MEMORY, _LONGEST_UNSURE_RUN = 64, 20  # an unsure answer that comes more often is what bad conditions draw all to
_NARROW_SHARE = 0.25


class Runs:
    def __init__(self) -> None:
        self._last: dict[str, int] = {}
        self._answers: deque[int] = deque(maxlen=_MEMORY)
        self._going_on: deque[bool] = deque(maxlen=_WINDOW)

    def observe(self, view: str, answer: int, score: float, *, same_scene: bool) -> None:
        telling = score >= _SURE_SCORE or self._answers.count(answer) <= _LONGEST_UNSURE_RUN
        self._going_on.append(same_scene or (telling and self._last.get(view) == answer))
        self._last[view] = answer
        self._answers.append(answer)

    @property
    def present(self) -> bool:
        """They are taken to, until shown not to."""
        return len(self._going_on) < _LEAST or sum(self._going_on) > _RUNNING_SHARE * len(self._going_on)

    @property
    def narrow(self) -> bool:
        """Whether one answer is common, which is how a collapse starts."""
        return max(Counter(list(self._answers)[-_WINDOW:]).values(), default=0) >= _NARROW_SHARE * _WINDOW
