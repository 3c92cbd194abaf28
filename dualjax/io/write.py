"""A log of views and recommendations as a file in RecoGym's layout."""

import gzip
import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from dualjax.base.atomic import atomic_write
from dualjax.base.errors import InputError, listing, warn_of
from dualjax.data.log import Log
from dualjax.data.views import Views

MAX_LOGGING = 100_000_000  # events x items: more numbers in `ps-a` could not be read back as text
# RecoGym's names say that ids are positions, so other ids go under other names.
_LABEL_NAMES = {"u": "user", "z": "event", "v": "view", "a": "action"}


def write_log(log: Log, path: str | os.PathLike[str]) -> None:
    """Saves a log that has views, as CSV; gzipped if `path` ends in .gz, or as .parquet.

    `read_log` gives the same log back, with its events ordered by user.

    Args:
        log: A log of views, such as `sim.simulate` gives.
        path: CSV, or by its ending `.gz` or `.parquet`. It is replaced whole, or not at all.

    Example:
        >>> dualjax.write_log(log, "log.parquet")
        >>> len(dualjax.read_log("log.parquet")) == len(log)
        True
    """
    if log.views is None or log.user is None:
        raise InputError(f"{path}: only a log of users' views can be saved in RecoGym's layout")
    if names := log.side.names:
        raise InputError(
            f"{path}: RecoGym's layout has no place for the side data {listing(names)}; save that "
            "apart, and write the log without it (with_side removes an array that is None)"
        )
    with_logging = log.logging is not None and len(log) * log.n_items <= MAX_LOGGING
    if log.logging is not None and not with_logging:
        message = f"{path}: ps-a is left out, as it would hold over {MAX_LOGGING:,} numbers"
        warn_of([message])
    blocks = _blocks(log, log.views, log.user, with_logging)
    suffix = Path(path).suffix.lower()
    with atomic_write(path) as file:
        if suffix in (".parquet", ".pq"):
            _write_parquet(blocks, file)
            return
        zipped = suffix == ".gz"
        with gzip.GzipFile("", "wb", 3, file, mtime=0) if zipped else nullcontext(file) as out:
            _write_csv(blocks, out, quote=log.items.dtype.kind not in "iu")


def _blocks(log: Log, views: Views, user: np.ndarray, with_logging: bool) -> Iterator[pa.Table]:
    """The file's rows, some at a time."""
    n_views = len(views.item)
    # A recommendation goes just before the first view that its context does not count.
    moment = np.concatenate([2 * np.arange(n_views) + 1, 2 * views.stop[log.context].astype(int)])
    user = np.concatenate([views.user, user])
    order = np.lexsort((moment, user))
    user = user[order]
    time = np.arange(len(user)) - np.searchsorted(user, user)

    ids = pa.array(log.items.tolist())
    positions = np.array_equal(log.items, np.arange(log.n_items))
    seen = np.concatenate([views.item, log.action])
    # A reader could not tell the number of items from ids that miss either end of the range.
    state_size = positions and not with_logging and np.ptp(seen) < log.n_items - 1
    size = max(1, 10_000_000 // log.n_items) if with_logging else 1_000_000
    for low in range(0, len(order), size):
        rows = order[low : low + size]
        is_view = rows < n_views
        event = pa.array(rows - n_views, mask=is_view)
        used, inverse = np.unique(log.context[rows[~is_view] - n_views], return_inverse=True)
        context = np.zeros(len(rows), int)
        context[~is_view] = inverse
        context = pa.array(context, mask=is_view)
        columns = {
            "t": time[low : low + size],
            "u": user[low : low + size],
            "z": pc.if_else(is_view, "organic", "bandit"),
            "v": ids.take(pa.array(seen[rows], mask=~is_view)),
            "a": ids.take(pa.array(seen[rows], mask=is_view)),
            "c": pc.take(log.reward, event),
        }
        if log.propensity is not None:
            columns["ps"] = pc.take(log.propensity, event)
        columns["ps-a"] = pc.if_else(is_view, None, "()")
        if with_logging and log.logging is not None:
            columns["ps-a"] = _vectors(log.logging[used].toarray()).take(context)
        if log.weight is not None:
            columns["weight"] = pc.take(log.weight, event)
        if log.allowed is not None:
            columns["allowed"] = _id_lists(log.allowed[used], ids).take(context)
        if state_size:
            columns["n_items"] = np.full(len(rows), log.n_items)
        names = [name if positions else _LABEL_NAMES.get(name, name) for name in columns]
        yield pa.table([*columns.values()], names)


def _vectors(matrix: np.ndarray) -> pa.Array:
    """Each row as NumPy prints it, but whole and on one line."""
    bounds = np.arange(0, matrix.size + 1, matrix.shape[1], dtype=np.int32)
    lists = pa.ListArray.from_arrays(bounds, pa.array(matrix.ravel()).cast(pa.string()))
    return pc.binary_join_element_wise("[", pc.binary_join(lists, " "), "]", "")


def _id_lists(allowed: Any, ids: pa.Array) -> pa.Array:
    text = ids.cast(pa.string())
    if pc.any(pc.match_substring(text, "|")).as_py():
        raise InputError("lists of allowed items cannot be saved, as an item id holds a '|'")
    lists = pa.ListArray.from_arrays(allowed.indptr.astype(np.int32), text.take(allowed.indices))
    return pc.binary_join(lists, "|")


def _write_csv(blocks: Iterable[pa.Table], file: Any, quote: bool) -> None:
    style = "needed" if quote else "none"
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style=style)
    for number, block in enumerate(blocks):
        if not number:
            file.write(",".join(block.column_names).encode() + b"\n")
        pyarrow.csv.write_csv(block, file, options)


def _write_parquet(blocks: Iterator[pa.Table], file: BinaryIO) -> None:
    first = next(blocks)
    with pq.ParquetWriter(file, first.schema, write_page_checksum=True) as writer:
        writer.write_table(first)
        for block in blocks:
            writer.write_table(block)
