"""The row of totals that ends a spreadsheet, which is neither a visitor nor an event."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from dualjax.base.errors import InputError
from dualjax.data.names import lookup
from dualjax.io import cells
from dualjax.io.sheet import Sheet, Text, is_unnamed

TOTALS = "left out, as a row of totals"
_LABEL = re.compile(
    r"((grand |sub-?)?totals?|sum|average|totale|totaal|summe|gesamt(ergebnis|summe)?|"
    r"total (general|général)|итого|合计|总计|合計|総計|합계)( \(.*\))?"
)


def is_total(cell: object) -> bool:
    """Whether a cell reads like the label of a spreadsheet's last row."""
    return _LABEL.fullmatch(str(cell).strip(" :*").lower()) is not None


def without_totals(
    parts: Iterable[Sheet | Text], known: Sequence[Iterable[str]] = ()
) -> Iterator[Sheet | Text]:
    """`known` are a policy's levels, which are no such label. Nor is one that recurs."""
    for part in parts:
        with suppress(InputError):  # whatever it is, the reader will say it better
            # Parquet is read a column at a time, and comes from no spreadsheet.
            if isinstance(part, Sheet) and part.format != "Parquet" and _has_totals(part, known):
                note = f"{part.place(part.n_rows - 1)}: {TOTALS}"
                part = replace(_shortened(part), notes=(*part.notes, note))
        yield part


def _shortened(sheet: Sheet) -> Sheet:
    return replace(sheet, n_rows=sheet.n_rows - 1, fetch=lambda j: sheet.fetch(j)[:-1])


def _has_totals(sheet: Sheet, known: Sequence[Iterable[str]]) -> bool:
    """Its first filled cell is a label; or some are empty, and all others are sums."""
    n_sums = n_empty = 0
    for j, name in enumerate(sheet.columns * (sheet.n_rows > 1)):
        values = sheet.fetch(j)
        if not len(last := cells.labels(values[-1:]).names):
            n_empty += 1
        elif is_total(last[0]):
            codes = cells.labels(values).codes
            is_known = any(lookup(names, last)[0] >= 0 for names in known)
            return not is_known and codes[-1] not in codes[:-1]
        elif not is_unnamed(name):
            if not cells.are_numbers(last):
                return False
            numbers = np.nan_to_num(cells.try_numbers(sheet, name)[0])
            if not np.isclose(numbers[:-1].sum(), numbers[-1], 1e-3):
                return False
            n_sums += int(np.count_nonzero(numbers[:-1]) > 2)
    return bool(n_sums and n_empty)
