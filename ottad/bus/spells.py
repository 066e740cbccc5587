"""From a doubt about each answer to the spells in which a view can't be relied on."""

from collections import Counter, deque

_WINDOW = 16
_STARTS_AT, _ENDS_AT = 12, 4  # unreliable answers in the window
_LASTING_S = 10.0  # with no reliable one, for a camera too slow to fill it


class Spell:
    """For one view. `reason` is None outside a spell."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self._recent: deque[str | None] = deque(maxlen=_WINDOW)
        self._since: float | None = None

    def observe(self, doubt: str | None, time_s: float = 0.0) -> bool:
        """Whether a spell has just started or ended."""
        self._recent.append(doubt)
        if not (doubt or self.reason):
            self._since = None
            return False
        self._since = (time_s if self._since is None else self._since) if doubt else None
        doubts = Counter(filter(None, self._recent))
        was_on = self.reason is not None
        is_on = doubts.total() > _ENDS_AT if was_on else doubts.total() >= _STARTS_AT
        is_on |= self._since is not None and time_s - self._since >= _LASTING_S
        self.reason = doubts.most_common(1)[0][0] if is_on else None
        return is_on != was_on
