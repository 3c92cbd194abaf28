"""The weights of a model of pairs, in blocks that can be updated one at a time.

Within a block the score is linear: that of an event is `left[event] @ weights @ right[event]`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dualjax.base.feature_rows import FeatureRows
from dualjax.data.arrays import HostMatrix
from dualjax.models.crossed_towers import CrossedTowers

MAX_PIECES = 10  # of one side's entries; its rarer fields share the last
MAX_CELL_ENTRIES = 30_000_000  # past it, two fields of many words meet only in the towers
MIN_PER_CELL = 4  # events on average, below which a cross of two fields would only learn noise
MAX_SOLVED = 160  # numbers, up to which a step allows for their correlations


@dataclass(frozen=True, eq=False)
class Piece:
    """Some columns of one side, for every event: its numbers, or the levels of one field."""

    values: HostMatrix  # [events, columns]
    columns: np.ndarray

    @cached_property
    def squares(self) -> HostMatrix:
        return self.values.power(2) if sparse.issparse(self.values) else self.values**2

    @cached_property
    def correlation(self) -> np.ndarray | None:
        """None where it is too weak to matter, or too large to solve with."""
        if sparse.issparse(self.values) or not 1 < len(self.columns) <= MAX_SOLVED:
            return None
        sample = self.values[:: 1 + len(self.values) // 5000].astype(float)
        size = np.sqrt(np.diag(gram := sample.T @ sample)) + 1e-9
        found = gram / np.outer(size, size) * (1 - np.eye(len(size)))
        return None if np.abs(found).sum(axis=1).max() < 1 else 0.98 * found + np.eye(len(size))

    def summed(self, weight: np.ndarray, right: np.ndarray, squared: bool = False) -> np.ndarray:
        """[columns, k] values' @ diag(weight) @ right, or the same of the squares."""
        left = self.squares if squared else self.values
        if sparse.issparse(left):
            data = left.data * weight[self._rows]
            return sparse.csc_array((data, left.indices, left.indptr), left.shape[::-1]) @ right
        return left.T @ (weight[:, None] * right)

    def before(self, limit: int) -> "Piece":
        kept = np.searchsorted(self.columns, limit)
        return (
            self if kept == len(self.columns) else Piece(self.values[:, :kept], self.columns[:kept])
        )

    @cached_property
    def _rows(self) -> np.ndarray | slice:
        sizes = np.diff(self.values.indptr)
        return slice(None) if (sizes == 1).all() else np.repeat(np.arange(len(sizes)), sizes)


class WeightBlock(NamedTuple):
    part: str  # the model's field that holds it
    left: Piece
    right: Piece | None  # dense; None in a tower, where the other tower's output stands for it
    index: np.ndarray  # type: ignore[assignment]  # [left's columns, right's] places in the flattened model


def pieces_of(rows: FeatureRows, field: np.ndarray) -> list[Piece]:
    """`rows` has one leading axis, or a second of length 1. Fields of few levels come first."""
    n_events = len(rows.numbers)
    numbers, column, value = (
        np.ascontiguousarray(part).reshape(n_events, -1) for part in (rows.numbers, *rows.entries)
    )
    bounds, n_numbers = np.arange(n_events + 1, dtype=np.int32) * column.shape[1], numbers.shape[1]
    entries = sparse.csr_array(
        (value.ravel().copy(), column.ravel().copy(), bounds), (n_events, len(field))
    )
    entries.eliminate_zeros()
    # Fields are numbered by their commonest level, so the rarest share a piece.
    piece = np.unique(field[n_numbers:], return_inverse=True)[1].clip(max=MAX_PIECES - 1)
    columns = sorted((n_numbers + np.flatnonzero(piece == j) for j in np.unique(piece)), key=len)
    dense = [Piece(numbers, np.arange(n_numbers))] if n_numbers else []
    return dense + [Piece(entries[:, each], each) for each in columns]


def blocks_of(
    sides: list[list[Piece]], n_events: int, index: CrossedTowers, is_known: np.ndarray
) -> Iterator[WeightBlock]:
    """`index` holds each weight's place, and `is_known` says which ones earlier logs speak of."""
    ones = Piece(np.ones((n_events, 1), np.float32), np.zeros(1, int))
    yield WeightBlock("bias", ones, ones, np.reshape(index.bias, (1, 1)))
    for part, side in zip(("visitor", "item", "pair"), sides, strict=True):
        yield from (WeightBlock(part, p, ones, getattr(index, part)[p.columns, None]) for p in side)
    for part, side in (("left", sides[0]), ("right", sides[1])):
        if (places := getattr(index, part)).size:
            yield from (WeightBlock(part, piece, None, places[piece.columns]) for piece in side)
    for part, side in (("crossed", sides[1]), ("pair_crossed", sides[2])):
        places = getattr(index, part)
        lefts, rights = (
            [piece.before(limit) for piece in pieces if piece.columns[0] < limit]
            for pieces, limit in zip((sides[0], side), places.shape, strict=True)
        )
        for left in lefts:
            for right in rights:
                own = places[np.ix_(left.columns, right.columns)]
                if not sparse.issparse(right.values):
                    yield WeightBlock(part, left, right, own)
                elif not sparse.issparse(left.values):
                    yield WeightBlock(part, right, left, own.T)
                elif (cells := _cells(left, right, is_known[own].ravel())) is not None:
                    yield WeightBlock(part, cells, ones, own.ravel()[cells.columns, None])


def _cells(left: Piece, right: Piece, is_known: np.ndarray) -> Piece | None:
    """The products of two fields' levels that occur, as one field."""
    ours, theirs = left.values, right.values
    n_ours, n_theirs = np.diff(ours.indptr), np.diff(theirs.indptr)
    bounds = np.append(0, np.cumsum(n_ours * n_theirs.astype(np.int64)))
    if not 0 < bounds[-1] <= MAX_CELL_ENTRIES:
        return None
    row = np.repeat(np.arange(len(n_ours)), np.diff(bounds))
    a, b = np.divmod((np.arange(bounds[-1]) - bounds[row]).astype(np.int32), n_theirs[row])
    a, b = a + ours.indptr[row], b + theirs.indptr[row]
    cell = ours.indices[a] * theirs.shape[1] + theirs.indices[b]
    is_used = is_known | (np.bincount(cell, minlength=len(is_known)) > 0)
    if len(cell) < MIN_PER_CELL * is_used.sum() and not is_known.any():
        return None
    code = (np.cumsum(is_used, dtype=np.int32) - 1)[cell]
    parts = ours.data[a] * theirs.data[b], code, bounds.astype(np.int32)
    return Piece(
        sparse.csr_array(parts, (len(n_ours), int(is_used.sum()))), np.flatnonzero(is_used)
    )
