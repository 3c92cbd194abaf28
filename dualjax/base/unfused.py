"""Keeping XLA's CPU backend from fusions that slow a loop down."""

import jax
import jax.numpy as jnp
import numpy as np

from dualjax.base.aliases import Array
from dualjax.base.backend import add_at


@jax.custom_jvp
def beside_reduction(x: Array) -> jax.Array:
    """`x`, which goes into a sum or a maximum, or comes out of one.

    XLA hands a reduction to a library, together with the arithmetic around it, which that library
    does several times as slowly. It stops at a `where`.
    """
    return jnp.where(x == 0, 0, x)


beside_reduction.defjvps(lambda tangent, *_: tangent)


def before_gathering(table: jax.Array) -> jax.Array:
    """`table`, which XLA would otherwise compute anew in every gather from it.

    It cannot fuse a scatter, here of two zeros. A single one would become a slice, which it can.
    """
    cells = table.ravel() if table.ndim == 2 else table  # as its maker has them, or XLA would copy
    return add_at(cells, np.array([0, len(cells) - 1]), 0).reshape(table.shape)
