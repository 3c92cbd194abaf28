"""Sparse matrices as fixed-shape pytrees, laid out for the two products that training needs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from dualjax.base.aliases import Array, Scalar
from dualjax.base.backend import add_at, matmul, take
from dualjax.data.arrays import HostMatrix
from dualjax.packing.by_section import by_section
from dualjax.packing.tiles import Tiled, compact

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
    tiled: Tiled | None = None  # instead of both; the block then has no columns
    # Of so many matrices, each with its own indices, whose arrays lie end to end.
    n_sections: int = field(default=1, metadata={"static": True})

    @classmethod
    def of(cls, matrix: HostMatrix, tiled: bool = False) -> "Matrix":
        if not sparse.issparse(matrix):
            return cls(np.asarray(matrix, np.float32), matrix.shape[1])
        matrix = matrix.astype(np.float32, copy=False)
        if matrix.shape[1] <= DENSE_UP_TO:
            return cls.of(matrix.toarray())
        if tiled:
            no_block = np.zeros((matrix.shape[0], 0), np.float32)
            return cls(no_block, matrix.shape[1], tiled=Tiled.of(matrix))
        load = np.bincount(matrix.indices, minlength=matrix.shape[1])
        hot = np.sort(np.argsort(-load, kind="stable")[:HOT_COLUMNS]).astype(np.int32)
        entries = matrix.tocoo()
        cold = ~np.isin(entries.col, hot)
        row, column = (index[cold].astype(np.int32) for index in (entries.row, entries.col))
        tail = Entries(row, column, entries.data[cold])
        return cls(matrix[:, hot].toarray(), matrix.shape[1], hot, tail)

    @property
    def is_dense(self) -> bool:
        return self.tail is None and self.tiled is None

    def __matmul__(self, weights: Array) -> jax.Array:
        if self.n_sections > 1:
            return self._by_section(lambda section: section @ weights)
        if self.tiled is not None:
            return self.tiled.times(weights, len(self.block))
        if self.columns is None or self.tail is None:
            return matmul(self.block, weights)
        row, column, value = self.tail
        hot = matmul(self.block, take(weights, self.columns))
        return add_at(hot, row, take(weights, column) * value[:, None])

    def dense(self) -> jax.Array:
        if self.n_sections > 1:
            return self._by_section(Matrix.dense)
        if self.tiled is not None:
            return self @ jnp.eye(self.width, dtype=self.block.dtype)
        if self.tail is None:
            return jnp.asarray(self.block)
        row, column, value = self.tail
        whole = jnp.zeros((len(self.block), self.width), self.block.dtype)
        return whole.at[:, self.columns].set(self.block).at[row, column].add(value)

    def _by_section(self, function: Callable[["Matrix"], jax.Array]) -> jax.Array:
        return by_section(self.n_sections, function, replace(self, n_sections=1))


def to_pairs(
    inputs: sparse.csr_array, context: np.ndarray, action: np.ndarray, n_items: int, lanes: int = 1
) -> Tiled:
    """The Kronecker product of each row's context and action: [rows, features x items].

    It gives a linear model's score of the logged action without scoring the other items. The
    contexts gain a last feature that is always 1, for the bias.
    """
    ones = sparse.csr_array(np.ones((inputs.shape[0], 1), np.float32))
    contexts = sparse.hstack([inputs, ones], "csr")
    contexts.data = compact(contexts.data)
    contexts = contexts[context]
    cell = contexts.indices * n_items + np.repeat(action, np.diff(contexts.indptr))
    shape = len(action), contexts.shape[1] * n_items
    product = sparse.csr_array((contexts.data, cell, contexts.indptr), shape=shape)
    return Tiled.of(product, lanes, 4 if lanes == 1 else 8)


def pair_scores(weights: jax.Array, bias: Scalar, n_rows: int, pairs: Tiled) -> jax.Array:
    """[rows], from [features, items]."""
    table = jnp.append(weights, jnp.broadcast_to(bias, weights.shape[1]))
    return pairs.times(table[:, None], -(-n_rows // pairs.lanes)).ravel()[:n_rows]
