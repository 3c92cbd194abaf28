"""A term's weights in blocks that can be updated one at a time.

Within a block the score is linear: that of a row is `left[row] @ weights @ right[row]`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dualjax.base.aliases import Array
from dualjax.base.feature_rows import FeatureRows
from dualjax.data.arrays import HostMatrix

MAX_PIECES = 10  # of one side's entries; its rarer fields share the last
# Products of two fields, in all and in one row. With more, they meet only in the factors.
MAX_CELL_ENTRIES, MAX_ROW_ENTRIES = 30_000_000, 100
MIN_PER_CELL = 4  # events on average, below which a cross of two fields would only learn noise
MAX_SOLVED = 160  # numbers, up to which a step allows for their correlations


@dataclass(frozen=True, eq=False)
class Piece:
    """Some columns of one side, for every row: its numbers, or the levels of one field."""

    host: HostMatrix  # [rows, columns]
    columns: np.ndarray
    xp: Any  # NumPy or JAX

    @classmethod
    def ones(cls, n_rows: int, xp: Any) -> "Piece":
        return cls(np.ones((n_rows, 1), np.float32), np.zeros(1, int), xp)

    @property
    def is_sparse(self) -> bool:
        return sparse.issparse(self.host)

    @cached_property
    def values(self) -> Any:
        if self.xp is np or not self.is_sparse:
            return self.host if self.is_sparse else self.xp.asarray(self.host)
        from jax.experimental.sparse import BCOO  # slow to import, and for accelerators alone

        return BCOO.from_scipy_sparse(self.host)

    @cached_property
    def squares(self) -> Any:
        if self.is_sparse and (self.host.data == 1).all():
            return self.values
        return Piece(self.host * self.host, self.columns, self.xp).values

    @cached_property
    def correlation(self) -> np.ndarray | None:
        """None where it is too weak to matter, or too large to solve with."""
        if self.is_sparse or not 1 < len(self.columns) <= MAX_SOLVED:
            return None
        sample = self.host[:: 1 + len(self.host) // 5000].astype(float)
        size = np.sqrt(np.diag(gram := sample.T @ sample)) + 1e-9
        found = gram / np.outer(size, size) * (1 - np.eye(len(size)))
        return None if np.abs(found).sum(axis=1).max() < 1 else 0.98 * found + np.eye(len(size))

    def summed(self, weight: Array, right: Array, squared: bool = False) -> np.ndarray:
        """[columns, k] values' @ diag(weight) @ right, or the same of the squares."""
        left = self.squares if squared else self.values
        if sparse.issparse(left) and left.nnz == len(weight) and self._has_one_each:
            parts = left.data * weight, left.indices, left.indptr  # spares a copy of `right`
            return sparse.csc_array(parts, left.shape[::-1]) @ right
        return np.array(left.T @ self.xp.einsum("e,ek->ek", weight, right))

    @cached_property
    def _has_one_each(self) -> bool:
        return bool((np.diff(self.host.indptr) == 1).all())

    def before(self, limit: int) -> "Piece":
        kept = np.searchsorted(self.columns, limit)
        if kept == len(self.columns):
            return self
        return Piece(self.host[:, :kept], self.columns[:kept], self.xp)


class Block(NamedTuple):
    left: Piece
    right: Piece | None  # dense; None in a tower, where the other tower's output stands for it
    index: np.ndarray  # type: ignore[assignment]  # [left's columns, right's] among the flat weights


class LazyBlock(NamedTuple):
    """Most crosses are pruned, and the products of two fields take time to find."""

    index: np.ndarray  # type: ignore[assignment]  # of all the weights that it may hold
    made: Callable[[], Block | None]

    @classmethod
    def of(cls, left: Piece, right: Piece | None, index: np.ndarray) -> "LazyBlock":
        return cls(index, partial(Block, left, right, index))


def pieces_of(rows: FeatureRows, field: np.ndarray, xp: Any) -> list[Piece]:
    """`rows` has one leading axis, or a second of length 1. Fields of few levels come first."""
    n_rows = len(rows.numbers)
    numbers, column, value = (
        np.ascontiguousarray(part).reshape(n_rows, -1) for part in (rows.numbers, *rows.entries)
    )
    bounds, n_numbers = np.arange(n_rows + 1, dtype=np.int32) * column.shape[1], numbers.shape[1]
    entries = sparse.csr_array(
        (value.ravel().copy(), column.ravel().copy(), bounds), (n_rows, len(field))
    )
    entries.eliminate_zeros()
    # Fields are numbered by their commonest level, so the rarest share a piece.
    piece = np.unique(field[n_numbers:], return_inverse=True)[1].clip(max=MAX_PIECES - 1)
    columns = sorted((n_numbers + np.flatnonzero(piece == j) for j in np.unique(piece)), key=len)
    dense = [Piece(numbers, np.arange(n_numbers), xp)] if n_numbers else []
    return dense + [Piece(entries[:, each], each, xp) for each in columns]


def crossed(lefts: list[Piece], rights: list[Piece], is_known: np.ndarray) -> Iterator[LazyBlock]:
    """`is_known` has the weights' shape, and says which ones earlier logs speak of."""
    places = np.arange(is_known.size).reshape(is_known.shape)
    lefts = [p.before(len(places)) for p in lefts if p.columns[0] < len(places)]
    rights = [p.before(len(places.T)) for p in rights if p.columns[0] < len(places.T)]
    for left in lefts:
        for right in rights:
            own = places[np.ix_(left.columns, right.columns)]
            if not right.is_sparse:
                yield LazyBlock.of(left, right, own)
            elif not left.is_sparse:
                yield LazyBlock.of(right, left, own.T)
            else:
                known = is_known.ravel()[own.ravel()]
                yield LazyBlock(own, cache(partial(cells, left, right, own.ravel(), known)))


def cells(
    left: Piece, right: Piece, places: np.ndarray, is_known: np.ndarray, may_skip: bool = True
) -> Block | None:
    """The products of two fields' levels that occur, as one field."""
    ours, theirs = left.host, right.host
    n_ours, n_theirs = np.diff(ours.indptr), np.diff(theirs.indptr)
    bounds = np.append(0, np.cumsum(n_ours * n_theirs.astype(np.int64)))
    most = min(MAX_CELL_ENTRIES, MAX_ROW_ENTRIES * max(len(n_ours), 10_000))
    if not bounds[-1] or (may_skip and bounds[-1] > most):
        return None
    row = np.repeat(np.arange(len(n_ours)), np.diff(bounds))
    a, b = np.divmod((np.arange(bounds[-1]) - bounds[row]).astype(np.int32), n_theirs[row])
    a, b = a + ours.indptr[row], b + theirs.indptr[row]
    cell = ours.indices[a] * theirs.shape[1] + theirs.indices[b]
    is_used = is_known | (np.bincount(cell, minlength=len(is_known)) > 0)
    if may_skip and len(cell) < MIN_PER_CELL * is_used.sum() and not is_known.any():
        return None
    code, used = (np.cumsum(is_used, dtype=np.int32) - 1)[cell], np.flatnonzero(is_used)
    parts = ours.data[a] * theirs.data[b], code, bounds.astype(np.int32)
    piece = Piece(sparse.csr_array(parts, (len(n_ours), len(used))), used, left.xp)
    return Block(piece, Piece.ones(len(n_ours), left.xp), places[used, None])


def one_hot(code: np.ndarray, n_codes: int, xp: Any) -> Piece:
    parts = np.ones(len(code), np.float32), code.astype(np.int32), np.arange(len(code) + 1)
    return Piece(sparse.csr_array(parts, (len(code), n_codes)), np.arange(n_codes), xp)
