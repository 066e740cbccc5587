"""Errors that reach the user as one message, with no traceback."""

import difflib
from collections.abc import Iterable


class OttadError(Exception):
    """Something went wrong that a later try may fix."""

    exit_status = 1


class UsageError(OttadError):
    """Bad usage, config or input: trying again won't help, so systemd doesn't."""

    exit_status = 2


class UnsuitedError(UsageError):
    """A method can't work with this model, or without a calibration."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest choice, or all of a short list."""
    choices = list(choices)
    if near := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"; did you mean `{near[0]}`?"
    return f"; choose from {', '.join(choices)}" if 0 < len(choices) <= 30 else ""
