"""Contexts to serve a policy on, in the columns that it was trained with."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from dualjax.base.errors import listing, warn_of
from dualjax.data.arrays import HostMatrix
from dualjax.data.catalogue import FeatureTable, Offered
from dualjax.data.encoder import Encoder
from dualjax.data.names import key, lookup
from dualjax.data.schema import Schema
from dualjax.data.views import Views
from dualjax.io import cells, features, joins, roles
from dualjax.io.bags import Bag
from dualjax.io.cells import Labels
from dualjax.io.containers.delimited import HEADERLESS
from dualjax.io.containers.joining import joined
from dualjax.io.containers.opening import hints_for, open_parts, reading, source_name
from dualjax.io.features import Feature
from dualjax.io.items import item_lists
from dualjax.io.layouts import stream, vw
from dualjax.io.layouts.obp import feedback_sheet, is_feedback
from dualjax.io.layouts.vw_text import VW_MODES, known_format
from dualjax.io.roles import ReadOptions, Roles
from dualjax.io.sheet import Sheet, Text, is_unnamed, row_counter
from dualjax.io.totals import TOTALS, without_totals

_CLEAR = 5  # so many different ids in a row are a header, not counts that happen to equal them


class Contexts(NamedTuple):
    """What a policy needs to know of each row."""

    matrix: HostMatrix  # [rows, schema.width] float32, raw
    allowed: HostMatrix | None  # [rows, items] sparse bool
    views: Views | None  # the views behind `matrix`, where the source was a stream
    offered: Offered | None = None  # where items or candidates came with them
    sheet: Sheet | None = None  # the table behind `matrix`, if there is one
    time: np.ndarray | None = None  # [rows] seconds, where the policy reads them
    histories: Mapping[str, Bag] = {}  # with all of their ids, as today's items may be new


Unknown = dict[str, Sequence[str]]  # what the policy never saw in training, by where it stood


def read_contexts(
    source: Any,
    encoder: Encoder,
    encoding: str | None = None,
    format: str | None = None,
    *,
    sides: tuple[Any, Any] = (None, None),
) -> Contexts:
    """Reads the rows to recommend for, from anything that a log could be read from.

    `encoder` is the policy's, and `sides` any tables of items and of candidates. What training did
    not hold (a category, a token, an item that cannot be scored) is passed over,
    with one warning for the whole call.
    """
    schema, items = encoder.schema, encoder.items
    name, format = source_name(source), known_format(format)
    names = () if schema.kind == "tokens" else (*schema.numeric, *schema.categorical)
    is_header = partial(_is_header, ids=schema.numeric) if schema.kind == "views" else bool
    format = format or ("vw" if schema.kind == "tokens" else None)
    hints = hints_for(names, is_header=is_header, encoding=encoding, format=format)
    with reading(source):
        parts = [feedback_sheet(source)] if is_feedback(source) else list(open_parts(source, hints))
        if schema.kind == "tokens":
            contexts, unknown = _from_vw(parts, encoder, format)
            sheet = unnamed_requests(contexts.matrix.shape[0])
        else:
            levels = [*schema.categorical.values(), items.astype(str)]
            sheet = joined([*without_totals(parts, levels)], name)
            sheet.require_rows()
            warn_of([note for note in sheet.notes if note.endswith(TOTALS)])
            is_stream = stream.VIEWS in schema.forms and not sheet.find(stream.VIEWS)
            read = _from_table if schema.kind == "table" and not is_stream else _from_views
            contexts, unknown = read(sheet, schema, items)
            if is_stream:
                contexts = _as_history(contexts, schema)
                sheet = unnamed_requests(contexts.matrix.shape[0])
        contexts = contexts._replace(sheet=sheet if schema.kind == "table" else None)
    _warn_of_unknown(name, unknown)
    if sides[0] is None and sides[1] is None:
        return contexts
    sheet = sheet if contexts.views is None else unnamed_requests(contexts.matrix.shape[0])
    return contexts._replace(offered=read_sides(sheet, *sides, encoder, encoding))


def unnamed_requests(n_rows: int) -> Sheet:
    """What stands for contexts that have no ids, so that all rows get the same candidates."""
    return Sheet("contexts", "array", (), n_rows, pa.chunked_array, row_counter("contexts"))


def read_sides(
    requests: Sheet, items: Any, candidates: Any, encoder: Encoder, encoding: str | None = None
) -> Offered:
    """The tables of items and of candidates, in the columns that the encoder reads."""

    def read_like(schema: Schema, sheet: Sheet, _: list[str]) -> FeatureTable:
        matrix, unknown, _histories = _features_like(sheet, schema)
        _warn_of_unknown(sheet.name, unknown)
        return FeatureTable(matrix, schema)

    schemas = encoder.side_schemas
    names = [name for schema in schemas for name, _ in schema.columns[:100]]
    tables = (
        joins.open_side(items, "items", names, encoding),
        joins.open_side(candidates, "candidates", names, encoding),
    )
    readers = (partial(read_like, schema) for schema in schemas)
    with reading("items" if candidates is None else "candidates"):
        return joins.read_offered(requests, *tables, encoder.keys, *readers)[0]


def _warn_of_unknown(name: str, unknown: Unknown) -> None:
    if found := [f"{where} {listing(names, 3)}" for where, names in unknown.items() if len(names)]:
        message = f"{name}: passed over what training never saw: {'; '.join(found)}"
        warn_of([message])


def _from_vw(
    texts: Sequence[Sheet | Text], encoder: Encoder, format: str | None
) -> tuple[Contexts, Unknown]:
    schema, items = encoder.schema, encoder.items
    mode = VW_MODES.get(format or "", "cb" if items.dtype.kind in "iu" else "cb_adf")
    examples = [each for batch, *_ in vw.parsed(texts, mode) for each in batch if not each.slot]
    lists, error = vw.feature_lists(examples), texts[0].error
    matrix, tokens = vw.token_matrix(lists, schema.numeric)
    if encoder.item_schema.kind == "tokens":
        offered, more = vw.offered_actions(lists["allowed"], encoder.item_schema, error)
        return Contexts(matrix, None, None, offered), {"features": tokens + more}
    allowed, ids = vw.allowed_matrix(lists["allowed"], items, error)
    if allowed is not None and (empty := np.diff(allowed.indptr) == 0).any():
        raise examples[empty.argmax()].line.error("the policy knows none of these items")
    return Contexts(matrix, allowed, None), {"features": tokens, "items": ids}


def _allowed(
    sheet: Sheet, schema: Schema, items: np.ndarray
) -> tuple[sparse.csr_array | None, Unknown]:
    taken = {key(name) for name in (*schema.numeric, *schema.categorical)}
    if (column := sheet.find(*(n for n in roles.NAMES["allowed"] if key(n) not in taken))) is None:
        return None, {}
    known = pd.Index(items.astype(str))
    lists = item_lists(sheet, column, known)
    matrix, listed = lists.matrix(items), lists.mention.ids.names
    sheet.refuse(np.diff(matrix.indptr) == 0, "holds no item that the policy knows", column)
    return matrix, {"allowed items": listed[lookup(known, listed) < 0]}


def _from_table(sheet: Sheet, schema: Schema, items: np.ndarray) -> tuple[Contexts, Unknown]:
    unnamed = schema.unnamed
    if unnamed and len(unnamed) == len(sheet.columns) and not sheet.find(*unnamed):
        sheet = sheet.renamed(unnamed)  # the policy was trained on this frame as an array
    allowed, unlisted = _allowed(sheet, schema, items)
    matrix, unknown, histories = _features_like(sheet, schema)
    clock = schema.clock and sheet.find(schema.clock, *roles.STREAM_NAMES["time"])
    time = cells.seconds(sheet, clock) if clock else None
    return Contexts(matrix, allowed, None, time=time, histories=histories), unlisted | unknown


def _blank(sheet: Sheet) -> Sheet:
    return replace(sheet, columns=("",), fetch=lambda _: pa.chunked_array([[""] * sheet.n_rows]))


def _rich_features(sheet: Sheet, schema: Schema) -> dict[str, Feature]:
    """Dates, sets and text. A table may lack them, as a new visitor lacks a history."""
    found: dict[str, Feature] = {}
    names = schema.named("date", "set", "history", "text")
    columns = _feature_columns(sheet, names)
    if absent := [name for name in names if name not in columns]:
        warn_of([f"{sheet.name}: there is no column {listing(absent)}; it counts as empty"])
    for name in names:
        leaf, column = columns.get(name, (_blank(sheet), ""))
        alone = replace(leaf, columns=(name,), fetch=lambda _, cells=leaf[column]: cells)  # type: ignore[misc]
        known = set(schema.categorical.get(name, ()))
        found |= features.rich(alone, name, schema.forms[name], schema.text_model, known)
    return found


def _features_like(sheet: Sheet, schema: Schema) -> tuple[HostMatrix, Unknown, dict[str, Any]]:
    """Also the histories. Implied columns are left at 0."""
    rich, unknown = _rich_features(sheet, schema), Unknown()
    found = {n: f.over(schema.categorical[n]) if isinstance(f, Bag) else f for n, f in rich.items()}
    plain = [name for name in (*schema.numeric, *schema.categorical) if name not in schema.forms]
    leaves = _feature_columns(sheet, plain)
    if schema.user and schema.user not in leaves:  # it may go by another of its usual names
        spelt = sheet.find(*roles.NAMES["user"])
        if spelt is not None:
            leaves[schema.user] = sheet, spelt
    for name, code in (("position", 0), (schema.user, -1)):  # the top slot; an unknown user
        if name in schema.categorical and name not in leaves:
            levels = pd.Index(schema.categorical[name])
            found[name] = Labels(np.full(sheet.n_rows, code, np.int32), levels)
    if missing := [name for name in plain if name not in leaves | found]:
        there = f"only {listing(sheet.columns)}" if len(sheet.columns) else "none"
        cause = f"the policy needs the column {listing(missing)}, but there is {there}"
        raise sheet.error(cause)
    for name, (leaf, column) in leaves.items():
        if name not in schema.categorical:
            found[name] = features.in_range(leaf, column, cells.numbers(leaf, column))
            continue
        given, levels = cells.labels(leaf[column]), pd.Index(schema.categorical[name])
        level = lookup(levels, given.names, apart=name == schema.user)
        codes = given.spread(level, levels.get_indexer([""])[0])
        found[name] = Labels(codes, levels)
        empty = ["(empty)"] if (codes[given.codes < 0] < 0).any() else []
        unknown[f"{name} ="] = [] if name == schema.user else [*given.names[level < 0], *empty]
    histories = {name: rich[name] for name in schema.named("history")}
    return features.to_matrix(found, schema, sheet.n_rows), unknown, histories


def _feature_columns(sheet: Sheet, names: list[str]) -> dict[str, tuple[Sheet, str]]:
    """The sheet and column that hold each feature, which may be part of a vector or an object."""
    wanted = set(names)
    # A column that is exactly one feature does not also stand in for a similar one.
    found = {
        name: (sheet, column)
        for name in names
        if (column := sheet.find(name)) is not None and (column == name or column not in wanted)
    }
    lacking = {key(name): name for name in names if name not in found}
    roots = {re.split(r"[.\[]", name)[0] for name in lacking.values()}
    for column in filter(None, map(sheet.find, roots - wanted)):
        parts = [*features.leaves(sheet, column)]
        for leaf in parts:
            if name := lacking.get(key(leaf.columns[0]), ""):
                found[name] = (leaf, leaf.columns[0])
        # A key that no row has is a gap, as it is where only some rows lack it.
        is_plain = [leaf.columns for leaf in parts] == [(column,)]
        if not is_plain or cells.labels(sheet[column]).names.isin(["{}", "[]"]).all():
            mark = "[.[]" if is_plain else r"\."
            keys = (n for n in lacking.values() if key(re.split(mark, n)[0]) == key(column))
            found = dict.fromkeys(keys, (_blank(sheet), "")) | found
    return found


def _is_header(row: list[str], ids: Sequence[str]) -> bool:
    """Whether the top row of a table of counts names the columns."""
    row = [re.sub(r"(?<=\d)\.0+$", "", cell) for cell in row]
    if pd.to_numeric(pd.Series(row).str.replace(",", "."), errors="coerce").isna().any():
        return True
    if len(set(row)) < len(row):
        return False
    n_ids = int(np.count_nonzero(lookup(ids, row) >= 0))
    return len(row) != len(ids) or n_ids == len(ids) or (_CLEAR <= len(row) < 2 * n_ids)


def _from_views(sheet: Sheet, schema: Schema, items: np.ndarray) -> tuple[Contexts, Unknown]:
    ids = list(schema.categorical.get(stream.VIEWS, schema.numeric))
    if sheet.format == HEADERLESS and len(sheet.columns) == len(ids):
        sheet = sheet.renamed(ids)
    elif set(ids) <= set(sheet.columns):
        _refuse_doubtful_header(sheet, ids)
    elif (parts := _stream_roles(sheet)) is not None:
        return _from_stream(sheet, parts, np.array(ids), takes_new=bool(schema.forms))
    else:
        sheet = sheet.renamed(_without_prefix(sheet, ids))
    columns = []
    for name in ids:
        counts = features.finite(sheet, name, cells.numbers(sheet, name))
        sheet.refuse((counts < 0) | (counts != counts.round()), "is not a count of views", name)
        columns.append((np.flatnonzero(counts).astype(np.int32), counts[counts != 0]))
    rows, values = (np.concatenate(part) for part in zip(*columns, strict=True))
    bounds = np.cumsum([0, *(len(row) for row, _ in columns)], dtype=np.int32)
    matrix = sparse.csc_array((values, rows, bounds), shape=(sheet.n_rows, len(ids))).tocsr()
    allowed, unknown = _allowed(sheet, schema, items)
    return Contexts(matrix, allowed, None), unknown


def _refuse_doubtful_header(sheet: Sheet, ids: list[str]) -> None:
    small = len(sheet.columns) == len(ids) < _CLEAR and set(ids) <= set("0123456789")
    if small and "SV" in sheet.format and list(sheet.columns) != ids:
        raise sheet.error(
            f"the top row could be item ids or counts; begin with the header {','.join(ids)}"
        )


def _without_prefix(sheet: Sheet, ids: list[str]) -> list[str]:
    """The columns' names as the ids are spelt, also where `3` is `item_3`."""
    names = [
        c if is_unnamed(c) else re.sub(r"^[A-Za-z_ ]+(?=\d+$)|\.0+$", "", c) for c in sheet.columns
    ]
    for found in (sheet.columns, names, [*map(key, sheet.columns)]):
        place = lookup(found, ids if found in (sheet.columns, names) else [*map(key, ids)])
        if place.min() >= 0 and len(set(place)) == len(ids):
            renamed = dict(zip(place.tolist(), ids, strict=True))
            return [renamed.get(j, column) for j, column in enumerate(sheet.columns)]
    missing = pd.Index(ids).difference(sheet.columns, sort=False)
    raise sheet.error(
        f"needs a column of view counts for each of {len(ids):,} items (none for "
        f"{listing(list(missing), 3)}), or the columns user and view of a stream"
    )


def _stream_roles(sheet: Sheet) -> Roles | None:
    """The parts of a log's stream, or of a plain list of views: a user and an item to a row."""
    parts = stream.stream_roles(sheet, ReadOptions())
    if parts is None:
        parts = roles.assign(sheet, ReadOptions(), stream=True)
        if "view" not in parts and "reward" in parts:
            return None
        viewed = parts.get("view") or parts.get("action")
        parts = {p: parts[p] for p in ("user", "time") if p in parts}
        parts |= {"view": viewed} if viewed else {}
    return parts if "user" in parts and ("view" in parts or "action" in parts) else None


def _as_history(counts: Contexts, schema: Schema) -> Contexts:
    """For a policy that was learnt from a stream beside a table of items."""
    ids = schema.categorical[stream.VIEWS]
    seen = counts.histories.get(stream.VIEWS) or Bag(counts.matrix, pd.Index(ids), "history")
    matrix = features.to_matrix({stream.VIEWS: seen.over(ids)}, schema, seen.matrix.shape[0])
    return Contexts(matrix, counts.allowed, None, histories={stream.VIEWS: seen})


def _from_stream(
    sheet: Sheet, parts: Roles, ids: np.ndarray, takes_new: bool
) -> tuple[Contexts, Unknown]:
    history = stream.read_history(sheet, parts, stream.view_mask(sheet, parts))
    ids = history.viewed.ids.names.to_numpy(str) if takes_new else ids
    item = history.viewed.among(ids)
    user, item = history.user[history.view_rows][item >= 0], item[item >= 0]
    bounds = np.searchsorted(user, np.arange(history.user.max() + 2))
    views = Views(user, item, bounds[:-1], bounds[1:])
    unknown = history.viewed.ids.names[lookup(ids, history.viewed.ids.names) < 0]
    seen = Bag(views.counts(len(ids)), pd.Index(ids), "history")
    found = Contexts(seen.matrix, None, views, histories={stream.VIEWS: seen} if takes_new else {})
    return found, {"views of": unknown}
