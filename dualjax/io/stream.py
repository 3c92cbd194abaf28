"""Streams of views and recommendations, RecoGym's among them."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from dualjax.io import cells, items, roles
from dualjax.io.cells import Labels
from dualjax.io.items import Mention
from dualjax.io.roles import Options, Roles
from dualjax.io.sheet import Sheet, key, listing, located, show
from dualjax.log import MAX_ITEMS, Log, Views
from dualjax.schema import Schema

MAX_HISTORY = 2_000_000_000  # views, summed over all contexts' histories
_VIEW = ("organic", "view", "viewed", "pageview", "productview", "itemview")
_SHOWN = ("bandit", "recommendation", "recommend", "recommended", "reco", "rec", "impression")


class History(NamedTuple):
    """Who did what, in which order."""

    user: np.ndarray  # [rows] codes in order of first appearance
    seen: np.ndarray  # [rows] how many of the sorted views lie at or before the row
    view_rows: np.ndarray  # [views] sorted by user, then time
    viewed: Mention  # [views] in that order

    def views(self, item: np.ndarray, rows: np.ndarray) -> Views:
        """The views, with one context for what the user had seen at each of `rows`."""
        user = self.user[self.view_rows]
        return Views(user, item, np.searchsorted(user, self.user[rows]), self.seen[rows])


def stream_roles(sheet: Sheet, options: Options) -> Roles | None:
    """The parts of a stream's columns, or None if the sheet has one row per recommendation."""
    parts = roles.assign(sheet, options, stream=True)
    if "kind" in parts and not any(map(np.any, _kinds(sheet, parts["kind"])[:1])):
        if not is_recogym(parts):
            del parts["kind"]  # some other `type` or `z`
    if "kind" in parts or options.view is not None:
        return parts
    if "view" in parts and "action" in parts:
        viewed, shown = (cells.labels(sheet[parts[p]]).codes >= 0 for p in ("view", "action"))
        if (viewed & ~shown).any():
            return parts
    return None


def is_recogym(parts: Roles) -> bool:
    return [key(parts.get(part, "")) for part in ("user", "kind", "view", "action")] == list("uzva")


def _kinds(sheet: Sheet, column: str) -> tuple[np.ndarray, np.ndarray]:
    """[rows] whether the row says that it is a view; whether it says it is a recommendation."""
    if cells.is_number(values := sheet[column]):
        return np.zeros(sheet.n_rows, bool), np.zeros(sheet.n_rows, bool)
    found = cells.labels(values)
    words = found.names.str.lower().str.replace(r"[\s_-]", "", regex=True)
    return found.spread(words.isin(_VIEW), False), found.spread(words.isin(_SHOWN), False)


def view_mask(sheet: Sheet, parts: Roles) -> np.ndarray:
    """[rows] True for a view, False for a recommendation."""
    if "kind" in parts:
        view, shown = _kinds(sheet, parts["kind"])
        cause = "is neither a view (view, organic) nor a recommendation (recommendation, bandit)"
        sheet.refuse(~view & ~shown, cause, parts["kind"])
        return view
    view = cells.labels(sheet[parts["view"]]).codes >= 0
    if "action" in parts:
        shown = cells.labels(sheet[parts["action"]]).codes >= 0
        both = f"{show(parts['view'])} and {show(parts['action'])}"
        sheet.refuse(view == shown, f"exactly one of {both} must be filled")
    return view


def _mention(sheet: Sheet, column: str) -> Mention:
    codes, names = cells.required_labels(sheet, column)
    if np.all(names.str.fullmatch(r"-?\d+[.,]0")):  # the column's gaps made pandas write floats
        merged, names = pd.factorize(names.str[:-2])
        codes = merged[codes]
    return Mention(sheet, Labels(codes, names))


def _users(sheet: Sheet, parts: Roles, view: np.ndarray, time: np.ndarray | None) -> np.ndarray:
    """[rows] user codes. RecoGym uses an id again after 65,536 users, and in each new log."""
    codes, names = cells.required_labels(sheet, parts["user"])
    starts = np.diff(codes, prepend=-1) != 0
    if (
        not is_recogym(parts)
        or starts.sum() == len(names)
        or (ids := items.integers(names)) is None
    ):
        return codes
    wraps = np.ptp(ids) < 2**16 and (np.diff(ids[codes[starts]]) % 2**16 < 2**15).all()
    afresh = time is not None and view[starts].all() and ((time == time.min()) == starts).all()
    return np.cumsum(starts, dtype=np.int32) - 1 if wraps or afresh else codes


def read_history(sheet: Sheet, parts: Roles, view: np.ndarray) -> History:
    time = cells.times(sheet, parts["time"]) if "time" in parts else None
    user = _users(sheet, parts, view, time)
    order = np.lexsort((user,) if time is None else (time, user))  # ties keep the file's order
    seen = np.empty(sheet.n_rows, np.int64)
    seen[order] = np.cumsum(view[order])
    view_rows = order[view[order]]
    viewed = _mention(sheet.take(view_rows), parts.get("view") or parts["action"])
    return History(user, seen, view_rows, viewed)


def _catalogue(
    mentions: list[Mention], n_items: int | None, recogym: bool, item_labels: bool
) -> tuple[np.ndarray, str]:
    """The items, and a note. RecoGym's ids are positions; others' ids in its layout are not."""
    names = items.all_names(mentions)
    ids = items.integers(names)
    if n_items or (recogym and not item_labels and ids is not None and ids.min() < 1000):
        found = items.positions(mentions, n_items)
        unseen = f", of which {len(found) - len(names):,} never appear" * (len(found) > len(names))
        return found, f"items: 0 to {len(found) - 1:,}{unseen}"
    found = items.catalogue(mentions, item_labels)
    return found, f"items: the {len(found):,} ids that appear"


def _stated_n_items(sheet: Sheet, column: str) -> int:
    """The size of the catalogue, which `write_log` states if the ids do not reveal it."""
    values = cells.numbers(sheet, column)
    bad = (values != values[0]) | (values < 1) | (values > MAX_ITEMS) | (values != values.round())
    sheet.refuse(bad, f"must be one number of items, at most {MAX_ITEMS:,}", column)
    return int(values[0])


def read_stream(sheet: Sheet, parts: Roles, options: Options) -> Log:
    usable = set(vars(options)) - {"features", "categorical"}
    options.accept_only(sheet.name, "a stream, whose features are the view counts", *usable)
    roles.require(sheet, parts, "action", "reward", "user")
    parts = {part: column for part, column in parts.items() if part != "position"}
    view = view_mask(sheet, parts)
    rows = np.flatnonzero(~view)
    if not len(rows):
        raise sheet.error("this is no log: it holds views, but no recommendations")
    history, events = read_history(sheet, parts, view), sheet.take(rows)
    shown = _mention(events, parts["action"])
    mentions, notes = [shown, history.viewed], []

    n_items = options.n_items
    if n_items is None and "n_items" in parts:
        n_items = _stated_n_items(sheet, parts["n_items"])
    logging = items.distributions(events, parts["logging"]) if "logging" in parts else None
    if isinstance(logging, str):
        notes.append(f"left out {parts.pop('logging')}: {logging}")
        logging = None
    elif logging is not None and is_recogym(parts) and not options.item_labels:
        n_items = n_items or logging.matrix.shape[1]
    lists = None
    if "allowed" in parts:
        lists = items.item_lists(events, parts["allowed"], items.all_names(mentions))
        mentions.append(lists.mention)
    catalogue, note = _catalogue(mentions, n_items, is_recogym(parts), options.item_labels)

    tables = {}  # name -> (each event's row, the rows)
    if lists is not None:
        tables["allowed"] = (lists.codes, lists.matrix(catalogue))
    if logging is not None:
        if (width := logging.matrix.shape[1]) != len(catalogue):
            cause = f"{show(parts['logging'])} holds {width:,} numbers for {len(catalogue):,} items"
            raise events.error(cause, 0)
        tables["logging"] = logging
    keys = [items.same_rows(matrix)[codes] for codes, matrix in tables.values()]
    context, first = _groups([history.user[rows], history.seen[rows], *keys])
    views = history.views(history.viewed.index(catalogue), rows[first])
    if (total := int((views.stop - views.start).sum())) > MAX_HISTORY:
        raise sheet.error(
            f"the histories before its recommendations add up to {total:,} views, above the limit "
            f"of {MAX_HISTORY:,}; split very long histories into sessions"
        )

    if unused := [c for c in sheet.columns if c not in parts.values() and not _told(c, notes)]:
        notes.append(f"left out (a stream's features are its view counts): {listing(unused)}")
    what = "RecoGym log" if is_recogym(parts) else "stream of views and recommendations"
    values = {
        part: cells.numbers(events, parts[part]) if part in parts else None
        for part in ("reward", "propensity", "weight")
    }
    with located(sheet.name, events.place):
        return Log.from_arrays(
            views.counts(len(catalogue)),
            shown.index(catalogue),
            values["reward"],
            values["propensity"],
            context=context,
            user=history.user[rows],
            weight=values["weight"],
            items=catalogue,
            schema=Schema("views", tuple(catalogue.astype(str).tolist())),
            views=views,
            notes=(
                f"format: {what} ({sheet.format})",
                *roles.describe(parts),
                note,
                *notes,
                *sheet.notes,
            ),
            **{name: matrix[codes[first]] for name, (codes, matrix) in tables.items()},
        )


def _told(column: str, notes: list[str]) -> bool:
    return any(re.match(f"left out {re.escape(column)}:", note) for note in notes)


def _groups(keys: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Numbers the distinct combinations of keys in sorted order; and the first row of each."""
    order = np.lexsort(keys[::-1])
    new = np.any([np.diff(values[order], prepend=-1) != 0 for values in keys], axis=0)
    group = np.empty(len(order), np.int32)
    group[order] = np.cumsum(new) - 1
    return group, order[new]
