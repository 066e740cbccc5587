"""A URL that gives one picture each time that it is asked."""

import time
from collections.abc import Callable, Iterator

from ottad.stream.images import BadMediaError, decode
from ottad.stream.opening import Picture

USUAL_GAP_S = 1.0
HUNG_S = 120.0
"""Recorders refresh a snapshot as seldom as once a minute."""
_RETRY_S, _SIGN_OF_LIFE_S = 0.5, 1.0


def poll(fetch: Callable[[], bytes], gap_s: float, patience_s: float) -> Iterator[Picture | None]:
    """None while it waits. A busy camera fails now and then, so it is lost only after `patience_s` of that."""
    due, failing_since = time.monotonic() + gap_s, None
    while True:
        while (wait_s := due - time.monotonic()) > 0:
            time.sleep(min(wait_s, _SIGN_OF_LIFE_S))
            yield None
        asked = time.monotonic()
        try:
            pixels = decode(fetch())
        except BadMediaError:
            failing_since = failing_since or asked
            if time.monotonic() - failing_since >= patience_s:
                raise
            due = time.monotonic() + _RETRY_S
        else:
            due, failing_since = max(due + gap_s, time.monotonic()), None
            yield Picture(0.0, pixels.view)
