"""The catalogue, and the columns that hold a list per row: allowed items and `ps-a`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from dualjax.base.errors import InputError
from dualjax.data.log import MAX_ITEMS
from dualjax.data.names import lookup
from dualjax.io import cells
from dualjax.io.cells import Labels
from dualjax.io.sheet import Sheet, short_message, show

MAX_ALLOWED = 200_000_000  # allowed items, summed over all rows
_INTEGER = r"0|-?[1-9][0-9]{0,17}"  # survives int() and str() unchanged, and fits in 64 bits
_LABELS_HINT = "if the ids are labels, pass item_labels=True"


class Mention(NamedTuple):
    """Item ids as they occur in one column."""

    sheet: Sheet
    ids: Labels
    rows: np.ndarray | None = None  # the row of each id, where rows hold several

    def refuse(self, bad_name: np.ndarray, cause: str) -> None:
        bad = self.ids.spread(bad_name, False)
        if bad.any():
            at = int(bad.argmax())
            name = show(self.ids.names[self.ids.codes[at]])
            row = at if self.rows is None else int(self.rows[at])
            raise self.sheet.error(f"item id {name} {cause}", row)

    def among(self, items: np.ndarray) -> np.ndarray:
        """The position of each id in `items`, or -1."""
        known = lookup(items.astype(str), self.ids.names)
        return self.ids.spread(known.astype(np.int32), -1)


def mention(sheet: Sheet, column: str) -> Mention:
    return Mention(sheet, cells.required_labels(sheet, column))


def elsewhere(sheet: Sheet, names: tuple[str, ...]) -> list[Mention]:
    """Ids that are in no row of this sheet, perhaps, but belong in its catalogue."""
    return [Mention(sheet, Labels(np.zeros(0, int), pd.Index(names, dtype=str)))] if names else []


def integers(names: pd.Index) -> np.ndarray | None:
    """The ids as integers, if writing those gives the same ids back."""
    if not np.all(names.str.fullmatch(_INTEGER)):
        return None
    return np.asarray(pa.array(names, pa.large_string()).cast(pa.int64()))


def all_names(mentions: list[Mention]) -> pd.Index:
    names = mentions[0].ids.names
    for more in (found.ids.names for found in mentions[1:]):
        names = names.append(more[lookup(names, more) < 0])
    return names


def positions(mentions: list[Mention], n_items: int | None, at_least: int = 1) -> np.ndarray:
    """Items 0 to n - 1, for ids that are positions."""
    limit = n_items or MAX_ITEMS
    hint = "" if n_items else f"; {_LABELS_HINT}"
    for found in mentions:
        names = found.ids.names
        values = np.asarray(names.where(names.str.fullmatch(_INTEGER), "-1").astype(np.int64))
        found.refuse((values < 0) | (values >= limit), f"is outside 0 to {limit - 1:,}{hint}")
        at_least = max(at_least, values.max(initial=0) + 1)
    return np.arange(n_items or at_least)


def check_catalogue(names: pd.Index, error: Callable[[str], InputError]) -> None:
    if len(names) > MAX_ITEMS:
        raise error(f"{len(names):,} items exceed the limit of {MAX_ITEMS:,}")
    # NumPy gives every id the room of the longest.
    if (longest := np.max(names.str.len())) * len(names) > 250_000_000:
        raise error(f"ids of up to {longest:,} characters are too long for {len(names):,} items")


def catalogue(mentions: list[Mention], item_labels: bool) -> np.ndarray:
    """The ids that occur, in order: integers if they all are, or else strings."""
    names = all_names(mentions)
    check_catalogue(names, mentions[0].sheet.error)
    values = integers(names)
    if values is None:
        return np.sort(names.to_numpy(str))
    items = np.sort(values)
    if not item_labels and _ends_in_outlier(items):
        cause = f"is far above all the others (at most {items[-2]:,}); {_LABELS_HINT}"
        for found in mentions:
            found.refuse(found.ids.names == str(items[-1]), cause)
    return items


def describe(items: np.ndarray, mentions: list[Mention]) -> list[str]:
    if unseen := len(items) - len(names := all_names(mentions)):
        return [f"items: 0 to {len(items) - 1:,}, {unseen:,} of them not in the log"]
    return [f"items: the {len(items):,} ids in the log", *cells.near_twins("items", names)]


def _ends_in_outlier(items: np.ndarray) -> bool:
    """Whether one huge id stands among small ones, as a damaged cell or a placeholder would."""
    return len(items) > 1 and items[-2] < MAX_ITEMS <= items[-1] and items[-1] > 100 * items[-2]


class Lists(NamedTuple):
    """A list of items for each row, each distinct list stored once."""

    codes: np.ndarray  # [rows] which list the row has
    lengths: np.ndarray  # [lists]
    mention: Mention  # the lists' ids, end to end

    def matrix(self, items: np.ndarray, rows: Any = slice(None)) -> sparse.csr_array:
        """[rows, items] bool. Ids that are not among `items` are passed over."""
        if self.lengths[self.codes[rows]].sum() > MAX_ALLOWED:
            cause = f"the allowed items of all rows exceed the limit of {MAX_ALLOWED:,}"
            raise self.mention.sheet.error(cause)
        return self.distinct(items)[self.codes[rows]]

    def distinct(self, items: np.ndarray) -> sparse.csr_array:
        """[lists, items] bool."""
        column = self.mention.among(items)
        row = np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths)
        known = column >= 0
        shape = len(self.lengths), len(items)
        return sparse.csr_array((known[known], (row[known], column[known])), shape)


def item_lists(sheet: Sheet, column: str, known: pd.Index) -> Lists:
    """Real lists, or text such as `a b`, `a|b`, `a;b`, `a,b` and `["a", "b"]`."""
    values = sheet[column]
    if cells.is_list(values):
        codes, (lengths, entries) = np.arange(sheet.n_rows), cells.unnest(values)
    else:
        codes, texts = cells.labels(values)
        lengths, entries = cells.unnest(_split(texts, known))
        entries = pc.utf8_trim(entries, " \t\r\n'\"")
    sheet.refuse(np.append(lengths, 0)[codes] == 0, f"{show(column)} lists no item")
    first_row = np.unique(codes, return_index=True)[1]
    ids = cells.whole(cells.labels(entries))
    return Lists(codes, lengths, Mention(sheet, ids, np.repeat(first_row, lengths)))


def _split(texts: pd.Index, known: pd.Index) -> pa.Array:
    """Splits at one separator for the whole column, and never inside a `known` id."""
    is_known = lookup(known, texts, apart=False) >= 0
    inner = texts.where(is_known, texts.str.replace(r"^[\[({]|[\])}]$", "", regex=True))
    several = inner[lookup(known, inner, apart=False) < 0]
    array = pc.utf8_trim_whitespace(pa.array(inner, pa.large_string()))
    for mark in "|;,":
        if np.any(several.str.contains(mark, regex=False)):
            return pc.split_pattern(array, mark)
    if np.any(known.str.contains(r"\s")):
        return pc.split_pattern(array, "\0")  # ids with spaces, and no separator: one to a row
    return pc.utf8_split_whitespace(array)


class Distributions(NamedTuple):
    """The logger's probabilities of all items, each distinct vector stored once."""

    codes: np.ndarray  # [rows]
    matrix: sparse.csr_array  # [vectors, items]


def distributions(sheet: Sheet, column: str) -> Distributions | str:
    """RecoGym's `ps-a`, or the reason why it is of no use."""
    values = sheet[column]
    if cells.is_list(values):
        codes, lists = np.arange(sheet.n_rows), values
    else:
        codes, texts = cells.labels(values)
        if np.any(texts.str.contains("...", regex=False)):
            return "NumPy shortened it with ... when it was saved"
        text = texts.str.replace(r"^array|dtype=\w+|[\[\](),]", " ", regex=True).str.strip()
        lists = pc.utf8_split_whitespace(pa.array(text.where(text != ""), pa.large_string()))
    lengths, entries = cells.unnest(lists)
    per_row = np.append(lengths, 0)[codes]
    if not per_row.all():
        return "some rows lack it" if per_row.any() else "empty"
    width = int(per_row[0])
    cause = f"{show(column)} does not hold {width} numbers, as the first did"
    sheet.refuse(per_row != width, cause)
    try:
        flat = entries.cast(pa.float32(), safe=False).to_numpy()
    except pa.ArrowException as error:
        bad = pd.to_numeric(entries.to_pandas().astype(str), errors="coerce").isna().to_numpy()
        row = int(np.argmax(codes == bad.argmax() // width))
        cause = f"{show(column)} is not a list of numbers ({short_message(error)})"
        raise sheet.error(cause, row) from None
    return Distributions(codes, sparse.csr_array(flat.reshape(-1, width)))


def same_rows(matrix: sparse.csr_array) -> np.ndarray:
    """[rows] a code that rows share only if they are equal, from two random projections."""
    mixed = matrix @ np.random.default_rng(0).random((matrix.shape[1], 2))
    return pd.factorize(mixed[:, 0] + 1j * mixed[:, 1], use_na_sentinel=False)[0]
