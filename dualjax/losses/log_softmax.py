"""log_softmax(hidden @ head + bias)[context, action], by two routes that suit a CPU."""

import jax
import jax.numpy as jnp

from dualjax.base.aliases import Array, Scalar
from dualjax.base.backend import matmul, take
from dualjax.packing.bands import Band, Bands


def of_few_items(
    head: jax.Array, bias: Scalar, hidden: Array, context: Array, action: Array
) -> jax.Array:
    """A few items would not fill the CPU's vectors, so those run along the contexts."""
    # XLA would fold the transposition into the product, which is then half as fast.
    logits = matmul(head.T, jax.lax.optimization_barrier(hidden.T))
    logits = logits + jnp.expand_dims(bias, 1) if jnp.ndim(bias) else logits
    return _logged(logits, 0, action * len(hidden) + context, context)


def of_many_contexts(head: jax.Array, bias: Scalar, n_contexts: int, bands: Bands) -> jax.Array:
    """One band of contexts at a time, whose scores then stay in the cache."""

    def of_band(band: Band) -> jax.Array:
        logits = band.contexts.times(head, -(-n_contexts // bands.number))
        logits = logits + bias if jnp.ndim(bias) else logits
        return _logged(logits, 1, band.row * head.shape[1] + band.column, band.row)

    return bands.map(of_band)


def _logged(logits: jax.Array, item_axis: int, cell: Array, context: Array) -> jax.Array:
    peak = jax.lax.stop_gradient(logits).max(item_axis)
    normaliser = jnp.log(jnp.exp(logits - jnp.expand_dims(peak, item_axis)).sum(item_axis))
    return take(logits.ravel(), cell) - take(peak, context) - take(normaliser, context)
