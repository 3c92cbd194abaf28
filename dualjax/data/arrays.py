"""A caller's values as arrays of known type and shape, or an error that says what is wrong."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy import sparse

from dualjax.base.errors import EventError, InputError

HostMatrix: TypeAlias = Any  # a 2-D numpy array or a scipy.sparse.csr_array


def as_matrix(values: ArrayLike, name: str) -> HostMatrix:
    """A float32 matrix, sparse if it came sparse."""
    if sparse.issparse(values):
        matrix = sparse.csr_array(values, dtype=np.float32)
        matrix.sum_duplicates()
        return matrix
    try:
        with np.errstate(over="ignore"):  # what overflows is reported as not finite
            matrix = np.asarray(values, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a table of numbers ({error})") from None
    if matrix.ndim != 2:
        raise InputError(f"{name} must have rows and columns, but has shape {matrix.shape}")
    return matrix


def bad_rows(
    matrix: HostMatrix, is_good: Callable[[np.ndarray], np.ndarray] = np.isfinite
) -> np.ndarray:
    """[rows] whether a row holds a value that `is_good` refuses."""
    if not sparse.issparse(matrix):
        return ~np.asarray(is_good(matrix).all(axis=1))
    bad = np.zeros(matrix.shape[0], bool)
    bad[np.searchsorted(matrix.indptr, np.flatnonzero(~is_good(matrix.data)), "right") - 1] = True
    return bad


def not_infinite(values: np.ndarray) -> np.ndarray:
    return ~np.isinf(values)


def gap_columns(matrix: HostMatrix) -> np.ndarray:
    """The columns that hold a NaN."""
    if sparse.issparse(matrix):
        return np.unique(matrix.indices[np.isnan(matrix.data)])
    return np.flatnonzero(np.isnan(matrix.min(axis=0, initial=0)))


def pick(array: Any, rows: ArrayLike | slice) -> Any:
    """`array[rows]`, for an array or sparse matrix that may be None."""
    return None if array is None else array[rows]


def dense(matrix: HostMatrix) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def stacked(matrices: list[HostMatrix]) -> HostMatrix:
    """One above the other; sparse if any is."""
    if any(map(sparse.issparse, matrices)):
        return sparse.vstack([*map(sparse.csr_array, matrices)], format="csr")
    return np.vstack(matrices)


def rounded(values: np.ndarray, span: np.ndarray, outwards: bool = False) -> np.ndarray:
    """To two or three digits of their span; or of two rows, the first down and the second up."""
    unit = 10.0 ** (np.floor(np.log10(np.maximum(span, 1e-30))) - 2 + outwards)
    # A small positive end stays positive.
    unit = np.where(
        values > 0, np.minimum(unit, 10.0 ** np.floor(np.log10(abs(values) + 1e-30))), unit
    )
    steps = np.round(values / unit, 4 * outwards)
    steps = np.array([np.floor(steps[0]), np.ceil(steps[1])]) if outwards else steps
    return (steps * unit).astype(np.float32)


def gaps_apart(codes: np.ndarray) -> np.ndarray:
    """Each -1, which marks a gap, gets a new code of its own."""
    return np.where(codes < 0, codes.max() + np.cumsum(codes < 0), codes)


def own_random(seed: int = 0) -> np.random.Generator:
    """For sampling a log. A simulated one may itself have been drawn with a plain small seed."""
    return np.random.default_rng([seed, *b"dualjax"])


def refuse(bad: np.ndarray, cause: str, values: np.ndarray | None = None) -> None:
    if bad.any():
        event = int(bad.argmax())
        raise EventError(event, cause if values is None else cause.format(f"{values[event]:.10g}"))


def _column(name: str, values: ArrayLike, n_events: int) -> np.ndarray:
    column = np.asarray(values)
    if column.shape != (n_events,):
        raise InputError(f"{name} has shape {column.shape}, but there are {n_events:,} events")
    return column


def as_numbers(name: str, values: ArrayLike, n_events: int) -> np.ndarray:
    column = _column(name, values, n_events)
    try:
        column = column.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers ({error})") from None
    refuse(np.isnan(column), f"{name} is missing or NaN")
    refuse(np.abs(column) > 1e30, name + " is {}, which is too large", column)
    return column


def as_indices(name: str, values: ArrayLike, n_events: int, limit: int) -> np.ndarray:
    column = _column(name, values, n_events)
    if column.dtype.kind not in "iu":
        column = as_numbers(name, column, n_events)
        refuse(column != np.floor(column), name + " {} is not a whole number", column)
    refuse((column < 0) | (column >= limit), f"{name} {{}} is outside 0 to {limit - 1:,}", column)
    return column.astype(np.int32, copy=False)


def as_codes(
    name: str, values: ArrayLike, n_events: int, limit: int
) -> tuple[np.ndarray, list[str] | None]:
    """Codes from 0, and the label of each; None if the values are their own codes."""
    column = _column(name, values, n_events)
    if column.dtype.kind in "iu" and column.min() >= 0 and column.max() < limit:
        return column.astype(np.int32, copy=False), None
    labels, codes = np.unique(column.astype(str), return_inverse=True)
    return codes.astype(np.int32), labels.tolist()


def as_item_table(
    name: str, values: ArrayLike | None, shape: tuple[int, int], dtype: DTypeLike
) -> HostMatrix | None:
    if values is None:
        return None
    table = sparse.csr_array(as_matrix(values, name), dtype=dtype, copy=True)
    if table.shape != shape:
        raise InputError(f"{name} has shape {table.shape}, but contexts x items is {shape}")
    table.eliminate_zeros()
    return table
