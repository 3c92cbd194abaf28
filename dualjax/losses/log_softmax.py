"""log_softmax(hidden @ head + bias)[context, action], by routes that suit a CPU."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp

from dualjax.base.aliases import Array, Scalar
from dualjax.base.backend import VECTOR, matmul, take
from dualjax.packing.bands import Band, Bands
from dualjax.packing.tiles import Tiled

Link: TypeAlias = Callable[[jax.Array], jax.Array]
Head: TypeAlias = tuple[jax.Array, Scalar]  # with its bias


def of_few_items(
    head: jax.Array, bias: Scalar, hidden: Array, context: Array, action: Array
) -> jax.Array:
    """A few items would not fill the CPU's vectors, so those run along the contexts."""
    # XLA would fold the transposition into the product, which is then half as fast.
    logits = matmul(head.T, jax.lax.optimization_barrier(hidden.T))
    logits = logits + jnp.expand_dims(bias, 1) if jnp.ndim(bias) else logits
    logit = take(logits.ravel(), action * len(hidden) + context)
    return _normalised(logit, logits, 0, len(logits), context)


def of_tiles(
    head: jax.Array, bias: Scalar, contexts: Tiled, context: Array, action: Array
) -> jax.Array:
    """Copies of the last item fill each context's scores up to whole vectors."""
    n_items = head.shape[1]
    spare = 0, -n_items % VECTOR
    logits = contexts.times(jnp.pad(head, ((0, 0), spare), "edge"), contexts.n_rows)
    logits = logits + jnp.pad(bias, spare, "edge") if jnp.ndim(bias) else logits
    # With both uses going through `cells`, the gradient is one table: the scaled exponentials, to
    # which each row's slope is added in place.
    cells = logits.ravel()
    logit = take(cells, context * logits.shape[1] + action)
    return _normalised(logit, cells.reshape(logits.shape), 1, n_items, context)


def of_bands(head: jax.Array, bias: Scalar, bands: Bands) -> jax.Array:
    """One band of contexts at a time, whose scores then stay in the cache."""
    return bands.map(lambda band: of_tiles(head, bias, *band))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def sum_over_bands(link: Link, model: Head, factors: jax.Array, bands: Band) -> jax.Array:
    """The sum of factor * link(ln pi). `factors` and `bands` have a leading axis of bands."""
    return jnp.sum(factors * jax.lax.map(lambda band: link(of_tiles(*model, *band)), bands))


@sum_over_bands.defjvp
def _in_one_pass(link: Link, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """A sum's gradient need not wait for the other rows. So each band's is taken at once, from
    exponentials that are still in the cache, and no table of all contexts is ever stored."""
    model, factors, bands = primals

    def add_band(slopes: Head, one: tuple[jax.Array, Band]) -> tuple[Head, jax.Array]:
        factor, band = one
        values, pull_back = jax.vjp(lambda head, bias: link(of_tiles(head, bias, *band)), *model)
        return jax.tree.map(jnp.add, slopes, pull_back(factor)), values

    slopes, values = jax.lax.scan(add_band, jax.tree.map(jnp.zeros_like, model), (factors, bands))
    changes = map(jnp.multiply, (*slopes, values), (*tangents[0], tangents[1]))
    return jnp.sum(factors * values), sum(map(jnp.sum, changes), jnp.zeros((), values.dtype))


def _normalised(
    logit: jax.Array, logits: jax.Array, axis: int, n_items: int, context: Array
) -> jax.Array:
    """The items are the first `n_items` along `axis`."""
    peak = jax.lax.stop_gradient(logits).max(axis)
    shifted = logits - jnp.expand_dims(peak, axis)
    if n_items < logits.shape[axis]:
        shifted += jnp.where(jnp.arange(logits.shape[axis]) < n_items, 0, -jnp.inf)
    normaliser = jnp.log(jnp.exp(shifted).sum(axis))
    return logit - take(peak, context) - take(normaliser, context)
