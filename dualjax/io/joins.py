"""The tables of items and of candidates, joined to requests by their ids."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from dualjax.data.catalogue import FeatureTable, Keys, Offered
from dualjax.io import cells, items
from dualjax.io.cells import Labels
from dualjax.io.changes import as_changes, dating
from dualjax.io.containers.columnar import from_frame
from dualjax.io.containers.opening import is_frame, open_table, reading
from dualjax.io.roles import NAMES
from dualjax.io.sheet import Sheet, listing, show

ITEM_NAMES = ("item_id", "item", "action_id", "action", "arm", "id")
Reader = Callable[[Sheet, list[str]], FeatureTable]  # the features among these columns


class Key(NamedTuple):
    """A column of ids."""

    sheet: Sheet
    column: str
    ids: Labels

    @classmethod
    def of(cls, sheet: Sheet, column: str) -> "Key":
        return cls(sheet, column, items.mention(sheet, column).ids)

    def among(self, other: "Key", required: bool = True) -> np.ndarray:
        """[rows] each id's place among the other's names, or -1 if it need not be there."""
        _refuse_other_type(self, other)
        place = cells.lookup(other.ids.names, self.ids.names)
        if len(lost := self.ids.names[place < 0]):
            twin = cells.lookup(_plain(other.ids.names), _plain(lost[:1000]))
            if (twin >= 0).any() and (required or (place < 0).all()):
                first = int(np.argmax(twin >= 0))
                raise self.error(
                    lost[first],
                    f"is typed differently in {other.sheet.name}, as "
                    f"{show(other.ids.names[twin[first]])}; write the ids alike in both",
                )
            if required:
                raise self.error(lost[0], f"has no row in {other.sheet.name}")
        return self.ids.spread(place.astype(np.int32), -1)

    def error(self, name: str, cause: str) -> Exception:
        row = int(np.argmax(self.ids.codes == self.ids.names.get_loc(name)))
        return self.sheet.error(f"{self.column} {show(name)} {cause}", row)


def open_side(
    source: Any, role: str, wanted: list[str], encoding: str | None = None
) -> Sheet | None:
    """A table of items or of candidates. A list may also hold ids, or a dict for each row."""
    if source is None or isinstance(source, Sheet):
        return source
    if isinstance(source, list | tuple | np.ndarray | pd.Series) and not _holds_tables(source):
        rows = list(source)
        is_records = rows and isinstance(rows[0], Mapping)
        source = pd.DataFrame(rows if is_records else {"item_id": rows}, dtype=object)
    if is_frame(source):
        sheet = from_frame(source, role)
    else:
        with reading(source):
            sheet = open_table(source, [*ITEM_NAMES, *NAMES["request"], *wanted], encoding=encoding)
    sheet.require_rows()
    return sheet


def item_key(sheet: Sheet, keys: Keys) -> Key:
    if (column := sheet.find(keys.item, *ITEM_NAMES)) is None:
        raise sheet.error(f"there is no column {keys.item!r}, only {listing(sheet.columns)}")
    return Key.of(sheet, column)


def read_offered(
    requests: Sheet,
    table: Sheet | None,
    candidates: Sheet | None,
    keys: Keys,
    read_items: Reader,
    read_pairs: Reader,
    *,
    is_whole: bool,
) -> tuple[Offered, np.ndarray]:
    """What each row of `requests` is offered; and the rows of `candidates` that this took.

    With `is_whole`, every candidate must be in the `table` of items.
    """
    names, features, known, changes = pd.Index([], dtype=str), None, None, None
    if table is not None:
        known = item_key(table, keys)
        names, is_dated = known.ids.names, len(known.ids.names) < table.n_rows
        since, dates = dating(table, known.column, known.ids) if is_dated else (None, [])
        if len(names) > 1 and cells.is_total(names[-1]):
            cause = "looks like a row of totals; remove it, or move it up if it is an item"
            raise known.error(names[-1], cause)
        features = read_items(table, [c for c in table.columns if c not in (known.column, *dates)])
        if since is not None:
            features, changes = as_changes(features, known.ids, since)
    if candidates is None:
        return Offered(_as_ids(names, known), features, changes=changes), np.zeros(0, int)
    listed = item_key(candidates, keys)
    asked, request, column = _request_codes(requests, candidates, keys)
    if len(used := np.flatnonzero(request >= 0)) < candidates.n_rows:
        candidates, request = candidates.take(used), request[used]
        listed = Key.of(candidates, listed.column)
    if known is not None:
        listed.among(known, required=is_whole)
    names = names.append(listed.ids.names[cells.lookup(names, listed.ids.names) < 0])
    item = listed.ids.spread(cells.lookup(names, listed.ids.names).astype(np.int32), -1)
    rows = np.arange(1, len(item) + 1, dtype=np.int32)
    pair = sparse.csr_array((rows, (request, item)), (asked.max() + 1, len(names)))
    if pair.nnz < len(rows):
        is_repeat = pd.Index(request.astype(np.int64) * len(names) + item).duplicated()
        candidates.refuse(is_repeat, "is a duplicate among its request's candidates", listed.column)
    rest = [c for c in candidates.columns if c not in (column, listed.column)]
    pairs = read_pairs(candidates, rest)
    return Offered(_as_ids(names, known or listed), features, pair[asked], pairs, changes), used


def _request_codes(
    requests: Sheet, candidates: Sheet, keys: Keys
) -> tuple[np.ndarray, np.ndarray, str | None]:
    """The code of each row of both, -1 for a request that is not asked; and the column."""
    ours, theirs = (sheet.find(keys.request, *NAMES["request"]) for sheet in (requests, candidates))
    if theirs is None and (ours is None or requests.n_rows == 1 or len(candidates.columns) == 1):
        return np.zeros(requests.n_rows, int), np.zeros(candidates.n_rows, int), None
    for sheet, column in ((requests, ours), (candidates, theirs)):
        if column is None:
            raise sheet.error(
                f"there is no column {keys.request!r} to join the candidates by, only "
                f"{listing(sheet.columns)}; if it has another name, give it as request="
            )
    asked, offered = Key.of(requests, ours or ""), Key.of(candidates, theirs or "")
    request = offered.among(asked, required=False)
    sizes = np.bincount(request + 1, minlength=1 + len(asked.ids.names))[1:]
    if not sizes.all():
        cause = f"has no candidates in {candidates.name}"
        raise asked.error(asked.ids.names[sizes.argmin()], cause)
    return asked.ids.codes, request, theirs


def _as_ids(names: pd.Index, source: Key | None) -> np.ndarray:
    assert source is not None
    items.check_catalogue(names, source.sheet.error)
    return names.to_numpy(str) if (values := items.integers(names)) is None else values


def _refuse_other_type(one: Key, other: Key) -> None:
    """Text files have no types, and agree with anything."""
    kinds = [_kind(each.sheet, each.column) for each in (one, other)]
    if None not in kinds and kinds[0] != kinds[1]:
        raise one.sheet.error(
            f"the ids are typed differently: {show(one.column)} holds {kinds[0]} here, and "
            f"{kinds[1]} in {other.sheet.name}; convert one of them"
        )


def _kind(sheet: Sheet, column: str) -> str | None:
    if sheet.format not in ("Parquet", sheet.name):  # a frame's format is its name
        return None
    kind = sheet[column].type
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return "numbers" if pa.types.is_integer(kind) or pa.types.is_floating(kind) else "text"


def _plain(names: pd.Index) -> pd.Index:
    return names.str.strip().str.casefold().str.replace(r"^0+(?=\d)|\.0+$", "", regex=True)


def _holds_tables(source: Any) -> bool:
    first = next(iter(source), None)
    return is_frame(first) or (isinstance(first, str | os.PathLike) and os.path.isfile(first))


def in_order(offered: Offered, order: np.ndarray) -> Offered:
    """With its items in another order. All of them must have features, or none."""
    features, pair = offered.features, offered.pair
    if pair is not None:
        column = np.argsort(order).astype(np.int32)[pair.indices]
        pair = sparse.csr_array((pair.data, column, pair.indptr), pair.shape).sorted_indices()
    features = features and features._replace(values=features.values[order])
    return offered._replace(ids=offered.ids[order], features=features, pair=pair)
