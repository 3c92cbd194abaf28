"""Finding the events of a log that no loss can tell apart."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from dualjax.data.arrays import HostMatrix
from dualjax.data.log import Log


def merge_events(log: Log, *also: HostMatrix) -> tuple[Log, np.ndarray]:
    """The log with equal events as one weighted row, and where each of its contexts came from.

    `also` are more per-context matrices that must be equal too. The result has no users.
    """
    tables = [
        table for table in (log.contexts, log.allowed, log.logging, *also) if table is not None
    ]
    context, kept = _groups([_row_hashes(table) for table in tables])
    context = context[log.context]
    columns = [context.astype(np.int64) * log.n_items + log.action, log.reward]
    columns += [column for column in (log.propensity, log.position) if column is not None]
    group, first = _groups([c.astype(np.float64, copy=False).view(np.uint64) for c in columns])
    merged = replace(
        log,
        context=context[first],
        action=log.action[first],
        reward=log.reward[first],
        propensity=None if log.propensity is None else log.propensity[first],
        position=None if log.position is None else log.position[first],
        weight=np.bincount(group, log.weight).astype(np.float64),
        contexts=log.contexts[kept],
        allowed=None if log.allowed is None else log.allowed[kept],
        logging=None if log.logging is None else log.logging[kept],
        user=None,
        views=None,
    )
    return merged, kept


def _groups(columns: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's group and each group's first row, by a 64-bit hash of the columns."""
    key = _mix(columns[0])
    for column in columns[1:]:
        key = _mix(key ^ column)
    group = pd.factorize(key)[0].astype(np.int32)  # numbered by first appearance
    return group, np.flatnonzero(np.diff(np.maximum.accumulate(group), prepend=-1))


def _row_hashes(matrix: HostMatrix) -> np.ndarray:
    def entries(column: np.ndarray | np.integer, value: np.ndarray) -> np.ndarray:
        return _mix(column.astype(np.uint64) << 32 | value.astype(np.float32).view(np.uint32))

    if sparse.issparse(matrix):
        running = np.append(np.uint64(0), np.cumsum(entries(matrix.indices, matrix.data)))
        return np.diff(running[matrix.indptr])
    total = np.zeros(len(matrix), np.uint64)
    for column in np.arange(matrix.shape[1]):
        total += entries(column, matrix[:, column])
    return total


def _mix(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> 31
