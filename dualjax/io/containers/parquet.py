"""Parquet, a column at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from dualjax.base.errors import InputError
from dualjax.io.sheet import Sheet, short_message


def read_parquet(name: str, reopen: Callable[[], BinaryIO]) -> Sheet:
    @contextmanager
    def opened() -> Iterator[pq.ParquetFile]:
        try:
            with reopen() as file:
                yield pq.ParquetFile(file, page_checksum_verification=True)
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            cause = f"the Parquet file is cut off or damaged ({short_message(error)})"
            raise InputError(f"{name}: {cause}") from None

    with opened() as file:
        columns, n_rows = file.schema_arrow.names, file.metadata.num_rows

    def fetch(j: int) -> pa.ChunkedArray:
        with opened() as file:
            cells = file.read([columns[j]], use_threads=False).column(columns[j])
            cells.validate(full=True)
            if len(cells) != n_rows:
                raise ValueError(f"a column has {len(cells):,} of {n_rows:,} rows")
            return cells

    names = tuple(column.strip() for column in columns)
    return Sheet(name, "Parquet", names, n_rows, fetch, lambda row: f"row {row + 1}")
