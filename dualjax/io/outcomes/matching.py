"""Which impression does each outcome belong to?"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dualjax.base.errors import listing, warn_of
from dualjax.data.arrays import pick
from dualjax.data.names import plain
from dualjax.data.times import DAY, as_text, is_calendar
from dualjax.data.usual_names import NAMES
from dualjax.io import cells
from dualjax.io.containers.joining import as_text_cells
from dualjax.io.joins import Key
from dualjax.io.outcomes.tables import Outcomes
from dualjax.io.roles import Roles
from dualjax.io.sheet import Sheet, show

SKEW = 300  # seconds by which two clocks may differ
# The shares of orphans that get a warning, and a refusal. Users also buy what nobody showed them.
ORPHANS = {"request": (0.1, 0.5), "user": (0.5, 0.9)}
_OTHER_NAMES = {
    "request": NAMES["request"],
    "user": NAMES["user"],
    "action": ("item_id", "item", "action_id", "arm", "product_id", "product", "sku"),
    "position": ("position", "rank"),
}
_REQUESTS = ("impression_id", "recommendation_id", "row")  # the last is `dualjax recommend`'s


class Impressions(NamedTuple):
    sheet: Sheet
    parts: Roles
    time: np.ndarray | None  # [rows] seconds; NaN in a row that will be set aside

    def take(self, rows: np.ndarray) -> "Impressions":
        return Impressions(self.sheet.take(rows), self.parts, pick(self.time, rows))

    def repeats(self) -> np.ndarray:
        """[rows] whether it was logged before. An outcome would leave the copy as a failure."""
        parts, is_repeat = self.parts, np.zeros(self.sheet.n_rows, bool)
        who = parts.get("request") or parts.get("user")
        if self.time is None or who is None or ("request" not in parts and _are_dates(self.time)):
            return is_repeat
        # Only the rows that share their time and item need their long ids compared.
        item = _key(self.sheet, parts["action"]).ids.codes
        order = np.lexsort((item, self.time))
        is_tied = (np.diff(self.time[order]) == 0) & (np.diff(item[order]) == 0)
        rows = np.sort(order[np.append(is_tied, False) | np.append(False, is_tied)])
        some, columns = self.sheet.take(rows), filter(None, [who, parts.get("position")])
        codes = [*(_key(some, c).ids.codes for c in columns), item[rows], self.time[rows]]
        is_repeat[rows] = pd.DataFrame(dict(enumerate(codes))).duplicated() & (codes[0] >= 0)
        return is_repeat


class Matches(NamedTuple):
    by: list[str]  # the log's columns
    row: np.ndarray  # [outcomes] of the impressions, or -1
    is_repeat: np.ndarray  # [outcomes]


def match(shown: Impressions, table: Outcomes, by_page: bool, is_trusted: bool) -> Matches:
    """To the last impression with the outcome's ids that came before it."""
    kind, columns = _key_columns(shown, table, by_page)
    keys = [_key(table.sheet, column) for column in columns.values()]
    rows = _rows_with(shown.sheet[next(iter(columns))], keys[0].ids.names)
    slot = shown.parts.get("position") or shown.sheet.find("rank")
    if by_page and slot and len(columns) == 1:
        slots = cells.try_numbers(shown.sheet, slot)[0]  # the top one stands for its page
        rows = rows[slots[rows] == np.nanmin(slots)]
    some, places = shown.take(rows), []
    ours, theirs = np.zeros(len(rows), np.int64), np.zeros(table.sheet.n_rows, np.int64)
    for column, other in zip(columns, keys, strict=True):
        key = _key(some.sheet, column)
        places.append(place := other.among(key))
        size = len(key.ids.names)
        ours = np.where((ours < 0) | (key.ids.codes < 0), -1, ours * size + key.ids.codes)
        theirs = np.where((theirs < 0) | (place < 0), -2, theirs * size + place)
    first = pd.Series(rows).groupby(ours).first().reindex(theirs, fill_value=-1).to_numpy()
    row, is_early, time = first, np.zeros(len(theirs), bool), table.time
    if shown.time is not None and time is not None:
        # An outcome that has only a date may be of any impression up to that day's end.
        time = time + (DAY - 1e-3) * (_are_dates(time) and not _are_dates(shown.time))
        row = _last_before(ours, shown.time[rows], rows, theirs, time)
        is_early = (row < 0) & (first >= 0) & (shown.time[first] > time + SKEW)
        row = np.where((row < 0) & (kind == "request"), first, row)
    else:
        cause = f"fits several rows of {shown.sheet.name}; give both tables a time, or unique ids"
        is_unclear = np.isin(theirs, ours[pd.Index(ours).duplicated()])
        table.sheet.refuse(is_unclear, cause, keys[0].column)
    if not is_trusted:
        _check_clocks(shown, table, is_early, first >= 0, ORPHANS[kind][0])
        joins = [*zip(columns, keys, places, strict=True)]
        _check_orphans(shown, table, row < 0, joins, ORPHANS[kind])
    by = [*columns] + ["time"] * (kind == "user")
    return Matches(by, row, _repeats(table, [key.ids.codes for key in keys]))


def _key(sheet: Sheet, column: str) -> Key:
    return Key(sheet, column, cells.names_in(sheet, column))


def _rows_with(ids: pa.ChunkedArray, names: pd.Index) -> np.ndarray:
    """Those that could match one of the names. Most impressions have no outcome, so this one pass
    of Arrow's spares the join a hash table of all their ids."""
    text = ids.cast(pa.large_string()) if pa.types.is_integer(ids.type) else as_text_cells(ids)
    ours, theirs = plain(cells.bare(text.fill_null("")).to_pandas()), plain(names)
    return np.flatnonzero(pc.is_in(*(pa.array(x, pa.large_string()) for x in (ours, theirs))))


def _key_columns(shown: Impressions, table: Outcomes, by_page: bool) -> tuple[str, dict[str, str]]:
    """Whether the join is by `request` or by `user`; and for each of the log's columns in it, the
    table's."""
    sheet = table.sheet

    def shared(part: str, *spare: str) -> dict[str, str]:
        own = shown.parts.get(part)
        found = [(own, own and sheet.find(own, *_OTHER_NAMES[part]))]
        found += [(shown.sheet.find(name), sheet.find(name)) for name in spare]
        return dict([(ours, theirs) for ours, theirs in found if ours and theirs][:1])

    kind, who = "request", shared("request", *_REQUESTS)
    if not who and shown.time is not None and table.time is not None:
        kind, who = "user", shared("user")
    if not who:
        raise sheet.error(
            f"it has {listing(sheet.columns)}, and to join it both it and {shown.sheet.name} need "
            "a request id, or a user and a time; request=, user= and time= name those"
        )
    what = shared("action") or (shared("position", "rank") if kind == "request" else {})
    if not (what or by_page):
        codes, names = _key(shown.sheet, *who).ids
        if len(names) < np.count_nonzero(codes >= 0):
            raise sheet.error(
                f"it has no column {show(shown.parts['action'])} to say which of a {kind}'s items "
                f"an outcome is of; if it is the whole page's, give page_reward='{table.name}'"
            )
    return kind, who | what


def _last_before(
    key: np.ndarray, time: np.ndarray, row: np.ndarray, asked: np.ndarray, when: np.ndarray
) -> np.ndarray:
    """[asked] a `row`, or -1. Arrow has this join too, but its time grows faster than the rows."""
    left = pd.DataFrame({"key": asked, "time": when}).dropna().sort_values("time").reset_index()
    right = pd.DataFrame({"key": key, "time": time, "row": row}).dropna()
    found = pd.merge_asof(left, right.sort_values("time", kind="stable"), on="time", by="key")
    return found.set_index("index")["row"].reindex(range(len(asked))).fillna(-1).to_numpy(int)


def _repeats(table: Outcomes, ids: list[np.ndarray]) -> np.ndarray:
    """[outcomes] whether an earlier row has the same order id or else time, ids and values."""
    time = np.zeros(len(table.event)) if table.time is None else table.time
    columns = [*ids, table.event, np.where(table.event < 0, time, 0), *table.values.values()]
    in_order = pd.DataFrame(dict(enumerate(columns))).iloc[np.argsort(time, kind="stable")]
    return in_order.duplicated().sort_index().to_numpy()


def _are_dates(time: np.ndarray) -> bool:
    return is_calendar(time) and not np.nan_to_num(time % DAY).any()


def _check_clocks(
    shown: Impressions, table: Outcomes, is_early: np.ndarray, is_known: np.ndarray, most: float
) -> None:
    if is_early.sum() > max(most * is_known.sum(), min(4, is_known.sum() - 1), 0):
        raise table.sheet.error(
            f"{is_early.sum():,} of {is_known.sum():,} outcomes such as this come before their "
            f"impression in {shown.sheet.name}; are the times in different zones or units?",
            int(is_early.argmax()),
        )


def _check_orphans(
    shown: Impressions,
    table: Outcomes,
    is_orphan: np.ndarray,
    joins: list[tuple[str, Key, np.ndarray]],
    limits: tuple[float, float],
) -> None:
    """Outcomes at the log's start or after its end may well be of impressions in other files, and
    one without any request or user claims no impression."""
    is_due, period = joins[0][1].ids.codes >= 0, ""
    if shown.time is not None and table.time is not None:
        first, middle, last = np.nanquantile(shown.time, [0, 0.5, 1])
        if (is_within := is_due & (middle <= table.time) & (table.time <= last)).sum() >= 10:
            is_due = is_within
        elif not ((first <= table.time) & (table.time <= last + DAY)).any():
            ends = map(as_text, (np.nanmin(table.time), first, last))
            period = "its times start at {}, and the impressions are of {} to {}".format(*ends)
    is_due = is_due | is_orphan.all()
    is_lost = is_orphan & is_due
    if is_lost.sum() <= limits[0] * is_due.sum() or (is_lost.sum() < 10 and not is_orphan.all()):
        return
    column, other, place = max(joins, key=lambda each: np.sum(each[2][is_lost] < 0))
    cause = "their ids are all known, but not together or not before the outcome"
    if (is_unknown := is_lost & (place < 0)).sum() > is_lost.sum() / 2:
        theirs = other.sheet[other.column][int(is_unknown.argmax())].as_py()
        ours = listing([*map(show, cells.labels(shown.sheet[column][:100]).names[:2])])
        cause = f"{show(other.column)} holds ids like {show(theirs)}, and there they are {ours}"
    said = (
        f"{is_lost.sum() / is_due.sum():.0%} of its outcomes have no impression in "
        f"{shown.sheet.name}: {period or cause}; if that is right, pass trust='orphans'"
    )
    if is_lost.sum() > limits[1] * is_due.sum():
        raise table.sheet.error(said)
    warn_of([f"{table.sheet.name}: {said}"])
