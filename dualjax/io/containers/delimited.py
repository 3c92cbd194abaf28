"""CSV and its relatives, read as text so that ids stay as they were written."""

import csv
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dualjax.base.errors import InputError
from dualjax.data.names import key
from dualjax.io.cells import bare, decimal_mark
from dualjax.io.containers.quoting import with_plain_quotes
from dualjax.io.sheet import Sheet, Text, line_finder

HEADERLESS = "CSV without a header"
_FORMATS = {"\t": "TSV", ";": "CSV with semicolons", "|": "CSV with bars", ",": "CSV"}
_HEAD = 50  # the header is looked for among this many records


class Record(NamedTuple):
    first: int  # its first and last line, from 1
    last: int
    cells: list[str]


def read_delimited(
    text: Text, known: frozenset[str], is_header: Callable[[list[str]], bool]
) -> Sheet:
    delimiter, top = _layout(text, known)
    plain = with_plain_quotes(text, delimiter, _offset(text, top.first - 1), len(top.cells))
    if plain is not text:  # the quotes may have hidden the header
        text, (delimiter, top) = plain, _layout(plain, known)
    has_header = is_header(top.cells)
    skip = top.last if has_header else top.first - 1

    place = line_finder(text.name, lambda: (r.first for r in _records(text, delimiter, skip)))
    columns = tuple(bare(pa.array(top.cells)).to_pylist()) if has_header else ("",) * len(top.cells)
    form = _FORMATS[delimiter] if has_header else HEADERLESS
    sheet = Sheet(text.name, form, columns, 0, pa.chunked_array, place)  # checks the header early
    cells = _fast(text, delimiter, skip, len(columns))
    if cells is None:
        cells = _careful(text, delimiter, skip, top.cells)
    notes: tuple[str, ...] = ()
    above = islice(text.lines(), top.first - 1)
    if titles := sum(bool(line.strip(' \r\n\t;,|"')) for line in above):
        notes += (f"skipped {titles} line(s) above the header",)
    if not text.data.endswith((b"\n", b"\r")):
        notes += ("the last line has no line end: check that the file is not cut off",)
    mark = _decimal(cells, delimiter)
    return replace(sheet, n_rows=len(cells[0]), fetch=cells.__getitem__, decimal=mark, notes=notes)


def count_known(cells: list[str], known: frozenset[str]) -> int:
    return len(known & {key(cell) for cell in cells[:1000] if any(map(str.isalpha, cell))})


def _offset(text: Text, n_lines: int) -> int:
    return sum(len(line.encode()) for line in islice(text.lines(), n_lines))


def _records(text: Text, delimiter: str, skip: int = 0) -> Iterator[Record]:
    """The records after line `skip` that are not blank."""
    lines = islice(text.lines(), skip, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    last = skip
    try:
        for cells in reader:
            first, last = last + 1, skip + reader.line_num
            if any(cells := [cell.strip() for cell in cells]):
                yield Record(first, last, cells)
    except csv.Error as error:
        cause = f"a quote is not closed, or a cell is too long ({error}); is the file cut off?"
        raise text.error(cause, last + 1) from None


def _layout(text: Text, known: frozenset[str]) -> tuple[str, Record]:
    """The delimiter and header that show the most known names, or else the most regular table."""
    best, failure = None, text.error("the file is empty")
    for delimiter in _FORMATS:
        head: list[Record] = []
        try:
            head.extend(islice(_records(text, delimiter), _HEAD))
        except InputError as error:
            failure = error
        if not head:
            continue
        width, regular = Counter(len(r.cells) for r in reversed(head)).most_common(1)[0]
        header = max(head, key=lambda record: _score(record.cells, known, width))
        score = _score(header.cells, known, width)[0], len(header.cells) > 1, regular / len(head)
        if best is None or score > best[0]:
            best = score, delimiter, header
    if best is None:
        raise failure
    return best[1:]


def _score(cells: list[str], known: frozenset[str], width: int) -> tuple[int, bool]:
    """How much a record looks like a header: its known names, and whether it spans the table."""
    names = count_known(cells, known)
    spans = len(cells) == width and 2 * sum(map(bool, cells)) >= width + (cells[0] != "")
    return names if names > 1 or spans else 0, spans


def _fast(text: Text, delimiter: str, skip: int, width: int) -> list[pa.ChunkedArray] | None:
    """Arrow's reading, or None if the rows are irregular."""
    data, start = text.data, _offset(text, skip)
    has_quotes = data.find(b'"', start) >= 0
    if has_quotes and data.find(f'{delimiter} "'.encode(), start) >= 0:
        return None
    names = [str(j) for j in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(data)[start:]),
            pyarrow.csv.ReadOptions(column_names=names, block_size=2**24),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=has_quotes),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    columns = table.columns
    del table
    blank = np.ones(len(columns[0]), bool)
    for j, cells in enumerate(columns):
        columns[j] = pa.chunked_array([*map(_trimmed, cells.chunks)], pa.string())
        if blank.any():
            blank &= columns[j].is_null().to_numpy()
    return [cells.filter(~blank) for cells in columns] if blank.any() else columns


def _trimmed(cells: pa.Array) -> pa.Array:
    """Without spaces at the ends, and null where empty. Most columns hold no space at all."""
    if np.frombuffer(cells.buffers()[2] or b"", np.int8).min(initial=127) > ord(" "):
        return cells
    cells = pc.utf8_trim_whitespace(cells)
    is_empty = pc.equal(cells, "")
    return pc.if_else(is_empty, None, cells) if pc.any(is_empty).as_py() else cells


def _careful(text: Text, delimiter: str, skip: int, header: list[str]) -> list[pa.ChunkedArray]:
    """Names the irregular row, or reads past what is only a habit of the file's writer."""
    width = len(header)
    needed = max(j for j, name in enumerate(header) if name) + 1
    short: list[Record] = []
    last, ends_empty = None, False
    for last in _records(text, delimiter, skip):
        if any(last.cells[width:]):
            cause = f"{len(last.cells)} cells, but the header has {width}"
            raise text.error(f"{cause}; a cell that holds {delimiter!r} needs quotes", last.first)
        if len(last.cells) < needed and len(short) < 2:
            short.append(last)
        ends_empty |= not last.cells[-1]
    if last and len(last.cells) < needed and not text.data.endswith((b"\n", b"\r")):
        raise text.error(f"{len(last.cells)} of {width} cells: the file is cut off", last.first)
    # Some programs drop every empty cell at the end of a row. One short row alone is damage.
    if short and (ends_empty or len(short) == 1):
        cause = f"{len(short[0].cells)} cells, but the header has {width}"
        raise text.error(cause + "; is the row cut off?", short[0].first)
    rows = ((r.cells + [""] * width)[:width] for r in _records(text, delimiter, skip))
    return _columns(rows, width)


def _columns(rows: Iterable[list[str]], width: int) -> list[pa.ChunkedArray]:
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    while block := list(islice(rows, 1 + 1_000_000 // width)):
        for chunk, cells in zip(chunks, zip(*block, strict=True), strict=True):
            chunk.append(pa.array([cell or None for cell in cells], pa.string()))
    return [pa.chunked_array(chunk, pa.string()) for chunk in chunks]


def _decimal(cells: list[pa.ChunkedArray], delimiter: str) -> str:
    """The decimal mark that the first rows show. Commas between cells leave it open."""
    if delimiter == ",":
        return ""
    sample = [chunk for column in cells[:200] for chunk in column[:1000].chunks]
    text = pd.Series(pa.chunked_array(sample, pa.string()).drop_null().to_pandas(), dtype=str)
    return decimal_mark(text)
