"""What dualjax raises, and warns of, when the fault is in its input."""

import difflib
import numbers
import sys
import warnings
from collections.abc import Iterable, Sequence
from itertools import takewhile
from traceback import walk_stack


class InputError(ValueError):
    """A file, argument or flag that cannot be used. The message is one line, fit to show.

    Example:
        >>> dualjax.fit(log, "dual_bandit", alpha=2)
        Traceback (most recent call last):
        dualjax.base.errors.InputError: alpha must be from 0 to 1, not 2
    """


class EventError(InputError):
    """A bad value in one event. Readers turn `event` into a row of the user's file."""

    def __init__(self, event: int, cause: str) -> None:
        super().__init__(event, cause)
        self.event, self.cause = event, cause

    def __str__(self) -> str:
        return f"event {self.event}: {self.cause}"


class DualjaxWarning(UserWarning):
    """A result was produced, but there is a reason to doubt it.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=dualjax.DualjaxWarning):
        ...     _ = dualjax.evaluate(log, policy)
    """


def warn_of(messages: Iterable[str]) -> None:
    """Each message once, as from the user's line that called the library."""
    for message in dict.fromkeys(messages):
        modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
        depth = len(list(takewhile(lambda name: name.split(".")[0] == "dualjax", modules)))
        warnings.warn(message, DualjaxWarning, stacklevel=1 + depth)


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    """Refuses a name that is not among `choices`, suggesting the nearest."""
    choices = list(choices)
    if isinstance(value, str) and value in choices:
        return
    near = difflib.get_close_matches(str(value).lower(), choices, n=1)
    hint = f"did you mean {near[0]!r}? " if near else ""
    raise InputError(f"unknown {what} {value!r}; {hint}choose from: {', '.join(choices) or 'none'}")


def check_count(what: str, value: object, low: int = 1, high: int = 2**31 - 1) -> None:
    """Refuses anything but a whole number from `low` to `high`."""
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise InputError(f"{what} must be a whole number from {low:,} to {high:,}, not {value!r}")


def check_fraction(what: str, value: object) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise InputError(f"{what} must be a number from 0 to 1, not {value!r}")


def listing(names: Sequence[str], most: int = 8) -> str:
    shown = ", ".join(" ".join(name.split())[:40] or "(unnamed)" for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")
