"""The sparse product that training spends its time in, with its own gradient and batching rule."""

from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from scipy import sparse

from dualjax.base.aliases import Array, PyTree, Scalar
from dualjax.base.backend import matmul, take


class Tiles(NamedTuple):
    """A sparse matrix with its rows cut into tiles of equal width. An entry has one or more lanes.

    XLA's CPU backend fuses a sum of a few gathers into one loop, but not a reduction over an
    axis, so the places in a tile are separate arrays.
    """

    row: Array  # [tiles]
    column: tuple[Array, ...]  # width x [tiles]
    value: tuple[Array, ...]  # width x [tiles, lanes]

    @classmethod
    def of(
        cls, entries: sparse.csr_array, values: np.ndarray, width: int, by_column: bool
    ) -> "Tiles":
        """`entries` holds row numbers of `values`, whose first row is the zeros that fill tiles.

        `by_column` orders the tiles so that a table too long for the cache is read only once.
        """
        n_entries = np.diff(entries.indptr)
        n_tiles = -(-n_entries // width)
        slack = (n_tiles * width - n_entries).astype(np.int32)
        place = np.repeat(np.cumsum(slack, dtype=np.int32) - slack, n_entries)
        place += np.arange(entries.nnz, dtype=np.int32)

        def spread(numbers: np.ndarray) -> np.ndarray:
            tiles = np.zeros(n_tiles.sum() * width, np.int32)
            tiles[place] = numbers
            return tiles.reshape(-1, width)

        row = np.repeat(np.arange(len(n_tiles), dtype=np.int32), n_tiles)
        column, entry = spread(entries.indices), spread(entries.data)
        if by_column:
            order = np.argsort(column[:, 0], kind="stable")
            row, column, entry = row[order], column[order], entry[order]
        column = column.T.astype(np.uint16 if entries.shape[1] < 2**15 else np.int32, order="C")
        return cls(row, tuple(column), tuple(values.take(entry.T, axis=0)))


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
        values = np.pad(strips.data[..., 0], ((1, 0), (0, 0)))
        numbers = np.arange(1, len(values), dtype=np.int32)
        entries = sparse.csr_array((numbers, strips.indices, strips.indptr), (n_groups, n_columns))
        forward = Tiles.of(entries, values, width, by_column=False)
        return cls(forward, Tiles.of(entries.T.tocsr(), values, 8, by_column=True))

    @property
    def lanes(self) -> int:
        return self.forward.value[0].shape[-1]

    def times(self, table: Array, n_rows: int) -> jax.Array:
        """[n_rows, k] from [columns, k]; or with lanes, [n_rows, lanes] from [columns, 1]."""
        return _bind(self, jnp.asarray(table), (n_rows, max(table.shape[-1], self.lanes)))


def add_at(array: jax.Array, index: Array, values: Scalar) -> jax.Array:
    return array.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def compact(values: np.ndarray) -> np.ndarray:
    """The product is bound by memory, and counts fit in one or two bytes."""
    if not np.array_equal(values, np.clip(values, 0, 2**16 - 1).round()):
        return values.astype(np.float32, copy=False)
    return values.astype(np.uint8 if values.max(initial=0) < 2**8 else np.uint16)


def _bind(tiled: Tiled, table: jax.Array, ends: tuple[int, int]) -> jax.Array:
    leaves, structure = jax.tree.flatten(tiled)
    return _product.bind(table, *leaves, structure=structure, ends=ends)


def _multiply(
    table: jax.Array, *leaves: jax.Array, structure: PyTree, ends: tuple[int, int]
) -> jax.Array:
    """`table` is [columns, any axes of members, k]. `ends` are the result's outer two sizes."""
    tiles = jax.tree.unflatten(structure, leaves).forward
    values = tiles.value
    if values[0].shape[1] > 1:  # or XLA would widen the bytes once, outside the solver's loop
        table, values = jax.lax.optimization_barrier((table, values))
    # A write of nothing, which XLA cannot fuse: it would compute the table anew in every gather.
    table = add_at(table, jnp.zeros_like(tiles.row[:1]) * tiles.row[:1], 0)
    members = range(1, table.ndim - 1)
    products = (
        take(table, column) * jnp.expand_dims(value.astype(table.dtype), members)
        for column, value in zip(tiles.column, values, strict=True)
    )
    sums = reduce(jnp.add, products)
    if ends[1] < sums.shape[-1]:  # a gradient, to which all lanes add
        sums = matmul(sums, jnp.ones(sums.shape[-1], sums.dtype))[..., None]
    return add_at(jnp.zeros((ends[0], *sums.shape[1:]), table.dtype), tiles.row, sums)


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
