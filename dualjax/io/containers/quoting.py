"""The quotes of delimited text, put as CSV has them, whichever way its writer put them."""

import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from dualjax.io.sheet import Text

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
        return text._replace(data=head + re.sub(cell, _unescaped, body))
    if _is_made_of(body, ends, r'(?:[^"\t\r\n]|"")*', rf' *(?:[^ "{ends}][^{ends}]*)?'):
        return text
    if (stray := _stray_quote(body, delimiter, width)) is None:
        return text
    # TSV is often written with no quoting at all. A writer that does quote leaves these marks.
    if delimiter == "\t" and not re.search(rb'\A"|[\t\r\n]"[^"\t\r\n]*""', body):
        cell = rb'(?<![^\t\r\n]) *("[^\t\r\n]*)'
        return text._replace(data=head + re.sub(cell, lambda found: _quoted(found[1]), body))
    cause = "a quote is not closed in its cell; is the file cut off? If the quote is part of "
    cause += "the text, write it twice and put the cell in quotes"
    raise text.error(cause, len(text.data[: start + stray + 1].splitlines()))


def _is_made_of(data: bytes, ends: str, quoted: str, unquoted: str) -> bool:
    """Whether every cell is one of the two. Arrow's engine takes one pass, without backtracking."""
    cell = f'(?: *"{quoted}" *|{unquoted})'
    whole = pa.array([data], pa.large_binary())
    return pc.match_substring_regex(whole, rf"\A(?:{cell}[{ends}])*{cell}\z")[0].as_py()


def _quoted(cell: bytes) -> bytes:
    return b'"' + cell.replace(b'"', b'""') + b'"'


def _unescaped(cell: re.Match[bytes]) -> bytes:
    return _quoted(re.sub(rb'\\(["\\])', rb"\1", cell[1] or cell[2] or b""))


def _stray_quote(data: bytes, delimiter: str, width: int) -> int | None:
    """Where a quote is never closed; or opens a cell of several lines, if all such hold rows."""
    ends, first, is_meant = rf"{delimiter}\r\n", None, False
    cell = rf'(?<![^{ends}]) *("(?:[^"]++|"")*+)(" *(?![^{ends}]))?'
    for found in re.finditer(cell.encode(), data):
        if found[2] is None:
            return found.start(1)
        if not is_meant and re.search(rb"[\t\r\n]" if delimiter == "\t" else rb"[\r\n]", found[1]):
            first = found.start(1) if first is None else first
            is_meant = not all(_are_rows(data, found, delimiter, width))
    return None if is_meant else first


def _are_rows(data: bytes, cell: re.Match[bytes], delimiter: str, width: int) -> Iterator[bool]:
    """For each line that the cell touches, whether it would be a row if quotes meant nothing."""
    start = data.rfind(b"\n", 0, cell.start()) + 1
    start = max(start, data.rfind(b"\r", start, cell.start()) + 1)
    end = re.compile(rb"[\r\n]|\Z").search(data, cell.end())
    for line in filter(bytes.strip, data[start : end and end.start()].splitlines()):
        # NumPy indents the later lines of a long vector, which may be the only column.
        yield line.count(delimiter.encode()) == width - 1 and (width > 1 or line[:1] != b" ")
