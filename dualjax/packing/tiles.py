"""The sparse product that training spends its time in, with its own gradient and batching rule."""

from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from scipy import sparse

from dualjax.base.aliases import Array, PyTree
from dualjax.base.backend import add_at, matmul, take
from dualjax.base.unfused import before_gathering


class Tiles(NamedTuple):
    """A sparse matrix with its rows cut into tiles of equal width. An entry has one or more lanes.

    XLA's CPU backend fuses a sum of a few gathers into one loop, but not a reduction over an
    axis, so the places in a tile are separate arrays.
    """

    row: Array | None  # [tiles]; None if each row has one, in order
    column: tuple[Array, ...]  # width x [tiles]
    value: tuple[Array, ...]  # width x [tiles, lanes]
    first: "Tiles | None" = None  # each row's first tile, whose sum needs no scatter

    @classmethod
    def of(
        cls, entries: sparse.csr_array, values: np.ndarray, width: int, by_column: bool
    ) -> "Tiles":
        """`entries` holds row numbers of `values`, whose first row is the zeros that fill tiles.

        `by_column` orders the tiles so that a table too long for the cache is read only once.
        Otherwise every row has a `first`, even an empty one.
        """
        n_entries = np.diff(entries.indptr)
        n_tiles = np.maximum(-(-n_entries // width), not by_column)
        slack = (n_tiles * width - n_entries).astype(np.int32)
        place = np.repeat(np.cumsum(slack, dtype=np.int32) - slack, n_entries)
        place += np.arange(entries.nnz, dtype=np.int32)

        def spread(numbers: np.ndarray) -> np.ndarray:
            tiles = np.zeros(n_tiles.sum() * width, np.int32)
            tiles[place] = numbers
            return tiles.reshape(-1, width)

        row = np.repeat(np.arange(len(n_tiles), dtype=np.int32), n_tiles)
        column, entry = spread(entries.indices), spread(entries.data)
        column = column.astype(np.uint16 if entries.shape[1] < 2**15 else np.int32)

        def chosen(tiles: np.ndarray) -> Tiles:
            columns, numbers = (table.take(tiles, axis=0).T for table in (column, entry))
            return cls(row[tiles], tuple(columns.copy()), tuple(values.take(numbers, axis=0)))

        if by_column:
            return chosen(np.argsort(column[:, 0], kind="stable"))
        is_first = np.diff(row, prepend=-1) > 0
        first = chosen(np.flatnonzero(is_first))._replace(row=None)
        return chosen(np.flatnonzero(~is_first))._replace(first=first)


class Tiled(NamedTuple):
    """A sparse matrix and its transpose, which turns the gradient's scatter into a gather."""

    forward: Tiles
    backward: Tiles

    @classmethod
    def of(cls, matrix: sparse.csr_array, lanes: int = 1, width: int = 8) -> "Tiled":
        """With `lanes`, an entry is a strip: one column of that many neighbouring rows."""
        n_groups, n_columns = -(-matrix.shape[0] // lanes), matrix.shape[1]
        ends = np.pad(matrix.indptr, (0, n_groups * lanes - matrix.shape[0]), "edge")
        whole = compact(matrix.data), matrix.indices, ends
        strips = sparse.csr_array(whole, (n_groups * lanes, n_columns)).tobsr((lanes, 1))
        values, columns, starts = _in_bytes(strips.data[..., 0], strips.indices, strips.indptr)
        values = np.pad(values, ((1, 0), (0, 0)))
        numbers = np.arange(1, len(values), dtype=np.int32)
        entries = sparse.csr_array((numbers, columns, starts), (n_groups, n_columns))
        forward = Tiles.of(entries, values, width, by_column=False)
        return cls(forward, Tiles.of(entries.T.tocsr(), values, 8, by_column=True))

    @property
    def lanes(self) -> int:
        return self.forward.value[0].shape[-1]

    @property
    def n_rows(self) -> int:
        """Or of strips, with any padding."""
        assert self.forward.first is not None
        return len(self.forward.first.column[0])

    def times(self, table: Array, n_rows: int) -> jax.Array:
        """[n_rows, k] from [columns, k]; or with lanes, [n_rows, lanes] from [columns, 1]."""
        return _bind(self, jnp.asarray(table), (n_rows, max(table.shape[-1], self.lanes)))


def compact(values: np.ndarray) -> np.ndarray:
    """The product is bound by memory, and counts fit in one or two bytes."""
    if values.dtype in (np.uint8, np.uint16):
        return values
    if not np.array_equal(values, np.clip(values, 0, 2**16 - 1).round()):
        return values.astype(np.float32, copy=False)
    return values.astype(np.uint8 if values.max(initial=0) < 2**8 else np.uint16)


def _in_bytes(
    values: np.ndarray, columns: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A CSR matrix's arrays, with a rare count above 255 split among several entries.

    One keen user would otherwise double the bytes of all, and call for a program of its own.
    """
    if values.dtype != np.uint16:
        return values, columns, starts
    n_parts = np.maximum(-(-values.max(1).astype(np.int32) // 255), 1)
    if n_parts.mean() > 1.2:
        return values, columns, starts
    ends, entry = np.append(0, np.cumsum(n_parts)), np.repeat(np.arange(len(values)), n_parts)
    taken = (255 * (np.arange(len(entry)) - ends[entry])).astype(np.uint16)[:, None]
    parts = np.minimum(np.maximum(values[entry], taken) - taken, 255).astype(np.uint8)
    return parts, columns[entry], ends[starts].astype(starts.dtype)


def _bind(tiled: Tiled, table: jax.Array, ends: tuple[int, int]) -> jax.Array:
    leaves, structure = jax.tree.flatten(tiled)
    return _product.bind(table, *leaves, structure=structure, ends=ends)


def _multiply(
    table: jax.Array, *leaves: jax.Array, structure: PyTree, ends: tuple[int, int]
) -> jax.Array:
    """`table` is [columns, any axes of members, k]. `ends` are the result's outer two sizes."""
    tiles = jax.tree.unflatten(structure, leaves).forward
    # Or XLA would widen the small integers once, outside the solver's loop.
    table, tiles = jax.lax.optimization_barrier((table, tiles))
    if (lanes := tiles.value[0].shape[1]) > 1:
        table = jnp.broadcast_to(table, (*table.shape[:-1], lanes))  # so that its gathers fuse
    table = before_gathering(table)

    def sums(tiles: Tiles) -> jax.Array:
        members = range(1, table.ndim - 1)
        products = (
            take(table, column) * jnp.expand_dims(value.astype(table.dtype), members)
            for column, value in zip(tiles.column, tiles.value, strict=True)
        )
        found = reduce(jnp.add, products)
        if ends[1] < found.shape[-1]:  # a gradient, to which all lanes add
            return matmul(found, jnp.ones(found.shape[-1], found.dtype))[..., None]
        return found

    result = jnp.zeros((ends[0], *table.shape[1:-1], ends[1]), table.dtype)
    if tiles.first is None:
        return add_at(result, tiles.row, sums(tiles))
    # Padding may have left more first tiles than rows, or fewer.
    found = add_at(sums(tiles.first), tiles.row, sums(tiles))[: ends[0]]
    return result.at[: len(found)].set(found)


def _differentiated(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...], **static: PyTree
) -> tuple[jax.Array, jax.Array]:
    """The product is linear in the table, and the matrix is data."""
    tangent = ad.instantiate_zeros(tangents[0])
    return _product.bind(*primals, **static), _product.bind(tangent, *primals[1:], **static)


def _transposed(
    cotangent: jax.Array, table: PyTree, *leaves: jax.Array, structure: PyTree, ends: object
) -> list[jax.Array | None]:
    forward, backward = jax.tree.unflatten(structure, leaves)
    shape, cotangent = table.aval.shape, ad.instantiate_zeros(cotangent)
    gradient = _bind(Tiled(backward, forward), cotangent, (shape[0], shape[-1]))
    return [gradient, *[None] * len(leaves)]


def _batched(
    arguments: tuple[jax.Array, ...], axes: tuple[int | None, ...], **static: PyTree
) -> tuple[jax.Array, int]:
    """Members that share the matrix lie side by side, so that one pass over it serves them all."""
    if axes[0] is None or any(axis is not None for axis in axes[1:]):  # a matrix each
        return jax.vmap(partial(_multiply, **static), axes)(*arguments), 0
    return _product.bind(jnp.moveaxis(arguments[0], axes[0], 1), *arguments[1:], **static), 1


# A primitive, because a custom_vjp has no forward mode and a custom_vmap no transpose.
_product = Primitive("tiled_product")
_product.def_impl(jax.jit(_multiply, static_argnames=("structure", "ends")))
_product.def_abstract_eval(
    lambda table, *_, structure, ends: table.update(shape=(ends[0], *table.shape[1:-1], ends[1]))
)
mlir.register_lowering(_product, mlir.lower_fun(_multiply, multiple_results=False))
ad.primitive_jvps[_product] = _differentiated
ad.primitive_transposes[_product] = _transposed
batching.primitive_batchers[_product] = _batched
