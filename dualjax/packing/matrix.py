"""Sparse matrices as fixed-shape pytrees, laid out for the two products that training needs."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from dualjax.base.aliases import Array, Scalar
from dualjax.base.backend import matmul, take
from dualjax.data.arrays import HostMatrix

DENSE_UP_TO = 48  # columns
HOT_COLUMNS = 32


class Entries(NamedTuple):
    row: Array  # [entries]
    column: Array  # [entries]
    value: Array  # [entries]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """The busiest columns as a dense block, and the rest as a list of entries.

    Views follow a long tail: of 100 items, 32 hold nine tenths of the non-zero counts.
    """

    block: Array  # [rows, hot]
    width: int = field(metadata={"static": True})
    columns: Array | None = None  # [hot] where the block's columns belong; None if it has them all
    tail: Entries | None = None

    @classmethod
    def of(cls, matrix: HostMatrix) -> "Matrix":
        if not sparse.issparse(matrix):
            return cls(np.asarray(matrix, np.float32), matrix.shape[1])
        matrix = matrix.astype(np.float32, copy=False)
        if matrix.shape[1] <= DENSE_UP_TO:
            return cls.of(matrix.toarray())
        load = np.bincount(matrix.indices, minlength=matrix.shape[1])
        hot = np.sort(np.argsort(-load, kind="stable")[:HOT_COLUMNS]).astype(np.int32)
        entries = matrix.tocoo()
        cold = ~np.isin(entries.col, hot)
        row, column = (index[cold].astype(np.int32) for index in (entries.row, entries.col))
        tail = Entries(row, column, entries.data[cold])
        return cls(matrix[:, hot].toarray(), matrix.shape[1], hot, tail)

    def __matmul__(self, weights: Array) -> jax.Array:
        if self.columns is None or self.tail is None:
            return matmul(self.block, weights)
        row, column, value = self.tail
        hot = matmul(self.block, take(weights, self.columns))
        return _add(hot, row, take(weights, column) * value[:, None])

    def dense(self) -> jax.Array:
        if self.tail is None:
            return jnp.asarray(self.block)
        row, column, value = self.tail
        whole = jnp.zeros((len(self.block), self.width), self.block.dtype)
        return whole.at[:, self.columns].set(self.block).at[row, column].add(value)


class Tiles(NamedTuple):
    """A sparse matrix with its rows cut into tiles of equal width.

    XLA's CPU backend fuses a sum of a few gathers into one loop, but not a reduction over an
    axis, so the places in a tile are separate arrays.
    """

    row: Array  # [tiles]
    column: tuple[Array, ...]  # width x [tiles]
    value: tuple[Array, ...]  # width x [tiles]

    @classmethod
    def of(cls, matrix: sparse.csr_array, width: int) -> "Tiles":
        n_entries = np.diff(matrix.indptr)
        n_tiles = -(-n_entries // width)
        slack = (n_tiles * width - n_entries).astype(np.int32)
        place = np.repeat(np.cumsum(slack, dtype=np.int32) - slack, n_entries)
        place += np.arange(matrix.nnz, dtype=np.int32)

        def spread(values: np.ndarray, dtype: type) -> tuple[np.ndarray, ...]:
            tiles: np.ndarray = np.zeros(n_tiles.sum() * width, dtype)
            tiles[place] = values
            return tuple(tiles.reshape(-1, width).T)

        row = np.repeat(np.arange(len(n_tiles), dtype=np.int32), n_tiles)
        # The product is bound by memory, and counts and small indices fit in 16 bits.
        are_counts = np.array_equal(matrix.data, np.clip(matrix.data, 0, 2**16 - 1).round())
        columns = spread(matrix.indices, np.uint16 if matrix.shape[1] < 2**15 else np.int32)
        return cls(row, columns, spread(matrix.data, np.uint16 if are_counts else np.float32))

    def times(self, vector: jax.Array, n_rows: int) -> jax.Array:
        tiles = sum(take(vector, c) * v for c, v in zip(self.column, self.value, strict=True))
        return _add(jnp.zeros(n_rows, jnp.result_type(tiles)), self.row, tiles)


class Pairs(NamedTuple):
    """The Kronecker product of each row's context and action, and its transpose.

    It gives a linear model's score of the logged action without scoring the other items. The
    transpose turns the gradient's scatter into a gather, which is three times as fast.
    """

    forward: Tiles  # [rows, features x items]
    backward: Tiles

    @classmethod
    def of(cls, contexts: sparse.csr_array, action: np.ndarray, n_items: int) -> "Pairs":
        """From each row's context and action."""
        cell = contexts.indices * n_items + np.repeat(action, np.diff(contexts.indptr))
        shape = len(action), contexts.shape[1] * n_items
        product = sparse.csr_array((contexts.data, cell, contexts.indptr), shape=shape)
        return cls(Tiles.of(product, 4), Tiles.of(product.T.tocsr(), 8))


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def pair_scores(pairs: Pairs, weights: jax.Array, n_rows: int, n_weights: int) -> jax.Array:
    """[rows], from the flattened weights."""
    return pairs.forward.times(weights, n_rows)


pair_scores.defvjp(
    lambda pairs, weights, n_rows, _: (pairs.forward.times(weights, n_rows), pairs),
    lambda _, n_weights, pairs, cotangent: (None, pairs.backward.times(cotangent, n_weights)),
)


def _add(array: jax.Array, index: Array, values: Scalar) -> jax.Array:
    return array.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)
