"""The items' columns that rules read, from a table."""

from collections.abc import Iterable

import numpy as np

from dualjax.data.catalogue import Keys
from dualjax.data.times import now
from dualjax.io import bags, cells, joins
from dualjax.io.changes import dating
from dualjax.io.sheet import Sheet
from dualjax.serving.rule_columns import Cells, Facts, of_rows


def facts_in_table(table: Sheet, keys: Keys, columns: Iterable[str]) -> Facts:
    """Of those columns that it has. An item with dated rows is taken as it is now."""
    known, rows = joins.item_key(table, keys), np.arange(table.n_rows)
    if len(known.ids.names) < table.n_rows:
        since = dating(table, known.column, known.ids)[0]
        rows = np.argsort(since, kind="stable")[: np.count_nonzero(since <= now())]
    ids = known.ids.names[known.ids.codes[rows]].tolist()
    found = {name: column for name in columns if (column := table.find(name))}
    return {
        name: dict(zip(ids, _of_column(table.take(rows), column), strict=True))
        for name, column in found.items()
    }


def _of_column(table: Sheet, column: str) -> Cells:
    values = table[column]
    if cells.is_list(values) or bags.form_of(column, values, None) == "set":
        return of_rows(*bags.read_bag(values, "set")[:2])
    codes, names = cells.labels(values)
    distinct = [[name] for name in names.tolist()] + [[]]
    return [distinct[code] for code in codes]
