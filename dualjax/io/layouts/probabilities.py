"""A policy given as a table: a row for each event, and a column for each item."""

import pandas as pd

from dualjax.io.cells import numbers
from dualjax.io.containers.files import open_source, reading
from dualjax.io.sheet import Text, is_unnamed


def read_probabilities(path: str) -> pd.DataFrame:
    """A column without a name, such as a saved index, is no item."""
    with reading(path):
        sheet = open_source(path, ())
        if isinstance(sheet, Text):
            raise sheet.error("not a table of probabilities with the item ids as its header")
        sheet.require_rows()
        columns = {name: numbers(sheet, name) for name in sheet.columns if not is_unnamed(name)}
        for name, values in columns.items():
            sheet.refuse(~((values >= 0) & (values <= 1)), "is not a probability", name)
    if not columns:
        raise sheet.error("no column is named after an item")
    return pd.DataFrame(columns)
