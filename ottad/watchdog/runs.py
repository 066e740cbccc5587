"""Whether frames come in runs, as a camera's do. The published methods assume that they are shuffled."""

from collections import Counter, defaultdict, deque
from typing import Any

import numpy as np

_WINDOW = 48
_RUNNING_SHARE = 0.15  # of frames that go on from those before, over what chance gives
_SURE_SCORE = 0.5
_MOST_LOOKBACK, _CLASSES_PER_LOOKBACK = 8, 16
_NARROW_SHARE = 0.2


class Runs:
    def __init__(self, classes: int) -> None:
        lookback = min(max(classes // _CLASSES_PER_LOOKBACK, 1), _MOST_LOOKBACK)
        self._least_share = min(_RUNNING_SHARE + lookback / classes, 2 * _RUNNING_SHARE)
        self._lately: dict[str, deque[int]] = defaultdict(lambda: deque(maxlen=lookback))
        self._answers: deque[int] = deque(maxlen=_WINDOW)
        self._going_on: deque[bool] = deque(maxlen=_WINDOW)
        self._usual: Any = 0.0

    def observe(self, view: str, logits: Any, score: float, *, unmixed: bool) -> None:
        """`unmixed`: it shows the scene before it, or its batch is too small to have statistics.

        Bad conditions draw unsure answers to a few classes, so what frames have in common is taken out of those.
        """
        self._answers.append(int(np.argmax(logits)))
        answer = self._answers[-1] if score >= _SURE_SCORE else int(np.argmax(logits - self._usual))
        self._usual = self._usual + (np.nan_to_num(logits) - self._usual) / len(self._answers)
        self._going_on.append(unmixed or answer in self._lately[view])
        self._lately[view].append(answer)

    @property
    def present(self) -> bool:
        """They are taken to, until shown not to."""
        return sum(self._going_on) + (_WINDOW - len(self._going_on)) / 2 > self._least_share * _WINDOW

    @property
    def narrow(self) -> bool:
        """Whether one answer is common, which is how a collapse starts."""
        return max(Counter(self._answers).values(), default=0) >= _NARROW_SHARE * _WINDOW
