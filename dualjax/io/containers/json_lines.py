"""JSON Lines: an object per line."""

import json
import re
from itertools import islice
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.json

from dualjax.io.sheet import Sheet, Text, short_message, show, to_arrow

_HUGE_INTEGER = re.compile(rb"[:\[,] ?-?\d{19}")  # Arrow would round such an id to a float


def read_json_lines(text: Text) -> Sheet:
    if re.match(rb"\s*\[", text.data):
        raise text.error("this is a JSON array; save it as JSON Lines, with one object per line")
    table = _fast(text.data)
    if table is None:
        table = _careful(text)

    def place(row: int) -> str:
        filled = (number for number, line in enumerate(text.lines(), 1) if line.strip())
        return f"line {next(islice(filled, row, None), row + 1)}"

    columns = tuple(name.strip() for name in table.column_names)
    return Sheet(
        text.name, "JSON Lines", columns, table.num_rows, table.column, place, notes=text.notes
    )


def _fast(data: bytes) -> pa.Table | None:
    """Arrow's reading, unless it finds a fault or a column of mixed types."""
    if _HUGE_INTEGER.search(data):
        return None
    try:
        table = pyarrow.json.read_json(pa.BufferReader(data))
        # Arrow takes strings that look like dates for dates, but they may be ids.
        dates = [(f.name, pa.string()) for f in table.schema if pa.types.is_timestamp(f.type)]
        if dates:
            options = pyarrow.json.ParseOptions(explicit_schema=pa.schema(dates))
            again = pyarrow.json.read_json(pa.BufferReader(data), parse_options=options)
            return again.select(table.column_names)
        table.validate(full=True)
    except (pa.ArrowException, UnicodeError):
        return None
    return table


def _careful(text: Text) -> pa.Table:
    records = []
    for number, line in enumerate(text.lines(), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line, object_pairs_hook=_distinct)
            json.dumps(record, ensure_ascii=False).encode()  # refuses half a surrogate pair
        except (ValueError, RecursionError) as error:
            cause = f"not a whole JSON object ({getattr(error, 'msg', short_message(error))})"
            cut = "" if line.endswith("\n") else "; is the file cut off?"
            raise text.error(cause + cut, number) from None
        if not isinstance(record, dict):
            raise text.error("not a JSON object", number)
        records.append(record)
    frame = pd.DataFrame(records, dtype=object)
    return pa.table({name: to_arrow(frame[name]) for name in frame.columns})


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        names = pd.Index([name for name, _ in pairs])
        raise ValueError(f"{show(names[names.duplicated()][0])} appears twice")
    return record
