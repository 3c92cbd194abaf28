"""What has typed columns already: Parquet, and frames in memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dualjax.io.sheet import Sheet, refusing

BATCH_ROWS = 1_000_000


def read_parquet(name: str, reopen: Callable[[], Any]) -> Iterator[Sheet]:
    """A sheet for each million rows or so, which reads nothing until a column is asked for."""

    def batch(groups: list[int], first: int, n_rows: int) -> Sheet:
        def fetch(j: int) -> pa.ChunkedArray:
            with _opened(name, reopen) as file:
                cells = file.read_row_groups(groups, [names[j]], use_threads=False)[names[j]]
                cells.validate(full=True)
                if len(cells) != n_rows:
                    raise ValueError(f"a column has {len(cells):,} of {n_rows:,} rows")
                return plain(cells)

        columns = tuple(column.strip() for column in names)
        return Sheet(name, "Parquet", columns, n_rows, fetch, _counted(name, first + 1))

    with _opened(name, reopen) as file:
        names, about = file.schema_arrow.names, file.metadata
    groups: list[int] = []
    first = n_rows = 0
    for group in range(about.num_row_groups):
        groups, n_rows = [*groups, group], n_rows + about.row_group(group).num_rows
        if n_rows >= BATCH_ROWS and group + 1 < about.num_row_groups:
            yield batch(groups, first, n_rows)
            groups, first, n_rows = [], first + n_rows, 0
    yield batch(groups, first, n_rows)


@contextmanager
def _opened(name: str, reopen: Callable[[], Any]) -> Iterator[pq.ParquetFile]:
    cause = "the Parquet file is cut off or damaged"
    with refusing(name, cause, pa.ArrowException, OSError, ValueError), reopen() as file:
        yield pq.ParquetFile(file, page_checksum_verification=True)


def _counted(name: str, first: int) -> Callable[[int], str]:
    return lambda row: f"{name}, row {first + row}"


def from_frame(frame: Any, name: str = "DataFrame") -> Sheet:
    """Of pandas, with the index levels that have names; or of any frame with Arrow's interface."""
    if isinstance(frame, pd.DataFrame):
        levels = [n for n in frame.index.names if n is not None and n not in frame.columns]
        frame = frame.reset_index(levels) if levels else frame
        names, column = frame.columns, lambda j: to_arrow(frame.iloc[:, j])
    else:
        frame = pa.table(frame)
        names, column = frame.column_names, frame.column
    columns = tuple(str(column).strip() for column in names)
    return Sheet(name, name, columns, len(frame), lambda j: plain(column(j)), _counted(name, 0))


def to_arrow(values: pd.Series) -> pa.ChunkedArray:
    """The column as it is or, if it mixes types, as text."""
    values = values.sparse.to_dense() if isinstance(values.dtype, pd.SparseDtype) else values
    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        array = pa.array(values.map(str, na_action="ignore"), pa.large_string(), from_pandas=True)
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


def plain(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """In types that Arrow's functions take. A UUID, a period or an interval becomes its text."""
    kind = cells.type
    extension = getattr(kind, "extension_name", "")
    if pa.types.is_dictionary(kind) and isinstance(kind.value_type, pa.BaseExtensionType):
        decoded = [chunk.dictionary_decode() for chunk in cells.chunks]
        return plain(pa.chunked_array(decoded, kind.value_type))
    if extension in ("arrow.uuid", "pandas.period", "pandas.interval"):
        values = pd.Series(cells.to_pylist()) if extension == "arrow.uuid" else cells.to_pandas()
        return to_arrow(values.astype(object).map(str, na_action="ignore"))
    if extension:
        return plain(pa.chunked_array([chunk.storage for chunk in cells.chunks], kind.storage_type))
    if pa.types.is_run_end_encoded(kind):
        return pc.run_end_decode(cells)
    if "_view" in str(kind):  # Polars' strings, at any depth
        return cells.cast(_without_views(kind))
    return cells


def _without_views(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), _without_views(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_views(field.type)) for field in kind])
    if hasattr(kind, "value_type"):
        return pa.large_list(_without_views(kind.value_type))
    large = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return large.get(kind, kind)
