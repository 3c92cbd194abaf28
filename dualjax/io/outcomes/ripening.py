"""Which events are old enough to have had their outcomes?"""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dualjax.base.errors import InputError, check_choice, warn_of
from dualjax.data.log import Log
from dualjax.data.pages import earliest, page_times
from dualjax.data.times import as_duration, as_seconds, as_text, is_calendar

RIPE = 0.99  # of its outcomes, which an event must have had the time for
MOST_HELD = 0.45  # of the log's period, so that two days' files hold all that was held back
MAX_STRAGGLERS = 0.1  # of the outcomes, in the second half of the longest wait that the log shows
STRAY = 0.001  # of the times at either end, which may be of a wrong clock
SILENCE = 15  # outcomes that were due, from which a table without any was not being written


class Arrivals(NamedTuple):
    """When one table's outcomes came, in seconds."""

    name: str
    time: np.ndarray  # of all rows that have one, orphans included
    shown: np.ndarray  # [outcomes] when their impressions were
    delay: np.ndarray  # [outcomes]


@dataclass(frozen=True)
class Waiting:
    """`window` and `until` as `read_log` takes them."""

    window: Any = None
    until: Any = None

    def windows(self, names: Sequence[str], time: np.ndarray | None) -> dict[str, float]:
        """In seconds, for the outcomes that have one."""
        given = self.window
        if time is None and (given is not None or self.until is not None):
            raise InputError("window= and until= need the log's time; name its column with time=")
        if isinstance(given, str) and "=" in given:
            given = dict(part.strip().partition("=")[::2] for part in given.split(","))
        if not isinstance(given, Mapping):
            given = {} if given is None else dict.fromkeys(names, given)
        for name in given:
            check_choice("outcome in window=", name, names)
        return {n: _duration(each, is_calendar(np.asarray(time))) for n, each in given.items()}

    def applied_to(self, log: Log) -> Log:
        """To a log that was joined elsewhere, and so shows no delays."""
        if self.window is None:
            if self.until is not None:
                raise InputError("until= needs a window=, or outcomes= with their times")
            return log
        windows = self.windows(["reward"], None if log.time is None else page_times(log))
        return ripened(log, [Arrivals("reward", *np.zeros((3, 0)))], windows, self.cut)

    @property
    def cut(self) -> float | None:
        if self.until is None:
            return None
        try:
            if isinstance(self.until, numbers.Real) or str(self.until).replace(".", "").isdigit():
                return float(as_seconds(np.array([float(self.until)]))[0])
            return pd.to_datetime(str(self.until), utc=True, format="ISO8601").timestamp()
        except (ValueError, OverflowError):
            raise InputError(
                f"until= needs a time such as '2024-01-31 06:00' or 'now', not {self.until!r}"
            ) from None


def _duration(given: Any, has_unit: bool) -> float:
    """A log whose time counts steps takes a plain number. Any other would leave the unit open."""
    is_plain = isinstance(given, numbers.Real) or str(given).replace(".", "").isdigit()
    is_plain = is_plain and not isinstance(given, np.timedelta64)
    try:
        given = given.replace("d", "D").replace("Day", "day") if isinstance(given, str) else given
        length = float(given) if is_plain else pd.Timedelta(given).total_seconds()
    except (TypeError, ValueError, OverflowError):
        length = math.nan
    if not length > 0 or is_plain == has_unit:
        like = "such as '30min', '6h' or '2d'" if has_unit else "in the steps of the log's time"
        raise InputError(f"window= needs a length {like}, not {given!r}")
    return length


def ripened(
    log: Log,
    tables: Sequence[Arrivals],
    windows: Mapping[str, float],
    cut: float | None,
    trusted: Sequence[str] = (),
) -> Log:
    """Without the events whose outcomes the tables may lack. The notes say which those are."""
    time, notes = page_times(log), list[str]()
    first, last = _ends(time)
    start, stop = -math.inf, math.inf
    for table in tables:
        end = _cut(table, time, last) if cut is None else cut
        if (window := windows.get(table.name)) is None:
            window, why = _derived_window(table, first, last, end)
        else:
            why = "as window= says"
        stop = min(stop, end - window)
        wait = as_duration(window, is_calendar(time))
        notes.append(f"{table.name}: known until {as_text(end)}; events wait {wait}, {why}")
        begins = table.time.min(initial=math.inf)
        if _n_due(table, time, -math.inf, begins) > 2 * SILENCE and "late outcomes" not in trusted:
            start = max(start, begins)
            notes.append(
                f"{table.name}: the first is of {as_text(begins)}, so the "
                f"{np.sum(time < begins):,} events before that are left out; is a file missing?"
            )
            warn_of(notes[-1:])
    is_kept, is_young = (start <= time) & (time <= stop), time > stop
    if not is_kept.any():
        raise InputError(
            f"no event is old enough to have its outcomes ({'; '.join(notes)}); give the files of "
            "more days, a shorter window=, or until= if the outcomes are known for longer"
        )
    if is_young.any():
        notes.append(f"held back: {is_young.sum():,} events after {as_text(stop)}, as too young")
    declared = replace(log.declared, held_from=time[is_young].min(initial=math.inf))
    log = log if is_kept.all() else earliest(log, is_kept)
    return replace(log, notes=(*log.notes, *notes), declared=declared)


def _ends(time: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(time, [STRAY, 1 - STRAY], method="nearest")
    return float(low), float(high)


def _cut(table: Arrivals, time: np.ndarray, last: float) -> float:
    """The end of the impressions or of the outcomes, whichever is later; but a table that falls
    silent while impressions go on was exported earlier."""
    if not len(table.time):
        return last
    if _n_due(table, time, latest := table.time.max(), last) > SILENCE:
        return float(latest)
    return max(last, float(np.quantile(table.time, 1 - STRAY, method="lower")))


def _n_due(table: Arrivals, time: np.ndarray, start: float, stop: float) -> float:
    """How many outcomes the impressions of this period should have had within it."""
    waits = stop - time[(start < time) & (time < stop)]
    return float(np.searchsorted(np.sort(table.delay), waits).sum() / len(time))


def _derived_window(table: Arrivals, first: float, last: float, cut: float) -> tuple[float, str]:
    is_seen = (first <= table.shown) & (table.shown + table.delay <= cut)
    delay, share = delay_shares(table.delay[is_seen], cut - table.shown[is_seen])
    if not len(delay):
        return 0.0, "as no delay is known"

    def within(wait: float) -> float:
        return float(np.append(0, share)[np.searchsorted(delay, wait, "right")])

    if np.sum(delay > (half := (cut - first) / 2)) >= 5 and within(half) < 1 - MAX_STRAGGLERS:
        raise InputError(
            f"{table.name}: the log is too short to show how late outcomes come, as at least "
            f"{1 - within(half):.0%} take over {as_duration(half, is_calendar(table.time))}; give "
            "the files of more days, a window= within which they count, or until= if all are in"
        )
    longest = max(cut - last + MOST_HELD * (last - first), 0)
    # One or two stragglers weigh less than chance does, and must not hold back a day of events.
    place = min(int(np.searchsorted(share, RIPE)), len(delay) - 1 - min(len(delay) // 30, 2))
    window = min(float(delay[place]), longest)
    return window, f"in which {within(window):.0%} of the outcomes come; window= sets another"


def delay_shares(delay: np.ndarray, age: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The delays in order, and the share of all outcomes that come within each.

    A long delay is seen only after an old impression, so each is counted among the outcomes whose
    impression had the `age` to show it (Lynden-Bell 1971).
    """
    delay, rank = np.sort(delay), np.arange(1, len(delay) + 1)
    n_able = rank - np.searchsorted(np.sort(age), delay - 1e-6)
    # Where hardly any were able to, one outcome must not stand for all.
    stays = 1 - 1 / np.maximum(n_able, np.minimum(rank, 10))
    return delay, np.append(np.cumprod(stays[:0:-1])[::-1], 1.0)[: len(delay)]
