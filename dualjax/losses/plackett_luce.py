"""A list that is drawn slot by slot, each from a softmax over the items that are left."""

import jax
import jax.numpy as jnp

from dualjax.base.aliases import Array

EXCLUDED = -1e30  # the logit of an item that is not allowed; -inf would turn 0 * x into NaN


def without(logits: jax.Array, columns: Array) -> jax.Array:
    """[rows, candidates] logits with each row's [rows, slots] columns excluded; -1 is none."""

    def is_taken(row: Array) -> jax.Array:
        return jnp.zeros(logits.shape[1], bool).at[row].set(True, mode="drop")

    taken = jax.vmap(is_taken)(jnp.where(columns < 0, logits.shape[1], columns))
    return jnp.where(taken, EXCLUDED, logits)


def log_conditionals(logits: jax.Array, listed: Array) -> jax.Array:
    """[rows, slots] ln P(the listed column, given those before it); 0 where that is -1."""
    own = jnp.where(listed < 0, EXCLUDED, jnp.take_along_axis(logits, jnp.maximum(listed, 0), 1))
    rest = jax.nn.logsumexp(without(logits, listed), axis=1, keepdims=True)
    # Adding up what is left, from the bottom, stays exact where the top items hold nearly all.
    left = jnp.logaddexp(jax.lax.cumlogsumexp(own, axis=1, reverse=True), rest)
    return jnp.where(listed < 0, 0, own - left)
