"""A softmax's normaliser over a large catalogue, without holding every item's score."""

import jax
import jax.numpy as jnp

from dualjax.base.aliases import Scalar

ITEMS_PER_BLOCK = 512  # items: a minibatch's scores of this many stay in a core's cache


def log_normaliser(hidden: jax.Array, head: jax.Array, bias: Scalar) -> jax.Array:
    """[contexts] logsumexp(hidden @ head + bias). The gradient computes each block again."""
    n_items = head.shape[1]
    spare = -n_items % ITEMS_PER_BLOCK
    heads = jnp.pad(head.T, ((0, spare), (0, 0))).reshape(-1, ITEMS_PER_BLOCK, len(head))
    biases = jnp.pad(jnp.broadcast_to(bias, n_items), (0, spare), constant_values=-jnp.inf)
    return _over_blocks(hidden, heads, biases.reshape(-1, ITEMS_PER_BLOCK))


@jax.custom_vjp
def _over_blocks(hidden: jax.Array, heads: jax.Array, biases: jax.Array) -> jax.Array:
    def of_block(block: tuple[jax.Array, jax.Array]) -> jax.Array:
        return jax.nn.logsumexp(hidden @ block[0].T + block[1], axis=1)

    return jax.nn.logsumexp(jax.lax.map(of_block, (heads, biases)), axis=0)


def _forward(*inputs: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    normaliser = _over_blocks(*inputs)
    return normaliser, (*inputs, normaliser)


def _backward(saved: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[jax.Array, ...]:
    hidden, heads, biases, normaliser = saved
    # A column of ones lets one product give the gradients of a block's weights and its biases.
    weighted = cotangent[:, None] * jnp.pad(hidden, ((0, 0), (0, 1)), constant_values=1)

    def add_block(
        total: jax.Array, block: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        probability = jnp.exp(hidden @ block[0].T + block[1] - normaliser[:, None])
        return total + probability @ block[0], weighted.T @ probability

    total, parts = jax.lax.scan(add_block, jnp.zeros_like(hidden), (heads, biases))
    return cotangent[:, None] * total, parts[:, :-1].swapaxes(1, 2), parts[:, -1]


_over_blocks.defvjp(_forward, _backward)
