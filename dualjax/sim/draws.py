"""Random draws for many users at once, addressed by (seed, user, step).

The users' lanes are always the last axis, along which a CPU's vectors run.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from dualjax.base.backend import matmul, take
from dualjax.base.errors import check_count


def stream(seed: int, purpose: str) -> np.ndarray:
    """The key of a population. Logs and A/B tests never share users, even at one seed."""
    check_count("seed", seed, 0, 2**63 - 1)
    return np.random.SeedSequence([seed, *purpose.encode()]).generate_state(2)


def uniform(key: jax.Array, user: jax.Array, step: jax.Array, slots: np.ndarray) -> jax.Array:
    """[slots, lanes] numbers strictly between 0 and 1.

    A counter hash, because `jax.random` with a key per lane takes a third of a CPU simulation.
    """
    person = _mix(_mix(user.astype(jnp.uint32)) ^ key[0])
    moment = _mix(person + _mix(step.astype(jnp.uint32) ^ key[1]))
    bits = _mix(_mix(moment + slots.astype(np.uint32)[:, None] * 0x9E3779B9) ^ person)
    return ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23


def categorical(weights: jax.Array, uniform: jax.Array) -> jax.Array:
    """[draws, lanes] items by [items, lanes] weights, from [draws, 2, lanes] uniform numbers.

    Drawing a group of about sqrt(n) items and then one of them avoids a scan over all n.
    """
    n_items, n_lanes = weights.shape
    size = math.isqrt(n_items - 1) + 1
    groups = jnp.pad(weights, ((0, -n_items % size), (0, 0))).reshape(-1, size, n_lanes)
    group = _invert(groups.sum(1)[:, None], uniform[:, 0])
    place = (group * size + jnp.arange(size)[:, None, None]) * n_lanes + jnp.arange(n_lanes)
    return group * size + _invert(take(groups.ravel(), place), uniform[:, 1])


def cumsum(values: jax.Array) -> jax.Array:
    """Along a short first axis, where a matrix product is several times faster than a scan."""
    size = len(values)
    return matmul(np.tri(size, dtype=np.float32), values.reshape(size, -1)).reshape(values.shape)


def _invert(weights: jax.Array, uniform: jax.Array) -> jax.Array:
    total = cumsum(weights)
    index = (total <= uniform * total[-1]).sum(0, dtype=jnp.int32)
    return jnp.minimum(index, len(weights) - 1)


def _mix(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection in which every bit affects every bit."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
