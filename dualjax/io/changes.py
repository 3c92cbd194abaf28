"""A table of items that has several dated rows for some of them."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd
from scipy import sparse

from dualjax.base.errors import InputError
from dualjax.data import times
from dualjax.data.arrays import HostMatrix, stacked
from dualjax.data.catalogue import Changes, FeatureTable
from dualjax.data.names import key
from dualjax.data.versions import Versions
from dualjax.io import cells
from dualjax.io.cells import Labels
from dualjax.io.features import is_moment
from dualjax.io.sheet import Sheet, show

_START = re.compile(r"from|start|since|asof|effective|snapshot|updated|modified|^(t|day|week)$")
_END = re.compile(r"(valid|effective|date)(to|end)|until|^end(date|time)?$")


def dating(table: Sheet, column: str, ids: Labels) -> tuple[np.ndarray, list[str]]:
    """[rows] the seconds from which each row holds; and the columns that say when it does."""
    ends = [name for name in table.columns if _END.search(key(name))]
    names = [name for name in table.columns if name not in (column, *ends)]
    likely = [name for name in names if _START.search(key(name))]
    for name in likely + [name for name in names if is_moment(name, table[name])]:
        with suppress(InputError):
            since = cells.seconds(table, name)
            if not pd.DataFrame({"id": ids.codes, "since": since}).duplicated().any():
                table.refuse(np.isnan(since), f"{show(name)} is empty")
                return since, [name, *ends]
    row = int(pd.Index(ids.codes).duplicated().argmax())
    cause = "is a duplicate id, and no column of dates tells its rows apart"
    raise table.error(f"{show(table[column][row].as_py())} in {show(column)} {cause}", row)


def blank_rows(like: FeatureTable, n_rows: int) -> HostMatrix:
    """Each number is a gap, and no level is set."""
    values, schema = like
    gaps = np.where(np.arange(schema.width) < len(schema.numeric), np.float32("nan"), 0)[None]
    return (sparse.csr_array(gaps) if sparse.issparse(values) else gaps)[np.zeros(n_rows, int)]


def as_changes(rows: FeatureTable, ids: Labels, since: np.ndarray) -> tuple[FeatureTable, Changes]:
    """The items as they are now, in the order of their names; and all of their rows."""
    names, (values, schema) = ids.names.to_numpy(str), rows
    blank = blank_rows(rows, len(names))
    changes = Changes(
        np.append(names[ids.codes], names),
        np.append(since, np.full(len(names), -np.inf)),
        FeatureTable(stacked([values, blank]), schema),
    )
    versions = Versions.of(names, blank, changes)
    current = versions.rows(np.arange(len(names)), np.array(times.now()))
    return FeatureTable(versions.values[current], schema), changes
