"""Cells as numbers, labels, times and lists, however they were typed."""

import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from dualjax.base.errors import listing
from dualjax.data.names import composed, plain
from dualjax.data.times import as_seconds
from dualjax.io.sheet import Sheet, show

_MISSING = ["", "na", "n/a", "nan", "null", "none", "<na>", "#n/a", "-", "?", r"\n"]
_TRUTH = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_SHORT_TRUTH = {"y": 1.0, "n": 0.0, "t": 1.0, "f": 0.0}  # as a feature, these may be sizes or sexes
ANY_TRUTH = _TRUTH | _SHORT_TRUTH
_AS_ASCII = {0x2212: "-", 0xA0: " ", 0x202F: " "} | {j + 0xFEE0: chr(j) for j in range(0x21, 0x7F)}
_CURRENCY = r"[$€£¥₹]|\b(?:usd|eur|gbp|chf|jpy)\b"
_EITHER = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # 1,234 may be a little over one, or over a thousand
_NUMBER = r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)"
# The apostrophe that keeps a spreadsheet from running a cell as a formula.
_GUARD = r"^'[\s\pZ']*([-+=@])|^'[\t\r]\s*"
_WRITTEN = {  # numbers by their decimal mark, with or without groups of thousands
    ".": r"[-+]?([1-9]\d{0,2}([, ']\d{3})+(\.\d*)?|\d*\.\d+(e[-+]?\d+)?)",
    ",": r"[-+]?([1-9]\d{0,2}([. ']\d{3})+(,\d*)?|\d*,\d+(e[-+]?\d+)?)",
}


class Labels(NamedTuple):
    """A column of names, each distinct one stored once."""

    codes: np.ndarray  # [rows] index into `names`, or -1 where the cell is empty
    names: pd.Index  # of strings, in order of first appearance

    def spread(self, per_name: np.ndarray, empty: float) -> np.ndarray:
        """[rows] a value for each name, put in the rows that hold that name."""
        return np.append(per_name, np.array(empty, per_name.dtype))[self.codes]


def is_text(cells: pa.ChunkedArray) -> bool:
    return cells.type in (pa.string(), pa.large_string())


def is_number(cells: pa.ChunkedArray) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(test(cells.type) for test in tests)


def labels(cells: pa.ChunkedArray) -> Labels:
    """The cells as written, but `bare`. Only an empty one is missing: `NA` is a name."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if pa.types.is_nested(cells.type) or pa.types.is_interval(cells.type):
        cells = pa.chunked_array([[str(cell or "") for cell in cells.to_pylist()]], pa.string())
    if cells.type in (pa.null(), pa.float16()):
        cells = cells.cast(pa.float32())
    encoded = pc.dictionary_encode(cells).combine_chunks()
    distinct, codes = encoded.dictionary, np.array(encoded.indices.fill_null(-1))
    if pa.types.is_integer(cells.type):
        return Labels(codes, pd.Index(distinct.cast(pa.large_string()).to_pandas(), dtype=str))
    if not is_text(cells):
        distinct = pa.array([_spell(value) for value in distinct.to_pylist()], pa.large_string())
    text = pd.Index(bare(written := distinct.cast(pa.large_string())).to_pandas(), dtype=str)
    spelling = composed(text)
    if is_text(cells) and pa.array(spelling).equals(written) and not (text == "").any():
        return Labels(codes, spelling)
    merged = pd.factorize(spelling.where(text != ""))[0]
    names = text[(merged >= 0) & ~pd.Index(merged).duplicated()]
    return Labels(np.append(merged, -1).astype(np.int32)[codes], names)


def bare(text: pa.Array) -> pa.Array:
    """Without what a file adds to a value, so that every kind of file gives the same."""
    text = pc.utf8_trim_whitespace(text)
    if not pc.any(pc.starts_with(text, "'")).as_py():
        return text
    return pc.replace_substring_regex(text, _GUARD, r"\1")


def names_in(sheet: Sheet, column: str) -> Labels:
    """Ids or levels. What several files spell differently gets the spelling of the first."""
    found = whole(labels(sheet[column]))
    if sheet.file is None or (keys := plain(found.names)).is_unique:
        return found
    group, n_names = pd.factorize(keys)[0], len(keys)
    is_twin = found.spread(keys.duplicated(keep=False), False)
    if is_twin.sum() < 10 and n_names - group.max() <= 2:  # one rare pair shows no habit
        return found
    uses = pd.unique(sheet.file[is_twin].astype(np.int64) * n_names + found.codes[is_twin])
    file, name = np.divmod(uses, n_names)
    in_one_file = group[name][pd.Index(file * n_names + group[name]).duplicated()]
    merged = pd.factorize(np.where(np.isin(group, in_one_file), -1 - np.arange(n_names), group))[0]
    names = found.names[~pd.Index(merged).duplicated()]
    return Labels(found.spread(merged.astype(np.int32), -1), names)


def near_twins(what: str, names: Iterable[str]) -> list[str]:
    """A note on the names of one table that differ only in spelling, as real codes may."""
    some = pd.Index([*islice(names, 20_000)], dtype=str)
    twins = some[plain(some).duplicated(keep=False)].tolist()
    return [f"{what}: these are spelt nearly alike, and stay apart: {listing(twins)}"] * bool(twins)


def _spell(value: object) -> str:
    if isinstance(value, float):  # pandas turns a column of integers with gaps into floats
        return "" if np.isnan(value) else str(int(value) if value.is_integer() else value)
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def whole(found: Labels) -> Labels:
    """`7.0` as `7` if all names are like it, as when pandas saves integers that have gaps."""
    first_then_all = found.names[:1], found.names  # the first alone usually settles it
    if not all(np.all(some.str.fullmatch(r"-?\d+[.,]0")) for some in first_then_all):
        return found
    merged, names = pd.factorize(found.names.str[:-2])
    return Labels(found.spread(merged.astype(np.int32), -1), names)


def required_labels(sheet: Sheet, column: str) -> Labels:
    found = names_in(sheet, column)
    sheet.refuse(found.codes < 0, f"{show(column)} is empty")
    return found


def decimal_mark(text: pd.Series) -> str:
    """The mark that these cells prove to be their decimal one, or "" if they prove none or both."""
    clear = text[~text.str.fullmatch(_EITHER)]
    point, comma = (clear.str.fullmatch(_WRITTEN[mark], case=False) for mark in ".,")
    found = {".": (point & ~comma).any(), ",": (comma & ~point).any()}
    return "" if found["."] == found[","] else max(found, key=lambda mark: found[mark])


def are_numbers(names: pd.Index) -> bool:
    """Whether each is written as a number, or is missing."""
    return bool(like_numbers(filled(names)).all())


def like_numbers(names: pd.Index) -> np.ndarray:
    """[names] whether it is a number, an amount or a percentage in some locale."""
    text = _simplified(names).str.replace(f"{_CURRENCY}|%$", "", regex=True).str.strip()
    return text.str.fullmatch(f"({'|'.join([_NUMBER, *_WRITTEN.values()])})").to_numpy(bool)


def _simplified(names: pd.Index) -> pd.Series:
    """In lower case, with plain digits, signs and spaces."""
    text = pd.Series(names)
    is_odd = text.str.contains("[^ -~]").to_numpy(bool)
    text[is_odd] = text[is_odd].str.translate(_AS_ASCII)
    return text.str.lower()


def filled(names: pd.Index) -> pd.Index:
    """Without the ways to write that a value is missing."""
    return names[~names.str.strip().str.lower().isin(_MISSING)]


def try_numbers(
    sheet: Sheet, column: str, truth: dict[str, float] = _TRUTH
) -> tuple[np.ndarray, np.ndarray]:
    """[rows] the numbers, NaN where there is none; and whether the cell holds something else."""
    cells = sheet[column]
    if is_number(cells) or (is_text(cells) and sheet.decimal != ","):
        try:
            cells[:100].cast(pa.float64(), safe=False)  # failing on a whole column is slow
            return cells.cast(pa.float64(), safe=False).to_numpy(), np.zeros(len(cells), bool)
        except pa.ArrowException:
            pass  # not plain numbers: look at each distinct spelling
    found = labels(cells)
    text = _simplified(found.names)
    missing = text.isin(_MISSING).to_numpy()
    truth = truth | {"0": 0.0, "1": 1.0, "0.0": 0.0, "1.0": 1.0}  # files may differ in this
    if (text.isin(list(truth)) | missing).all():
        values = text.map(truth).to_numpy(float)
        return found.spread(values, np.nan), np.zeros(len(cells), bool)
    if text.str.extract(f"({_CURRENCY})")[0].nunique() == 1:  # amounts in two are not comparable
        amounts = text.str.replace(rf" ?({_CURRENCY}) ?", "", regex=True)
        text = text.where(text.str.fullmatch(r"\D+"), amounts)
    text = text.str.replace(r"^\((\d+[.,]\d\d)\)$", r"-\1", regex=True)  # an accountant's minus
    percent = text.str.endswith("%").to_numpy()
    text = text.str.removesuffix("%").str.strip()
    mark = decimal_mark(text)
    if not mark:
        # A comma is decimal where the rest of the file says so. A lone 1.234 is then in doubt.
        doubtful_mark = "." if sheet.decimal == "," else ","
        doubt = text.str.fullmatch(_EITHER) & text.str.contains(doubtful_mark, regex=False)
        cause = "could have a decimal mark or a thousands separator; save it without separators"
        whole_file = replace(sheet, origin=None)  # its habit, and not a fault of some rows
        whole_file.refuse(found.spread(doubt.to_numpy(), False), cause, column)
        mark = sheet.decimal or "."
    plain = text.str.replace("[, ']" if mark == "." else "[. ']", "", regex=True)
    text = text.mask(text.str.fullmatch(_WRITTEN[mark]), plain.str.replace(",", "."))
    good = text.str.fullmatch(_NUMBER.replace(r"\d", "[0-9]")).to_numpy()
    values = pa.array(text.where(good), from_pandas=True).cast(pa.float64())
    scaled = np.asarray(values, float) / np.where(percent, 100, 1)
    return found.spread(scaled, np.nan), found.spread(~good & ~missing, False)


def numbers(sheet: Sheet, column: str) -> np.ndarray:
    """[rows] float64, NaN where the cell is empty."""
    values, other = try_numbers(sheet, column, ANY_TRUTH)
    sheet.refuse(other, "is not a number", column)
    return values


def times(sheet: Sheet, column: str) -> np.ndarray:
    """[rows] numbers, or datetime64."""
    cells = sheet[column]
    if is_text(cells):
        with suppress(pa.ArrowException):
            cells = cells.cast(pa.timestamp("us"))
    is_moment = pa.types.is_temporal(cells.type) and not pa.types.is_interval(cells.type)
    if is_moment or pa.types.is_integer(cells.type):
        sheet.refuse(cells.is_null().to_numpy(), f"{show(column)} is empty")
        ordered = pc.rank(cells, tiebreaker="dense") if pa.types.is_time(cells.type) else cells
        return ordered.to_numpy()
    values, other = try_numbers(sheet, column)
    if other.sum() > np.count_nonzero(~np.isnan(values)):
        codes, names = labels(cells)
        values = np.append(_dates(sheet, column, names), np.datetime64("NaT"))[codes]
    cause = "is not a time like the rest; mend it, or ignore= the column to keep the rows' order"
    sheet.refuse(~np.isfinite(values), cause, column)
    return values


def seconds(sheet: Sheet, column: str) -> np.ndarray:
    """[rows] since 1970; NaN where the cell is empty."""
    cells = sheet[column]
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        return as_seconds(cells.cast(pa.timestamp("us"), safe=False).to_numpy())
    values, other = try_numbers(sheet, column)
    if other.sum() <= np.count_nonzero(~np.isnan(values)):
        sheet.refuse(other, "is not a date like the rest", column)
        return as_seconds(values)
    found = labels(sheet.take(rows := np.flatnonzero(other))[column])
    values[:] = np.nan
    values[rows] = as_seconds(_dates(sheet, column, found.names, order_will_do=False))[found.codes]
    sheet.refuse(other & np.isnan(values), "is not a date like the rest", column)
    return values


def _dates(sheet: Sheet, column: str, names: pd.Index, order_will_do: bool = True) -> np.ndarray:
    """Written dates, NaT for what is none. 01/02/2024 is read both ways."""
    text = names.to_series().str.strip().str.replace(r" ?(UTC|GMT)$", "", regex=True)

    def read(form: str) -> pd.Series:
        return pd.to_datetime(text, format=form, utc=True, errors="coerce")

    readings = [read("ISO8601")]
    if pd.isna(readings[0].iloc[0]):
        with warnings.catch_warnings(action="ignore"):  # that a date can only be read one way
            forms = {guess_datetime_format(text.iloc[0], dayfirst=f) for f in (True, False)}
        readings += map(read, sorted(filter(None, forms)))
    whole = [r.rank() if order_will_do else r for r in readings if r.notna().all()]
    if len(whole) > 1 and not whole[0].equals(whole[1]):
        raise sheet.error(
            f"dates like {show(names[0])} in {show(column)} could have the day or the month first; "
            "write them as 2024-01-31"
        )
    # Of two readings in one order, a log is of the days in one month, not of one day in each.
    best = max(readings, key=lambda r: (r.count(), r.min() - r.max() if r.count() else 0))
    return best.dt.tz_localize(None).to_numpy()


def is_list(cells: pa.ChunkedArray) -> bool:
    tests = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(test(cells.type) for test in tests)


def unnest(lists: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, pa.ChunkedArray]:
    """The length of each list, and all their entries end to end."""
    entries = pc.list_flatten(lists)
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return lengths, entries if isinstance(entries, pa.ChunkedArray) else pa.chunked_array([entries])
