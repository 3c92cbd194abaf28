"""A softmax's normaliser over a large catalogue, without holding every item's score."""

from typing import Any

import jax
import jax.numpy as jnp

BLOCK = 1024  # items: a minibatch's scores of this many stay in a core's cache


def log_normaliser(hidden: jax.Array, head: jax.Array, bias: Any) -> jax.Array:
    """[contexts] logsumexp(hidden @ head + bias). The gradient computes each block again."""
    n_items = head.shape[1]
    spare = -n_items % BLOCK
    heads = jnp.pad(head.T, ((0, spare), (0, 0))).reshape(-1, BLOCK, len(head))
    biases = jnp.pad(jnp.broadcast_to(bias, n_items), (0, spare), constant_values=-jnp.inf)

    @jax.checkpoint
    def of_block(block: tuple[jax.Array, jax.Array]) -> jax.Array:
        return jax.nn.logsumexp(hidden @ block[0].T + block[1], axis=1)

    return jax.nn.logsumexp(jax.lax.map(of_block, (heads, biases.reshape(-1, BLOCK))), axis=0)
