"""The tables that `dualjax evaluate` takes beside a log."""

import pandas as pd

from dualjax.io import items, roles
from dualjax.io.cells import labels, numbers
from dualjax.io.containers.opening import open_table, reading
from dualjax.io.sheet import is_unnamed


def read_probabilities(path: str, encoding: str | None = None) -> pd.DataFrame:
    """A row for each event, and a column for each item. A column without a name is no item."""
    with reading(path):
        sheet = open_table(path, (), encoding=encoding)
        sheet.require_rows()
        columns = {name: numbers(sheet, name) for name in sheet.columns if not is_unnamed(name)}
        for name, values in columns.items():
            sheet.refuse(~((values >= 0) & (values <= 1)), "is not a probability", name)
    if not columns:
        raise sheet.error("no column is named after an item")
    return pd.DataFrame(columns)


def read_groups(path: str, encoding: str | None = None) -> pd.Series:
    """Each item's group, from the column `group` or the only other one."""
    with reading(path):
        sheet = open_table(path, ["group"], encoding=encoding)
        if (item := sheet.find(*roles.NAMES["action"])) is None:
            raise sheet.error("not a table with the columns item_id and group")
        others = [name for name in sheet.columns if name != item and not is_unnamed(name)]
        (group,) = others if len(others) == 1 else roles.named(sheet, "groups", ["group"])
        sheet.require_rows()
        codes, ids = items.mention(sheet, item).ids
        sheet.refuse(pd.Index(codes).duplicated(), "is listed twice", item)
        return pd.Series(pd.Categorical.from_codes(*labels(sheet[group])), ids[codes])
