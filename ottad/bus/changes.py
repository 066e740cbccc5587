"""From a prediction for every frame to a message only when the class changes."""

from collections import Counter, deque
from collections.abc import Hashable

from ottad.bus.messages import Change, Class, Prediction


class ChangeDetector:
    """For one view. Unreliable answers neither make a change nor interrupt one."""

    def __init__(self, frames: int) -> None:
        self._frames = frames
        self._last: Change | None = None
        self._answer: Hashable = None
        self._recent: deque[Prediction] = deque(maxlen=2 * frames)
        self._streak = 0
        self._confirmed = False

    @property
    def state(self) -> Change | None:
        """The last change, unless the view hasn't shown its class since an interruption."""
        return self._last if self._confirmed else None

    def interrupt(self) -> None:
        self._recent, self._streak, self._confirmed = deque(maxlen=2 * self._frames), 0, False

    def observe(self, prediction: Prediction) -> Change | None:
        if not prediction.reliable:
            return None
        recent, answer = self._recent, _answer(prediction)
        self._streak = self._streak + 1 if recent and _answer(recent[-1]) == answer else 1
        recent.append(prediction)
        if self._streak >= self._frames:
            self._confirmed = True
            return None if answer == self._answer else self._change(recent[-self._frames], prediction)
        answers = [*map(_answer, recent)]
        if self._last is None or len(recent) < 2 * self._frames or self._answer in answers:
            return None
        # The class has gone, and no other has held.
        self._confirmed, (commonest, _) = True, Counter(answers).most_common(1)[0]
        first = recent[answers.index(commonest)]
        return self._change(first, first)

    def _change(self, first: Prediction, latest: Prediction) -> Change:
        best = latest.top[0]
        self._answer = _answer(latest)
        self._last = Change(
            source=first.source,
            region=first.region,
            frame=first.frame,
            captured_at=first.captured_at,
            previous=self._last.current if self._last else None,
            current=Class(index=-1, label="none", score=round(1 - best.score, 6)) if latest.active == [] else best,
            active=latest.active,
        )
        return self._last


def _answer(prediction: Prediction) -> Hashable:
    """With its label, since a reload may bring a model whose classes have other places."""
    if prediction.active is not None:
        return tuple(prediction.active)
    return prediction.top[0].index, prediction.top[0].label
