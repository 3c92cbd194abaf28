"""Columns of a table as a context matrix, for training and for serving."""

import ast
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from dualjax.data.arrays import HostMatrix
from dualjax.data.catalogue import FeatureTable
from dualjax.data.schema import Schema
from dualjax.io import cells, items
from dualjax.io.cells import Labels
from dualjax.io.containers.columnar import plain
from dualjax.io.roles import NAMES
from dualjax.io.sheet import Sheet, is_unnamed, key, listing, show

MAX_LEVELS = 100_000
MAX_CELLS = 2_000_000_000  # rows x feature columns, a categorical column counting once
LIKE_AN_ID = "too many different values, like an id"
_DENSE_WIDTH = 64
_ID = re.compile(r"(?i:(^|[\s_.-])(id|uuid|guid)|^(index|row|level_0))$|[a-z](Id|ID)$")
_ID_KEYS = {"sessionid", "eventid", "requestid", "impressionid", "rowid", "orderid"}
_TIME = re.compile(r"(^|[\s_.-])(time|date|ts|at)$|timestamp|datetime", re.IGNORECASE)
_MONTH = r"(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_DATE = (
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|"
    rf"\d\d?[ -]{_MONTH}[ -]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})([ T,].*)?|\d\d?:\d\d:\d\d.*"
)
_OUTCOMES = {key(name) for part in ("action", "reward", "propensity") for name in NAMES[part]}

Feature = np.ndarray | Labels  # [rows] float32, or a category with its levels in order


def leaves(sheet: Sheet, column: str, is_name: bool = False) -> Iterator[Sheet]:
    """The column as a sheet of its own; or, if it holds objects or vectors, each of their parts."""
    return _leaves(sheet, column, sheet[column] if is_name else _unprinted(sheet[column]))


def _leaves(sheet: Sheet, name: str, values: pa.ChunkedArray) -> Iterator[Sheet]:
    if pa.types.is_struct(values.type):
        for field, part in zip(values.type, values.flatten(), strict=True):
            yield from _leaves(sheet, f"{name}.{field.name}", plain(part))
    elif (
        cells.is_list(values)
        and len(lengths := np.unique(cells.unnest(values.drop_null())[0])) == 1
    ):
        for j in range(lengths[0]):
            yield from _leaves(sheet, f"{name}[{j}]", plain(pc.list_element(values, j)))
    else:
        yield replace(sheet, columns=(name,), fetch=lambda _: values)


def _unprinted(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Vectors or objects again, where JSON or `to_csv` has made text of them."""
    if not cells.is_text(values):
        return values
    if not pc.any(pc.match_substring_regex(values[:100], r"^[\[{]")).as_py():
        return values
    codes, texts = cells.labels(values)
    if np.all(texts.str.fullmatch(r"\[([-+\d.e,\s]|nan|None|null|np\.float\d\d\(|\))*\]")):
        words = texts.str.replace(r"[\[\],)]|np\.float\d\d\(", " ", regex=True).str.strip()
        parsed = pc.utf8_split_whitespace(pa.array(words, pa.large_string()))
    else:
        try:
            parsed = pa.array(
                [json.loads(t) if t[:2] == '{"' else ast.literal_eval(t) for t in texts]
            )
        except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError):
            return values
    return pa.chunked_array([parsed.take(pa.array(codes, mask=codes < 0))])


def choose(
    sheet: Sheet, columns: list[str], asked: Collection[str], categorical: Collection[str]
) -> tuple[dict[str, Feature], dict[str, list[str]]]:
    """The features among `columns`, and the rest by reason. Those `asked` for are always taken."""
    if sheet.n_rows * len(columns) > MAX_CELLS:
        raise sheet.error(f"rows x feature columns exceed the limit of {MAX_CELLS:,}")
    features: dict[str, Feature] = {}
    left: dict[str, list[str]] = {}
    for column in columns:
        if column not in asked and (reason := suspect_name(column)):
            left.setdefault(reason, []).append(column)
            continue
        for leaf in leaves(sheet, column, column in categorical):
            found = _feature(leaf, column in asked, column in categorical)
            if isinstance(found, str):
                left.setdefault(found, []).append(leaf.columns[0])
            else:
                features[leaf.columns[0]] = found
    return features, left


def suspect_name(name: str) -> str | None:
    """Why a column of this name is no feature, if it is none."""
    if is_unnamed(name):
        return "unnamed index"
    if _ID.search(name) or key(name) in {*_ID_KEYS, *map(key, NAMES["user"])}:
        return "id"
    return "not known before the recommendation" if key(name) in _OUTCOMES else None


def _feature(leaf: Sheet, asked: bool, categorical: bool) -> Feature | str:
    """The one column of `leaf` as a feature, or the reason why it is none."""
    name = leaf.columns[0]
    values = leaf[name]
    if not asked:
        if reason := suspect_name(name):
            return reason
        if pa.types.is_nested(values.type):
            return "lists of different lengths, or maps"
        if pa.types.is_temporal(values.type) or _looks_like_dates(values):
            return "timestamp"
    if not categorical and not pa.types.is_dictionary(values.type):
        numbers, other = cells.try_numbers(leaf, name)
        present = np.count_nonzero(~np.isnan(numbers))
        if not asked and not present and not other.any():
            return "empty"
        if not asked and present and _is_clock(name, numbers):
            return "timestamp"
        if present >= other.sum():
            cause = "is not a number like the rest; if they are names, list it in categorical="
            leaf.refuse(other, cause, name)
            return in_range(leaf, name, numbers)
    found = category(leaf, name)
    n_levels = len(found.names)
    if not asked and n_levels > min(MAX_LEVELS, max(0.9 * leaf.n_rows, 15)):
        return LIKE_AN_ID
    if n_levels > MAX_LEVELS:
        raise leaf.error(f"{show(name)} has {n_levels:,} categories; the limit is {MAX_LEVELS:,}")
    return found


def _looks_like_dates(values: pa.ChunkedArray) -> bool:
    if not cells.is_text(values):
        return False
    names = cells.labels(values[:100]).names
    return len(names) > 0 and bool(np.all(names.str.fullmatch(_DATE)))


def _is_clock(name: str, numbers: np.ndarray) -> bool:
    """`created_at` in seconds since 1970 is a timestamp, and `dwell_time` is not."""
    if key(name) in ("time", "timestamp", "ts", "date", "datetime"):
        return True
    return _TIME.search(name) is not None and bool(np.nanmin(numbers) > 1e7)


def finite(sheet: Sheet, column: str, numbers: np.ndarray) -> np.ndarray:
    sheet.refuse(np.isnan(numbers), f"{show(column)} is missing or NaN")
    return in_range(sheet, column, numbers)


def in_range(sheet: Sheet, column: str, numbers: np.ndarray) -> np.ndarray:
    """As float32. A gap stays NaN."""
    with np.errstate(over="ignore"):
        values = numbers.astype(np.float32)
    sheet.refuse(np.isinf(values), "is infinite or too large", column)
    return values


def category(sheet: Sheet, column: str) -> Labels:
    """The column with its levels sorted. An empty cell is a level of its own, named ""."""
    codes, names = cells.whole(cells.labels(sheet[column]))
    values = items.integers(names)
    order = cells.composed(names).argsort() if values is None else values.argsort()
    codes = Labels(codes, names).spread(order.argsort().astype(np.int32), len(order))
    names = names[order]
    return Labels(codes, names.append(pd.Index([""])) if (codes == len(order)).any() else names)


def described(features: dict[str, Feature], n_rows: int) -> FeatureTable:
    """The features as a matrix, with the meaning of its columns."""
    levels = {name: tuple(f.names) for name, f in features.items() if isinstance(f, Labels)}
    schema = Schema("table", tuple(name for name in features if name not in levels), levels)
    return FeatureTable(to_matrix(features, schema, n_rows), schema)


def describe(schema: Schema) -> list[str]:
    levels = [f"{name} ({len(found):,})" for name, found in schema.categorical.items()]
    notes = [f"numeric features: {listing(schema.numeric)}"] if schema.numeric else []
    notes += [f"categorical features (levels): {listing(levels)}"] if levels else []
    return notes or ["no features: every row has the same context"]


def left_out(left: dict[str, list[str]]) -> list[str]:
    return [f"left out ({why}): {listing(names)}" for why, names in left.items()]


def to_matrix(features: dict[str, Feature], schema: Schema, n_rows: int) -> HostMatrix:
    """[rows, schema.width] numbers, then one-hot levels; a code of -1 sets no level."""
    numbers = [features[name] for name in schema.numeric]
    codes = [features[name][0] for name in schema.categorical]
    starts = np.cumsum([len(numbers), *map(len, schema.categorical.values())])
    dense = schema.width <= max(_DENSE_WIDTH, 2 * len(features))
    values = np.zeros((n_rows, schema.width if dense else len(features)), np.float32)
    for low in range(0, n_rows, 8192):  # in blocks, as whole columns would thrash the cache
        for j, column in enumerate(numbers):
            values[low : low + 8192, j] = column[low : low + 8192]
    if dense:
        for start, code in zip(starts, codes, strict=False):
            rows = np.flatnonzero(code >= 0)
            values[rows, start + code[rows]] = 1
        return values
    index = np.tile(np.arange(len(features), dtype=np.int32), (n_rows, 1))
    for j, (start, code) in enumerate(zip(starts, codes, strict=False), len(numbers)):
        values[:, j], index[:, j] = code >= 0, start + np.maximum(code, 0)
    bounds = np.arange(n_rows + 1, dtype=np.int32) * len(features)
    matrix = sparse.csr_array((values.ravel(), index.ravel(), bounds), (n_rows, schema.width))
    matrix.eliminate_zeros()
    return matrix
