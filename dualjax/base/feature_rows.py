"""The inputs of a model that scores pairs, in NumPy or in JAX."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import sparse

from dualjax.base.aliases import Array
from dualjax.base.backend import take
from dualjax.base.lazy import pytree


@pytree
@dataclass(frozen=True)
class FeatureRows:
    """Encoded features of visitors, of items or of pairs: dense numbers, and then a few entries.

    A model multiplies them from the right. The results' leading axes broadcast against each other,
    so that one visitor meets many items without being copied.

    Attributes:
        width: The number of columns.

    Example:
        >>> shop = sim.Shop(n_items=100).simulate("uniform", 50)
        >>> learnt = dualjax.fit(shop, "likelihood", model="towers", rank=3, max_iterations=1)
        >>> visitors = dualjax.pack(shop, like=learnt).contexts
        >>> (visitors @ learnt.params.left).shape[1], visitors.dense().shape[1] == visitors.width
        (3, True)

    Internal: `at`, `block`, `column`, `entries`, `entries_times`, `first`, `matrix`, `numbers`,
    `picked`, `row`, `some`, `squared`, `table`, `value`.
    """

    block: Array  # [table..., numbers] the first columns
    column: Array  # [table..., entries] from `numbers` on; padding has the value 0
    value: Array  # [table..., entries]
    width: int = field(metadata={"static": True})
    row: Array | None = None  # which rows of the table these are; None for all, in order

    def __matmul__(self, weights: Array) -> Array:
        """[..., k] from [columns, k] weights, which may end before the rarest columns do."""
        block, first = self.block, weights[: self.block.shape[-1]]
        if not (isinstance(block, np.ndarray) and isinstance(weights, np.ndarray)):
            return self._spread(block @ first + self._sum(weights))
        # NumPy would make a small product for each leading index.
        flat = block.reshape(math.prod(block.shape[:-1]), len(first))
        flat = flat * first if len(first) == 1 else np.dot(flat, first)
        total = flat.reshape(*block.shape[:-1], weights.shape[1])
        return self._spread(total + self._sum(weights) if self.column.shape[-1] else total)

    def dense(self) -> Array:
        """[..., width] all columns as an array."""
        n_numbers, xp = self.block.shape[-1], self.block.__array_namespace__()
        hits = self.column[..., None] == xp.arange(n_numbers, self.width)
        return self._spread(
            xp.concat([self.block, (hits * self.value[..., None]).sum(-2)], axis=-1)
        )

    @property
    def numbers(self) -> Array:
        return self._spread(self.block)

    @property
    def entries(self) -> tuple[Array, Array]:
        return self._spread(self.column), self._spread(self.value)

    def entries_times(self, weights: Array) -> Array:
        """`@`, without the dense numbers."""
        return self._spread(self._sum(weights))

    def at(self, row: Array) -> "FeatureRows":
        """Rows of a table with one leading axis. Many share one product over the table."""
        if row.size > len(self.block):
            return replace(self, row=row)
        block, column, value = (take(part, row) for part in (self.block, self.column, self.value))
        return FeatureRows(block, column, value, self.width)

    @property
    def table(self) -> "FeatureRows":
        return replace(self, row=None)

    def some(self, rows: np.ndarray) -> "FeatureRows":
        """Along the first leading axis."""
        return self.table.at(rows if self.row is None else self.row[rows])

    def picked(self, numbers: Array, levels: Array) -> Array:
        """[..., numbers + levels] those of its dense columns, and those of its entries'."""
        xp, hits = self.block.__array_namespace__(), self.column[..., None] == levels
        parts = [self.block[..., numbers], (hits * self.value[..., None]).sum(-2)]
        return self._spread(xp.concat(parts, axis=-1))

    def matrix(self) -> sparse.csr_array:
        """[rows, width] on the host."""
        numbers = sparse.csr_array(self.numbers.reshape(-1, self.block.shape[-1] or 1))
        found = _compressed(*self.entries, self.width)
        numbers.resize(found.shape)
        return found + numbers

    def first(self, width: int) -> "FeatureRows":
        """Without the entries from this column on."""
        column, value = within(self.column, self.value, width)
        return replace(self, column=column, value=value, width=width)

    def squared(self) -> "FeatureRows":
        return replace(self, block=self.block**2, value=self.value**2)

    def _sum(self, weights: Array) -> Array:
        """XLA fuses a sum of a few gathers into one loop, but not a reduction over an axis."""
        column, value = within(self.column, self.value, len(weights))
        is_host = isinstance(column, np.ndarray) and isinstance(weights, np.ndarray)
        if is_host and column.shape[-1] > 8 and column.size * weights.shape[1] > 100_000:
            value = value * np.any(weights, axis=1).take(column)  # most fields are pruned
            found = _compressed(column, value, len(weights)) @ weights
            return found.reshape(*column.shape[:-1], weights.shape[1])
        if not 0 < column.shape[-1] <= 8 or column.size < 1000:
            return (take(weights, column) * value[..., None]).sum(-2)
        places = range(column.shape[-1])
        return sum(take(weights, column[..., j]) * value[..., j, None] for j in places)  # type: ignore[return-value]

    def _spread(self, table: Array) -> Array:
        return table if self.row is None else take(table, self.row)


def is_grid(left: Array, right: Array) -> bool:
    """Whether [rows, 1, ...] visitors all meet the same [1, items, ...], on the host."""
    is_host = isinstance(left, np.ndarray) and isinstance(right, np.ndarray)
    return is_host and left.ndim == right.ndim == 3 and left.shape[1] == len(right) == 1 < len(left)


def dot(left: Array, right: Array) -> Array:
    """`(left * right).sum(-1)`, which on the host never holds all of the products."""
    if is_grid(left, right):
        return left[:, 0] @ right[0].T
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return np.einsum("...k,...k->...", left, right)
    return (left * right).sum(-1)


def _compressed(column: Array, value: Array, width: int) -> sparse.csr_array:
    n_rows, is_entry = int(np.prod(column.shape[:-1])), np.asarray(value != 0)
    bounds = np.append(0, np.cumsum(is_entry.sum(-1)))
    return sparse.csr_array((value[is_entry], column[is_entry], bounds), (n_rows, width))


def within(column: Array, value: Array, limit: int) -> tuple[Array, Array]:
    """The entries, with those from column `limit` on turned into padding."""
    is_inside = column < limit
    return column * is_inside, value * is_inside
