"""A softmax over a few items, laid out so that a CPU's vectors run along the contexts."""

import jax
import jax.numpy as jnp

from dualjax.base.aliases import Array, Scalar
from dualjax.base.backend import matmul, take


def narrow_log_softmax(
    hidden: Array, head: jax.Array, bias: Scalar, context: Array, action: Array
) -> jax.Array:
    """[rows] log_softmax(hidden @ head + bias)[context, action]."""
    # XLA would fold the transposition into the product, which is then half as fast.
    logits = matmul(head.T, jax.lax.optimization_barrier(hidden.T))
    if jnp.ndim(bias):
        logits += jnp.expand_dims(bias, 1)
    peak = jax.lax.stop_gradient(logits).max(0)
    normaliser = jnp.log(jnp.exp(logits - peak).sum(0))
    logged = take(logits.ravel(), action * len(hidden) + context)
    return logged - take(peak, context) - take(normaliser, context)
