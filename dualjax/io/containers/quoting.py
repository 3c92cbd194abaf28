"""The quotes of delimited text, put as CSV has them, whichever way its writer put them."""

import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from dualjax.io.sheet import Text

Cell = re.Match[bytes]
_DOUBLED, _BACKSLASHED = r'(?:[^"]|"")*', r'(?:[^"\\]|\\[\s\S])*'  # what stands between quotes


def with_plain_quotes(text: Text, delimiter: str, start: int, width: int) -> Text:
    """From byte `start` on. It is `text` itself where nothing had to change."""
    if text.data.find(b'"', start) < 0:
        return text
    head, body, ends = text.data[:start], text.data[start:], rf"{delimiter}\r\n"
    bare = rf'[^"{ends}]'
    has_backslashes = b'\\"' in body and not _is_made_of(body, ends, _DOUBLED, f"{bare}*")
    if has_backslashes and _is_made_of(body, ends, _BACKSLASHED, rf'(?:\\"|{bare})*'):
        cell = rf'(?<![^{ends}])(?: *"({_BACKSLASHED})"|({bare}*"[^{ends}]*))'.encode()
        if not _swallowing(re.finditer(cell, body), delimiter, width):
            return text._replace(data=head + re.sub(cell, _unescaped, body))
    unquoted = rf' *(?:[^ "{ends}][^{ends}]*)?'
    if _is_made_of(body, ends, r'(?:[^"\t\r\n]|"")*', unquoted):
        return text
    cells = re.finditer(rf'(?<![^{ends}]) *("(?:[^"]++|"")*+)(" *(?![^{ends}]))?'.encode(), body)
    if not _is_made_of(body, ends, _DOUBLED, unquoted):
        stray = next(cell for cell in cells if cell[2] is None)
        cause = "a quote is not closed in its cell; is the file cut off?"
    elif swallowing := _swallowing(cells, delimiter, width):
        stray, cause = swallowing, "a quote is not closed in its line, and would swallow rows."
    else:
        return text
    # TSV is often written with no quoting at all. A writer that does quote leaves these marks.
    if delimiter == "\t" and width > 1 and not re.search(rb'\A"|[\t\r\n]"[^"\t\r\n]*""', body):
        cell = rb'(?<![^\t\r\n]) *("[^\t\r\n]*)'
        return text._replace(data=head + re.sub(cell, lambda found: _quoted(found[1]), body))
    cause += " Save the file with every cell in quotes, and the quotes within them doubled"
    raise text.error(cause, len(text.data[: start + stray.start(1) + 1].splitlines()))


def _is_made_of(data: bytes, ends: str, quoted: str, unquoted: str) -> bool:
    """Whether every cell is one of the two. Arrow's engine takes one pass, without backtracking."""
    cell = f'(?: *"{quoted}" *|{unquoted})'
    whole = pa.array([data], pa.large_binary())
    return pc.match_substring_regex(whole, rf"\A(?:{cell}[{ends}])*{cell}\z")[0].as_py()


def _quoted(cell: bytes) -> bytes:
    return b'"' + cell.replace(b'"', b'""') + b'"'


def _unescaped(cell: Cell) -> bytes:
    return _quoted(re.sub(rb'\\(["\\])', rb"\1", cell[1] or cell[2] or b""))


def _swallowing(cells: Iterator[Cell], delimiter: str, width: int) -> Cell | None:
    """The first quoted cell that spans lines or tabs, if all such look like rows and not text."""
    first, spans = None, re.compile(rb"[\t\r\n]" if delimiter == "\t" else rb"[\r\n]")
    for cell in cells:
        if cell.start() == 0:  # a writer that quotes the header quotes all text
            return None
        if spans.search(cell[1] or b""):
            if not all(_are_rows(cell, delimiter, width)):
                return None
            first = first or cell
    return first


def _are_rows(cell: Cell, delimiter: str, width: int) -> Iterator[bool]:
    """For each line that the cell touches, whether it would be a row if quotes meant nothing."""
    data = cell.string
    start = data.rfind(b"\n", 0, cell.start()) + 1
    start = max(start, data.rfind(b"\r", start, cell.start()) + 1)
    end = re.compile(rb"[\r\n]|\Z").search(data, cell.end())
    for line in filter(bytes.strip, data[start : end and end.start()].splitlines()):
        # NumPy indents the later lines of a long vector, which may be the only column.
        yield line.count(delimiter.encode()) == width - 1 and (width > 1 or line[:1] != b" ")
