"""Opens a source, and tells from its content what it is."""

import codecs
import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa

from dualjax.base.errors import InputError
from dualjax.io.containers.delimited import read_delimited
from dualjax.io.containers.json_lines import read_json_lines
from dualjax.io.containers.parquet import read_parquet
from dualjax.io.roles import usual_names
from dualjax.io.sheet import Sheet, Text, from_frame, key, short_message

MAX_TEXT_BYTES = 2_000_000_000  # text is held in memory whole; Parquet has no such limit
_PARQUET, _GZIP = b"PAR1", b"\x1f\x8b"
_FOREIGN = {
    rb"\x80[\x02-\x05]|\(dp0\n|ccopy_reg\n": "a pickle, and loading one can run code",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a zip archive or a workbook",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed, but not with gzip",
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's mark, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_VW_START = re.compile(rb"\s*(shared\b[^|\n,;]*|\d+[: ][^|\n;]*|'\S* *)?\|[^\r\n]*")


def open_source(
    source: Any, wanted: Iterable[str], is_header: Callable[[list[str]], bool] = bool
) -> Sheet | Text:
    """A table or else VW text. The `wanted` column names help to find a header below a title."""
    if isinstance(source, pd.DataFrame):
        return from_frame(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected a path or a DataFrame, not a {type(source).__name__}")
    name = source_name(source)
    try:
        path = Path(source).expanduser()
        with path.open("rb") as file:
            if file.peek(4).startswith(_PARQUET) and file.seekable():
                return read_parquet(name, lambda: path.open("rb"))
            data = _content(name, file)
    except InputError:
        raise
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(
            f"{name}: the gzip file is cut off or damaged ({short_message(error)})"
        ) from None
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or short_message(error)
        raise InputError(f"{name}: cannot be read ({reason})") from None
    if data.startswith(_PARQUET):
        return read_parquet(name, lambda: io.BytesIO(data))
    text = _decode(name, data)
    # A stray line at the top should be named by the reader of the rest, not hide the format.
    if re.match(rb'\s*(\[\s*)?\{|([^"\n]*\n){1,5}\{"', text.data):
        return read_json_lines(text)
    known = usual_names() | {key(column) for column in wanted}
    # A header of `|`-separated names may begin with a bar, too.
    first = _VW_START.match(text.data)
    if first and sum(key(part) in known for part in first[0].decode().split("|")) < 2:
        return text
    if re.match(rb"([^|\n]*\n){1,5}(shared|\d+:\S+:\S+) \|", text.data[:2000]):
        return text
    return read_delimited(text, known, is_header)


def source_name(source: Any) -> str:
    if not isinstance(source, str | os.PathLike):
        return type(source).__name__
    name = os.fsdecode(source)
    return name if name.isprintable() and 0 < len(name) < 1000 else repr(name[:80])


@contextmanager
def reading(source: Any) -> Iterator[None]:
    """Reports what Arrow cannot hold or convert, such as a column of a rare type, as bad input."""
    try:
        yield
    except MemoryError:
        raise InputError(f"{source_name(source)}: too large for this machine's memory") from None
    except (pa.ArrowException, UnicodeError) as error:
        raise InputError(
            f"{source_name(source)}: cannot be read ({short_message(error)})"
        ) from None


def _content(name: str, file: io.BufferedReader) -> bytes:
    """All the bytes, unzipped."""
    too_large = InputError(
        f"{name}: holds more than the limit of {MAX_TEXT_BYTES:,} bytes of text; save it as Parquet"
    )
    if os.fstat(file.fileno()).st_size > MAX_TEXT_BYTES:
        raise too_large
    stream: BinaryIO | gzip.GzipFile = file
    if file.peek(2).startswith(_GZIP):
        stream = gzip.GzipFile(fileobj=file)
    content = io.BytesIO()
    while block := stream.read(2**20):
        if not content.tell():
            _refuse_binary(name, block)
        content.write(block)
        if content.tell() > MAX_TEXT_BYTES:
            raise too_large
    return content.getvalue()


def _refuse_binary(name: str, head: bytes) -> None:
    formats = "save the table as CSV, Parquet or JSON Lines"
    for magic, what in _FOREIGN.items():
        if re.match(magic, head):
            raise InputError(f"{name}: this is {what}; {formats}")
    if not head.startswith((_PARQUET, *_MARKS)) and re.search(rb"[\0-\x08]", head[:4096]):
        raise InputError(f"{name}: this is a binary file, or UTF-16 without its mark; {formats}")


def _decode(name: str, data: bytes) -> Text:
    """UTF-8 from what a byte-order mark names, or from UTF-8, or else from Windows-1252."""
    marked = next((codec for mark, codec in _MARKS.items() if data.startswith(mark)), None)
    notes: tuple[str, ...] = ()
    try:
        if not data.isascii():
            data = data.decode(marked or "utf-8").encode()
    except UnicodeDecodeError as error:
        before = data[: error.start]
        if marked or not before.isascii():
            line = before.decode(error.encoding, "replace").count("\n") + 1
            cause = f"this is not {error.encoding} like the rest; the file is cut off or damaged"
            raise InputError(f"{name}, line {line}: {cause}") from None
        data = data.decode("cp1252", "replace").encode()
        notes = ("the file is not UTF-8: read as Windows-1252",)
    if not re.search(rb"[^\s,;]", data):
        raise InputError(f"{name}: the file is empty")
    if (zero := data.find(b"\0")) >= 0:
        line = data.count(b"\n", 0, zero) + 1
        raise InputError(f"{name}, line {line}: a zero byte; the file is binary or damaged")
    return Text(name, data.removesuffix(b"\x1a"), notes)  # DOS tools end a file with Ctrl-Z
