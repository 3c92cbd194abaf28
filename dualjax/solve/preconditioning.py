"""A solver's steps in rounds, each in units that even out the loss's curvature where it starts.

Among counts, some features and items are a thousand times as common as others, and so the loss
curves a thousand times as much along their weights. The curvature is probed with gradients alone,
so any loss will do. All weights of an item move together, which gives the sums of the rows of that
item's Hessian: for inputs that are never negative, a bound on it. Items move up or down at random,
since a softmax does not feel a shift of them all.

On standardised or signed inputs it gains nothing.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import block_diag

from dualjax.base.aliases import Array, PyTree
from dualjax.base.trees import Parts
from dualjax.solve.solution import Solution, Status

Function: TypeAlias = Callable[[PyTree], jax.Array]
Solver: TypeAlias = Callable[[Function, PyTree, Array | int, PyTree], Solution]

FIRST_ROUND = 5  # iterations. Each round is twice as long as the last
NEAR_ROUND = 30  # the shortest near the minimum, as after a warm start: the curvature lasts there
NEAR = 0.01  # a point is near if a step should gain less than this share of the loss
REACH = 1e-3  # of a probe, along each weight
FLOOR = 1e-4  # of the mean curvature: a weight that no row feels must not fly off


def in_rounds(
    solve: Solver, loss: Function, start: PyTree, max_iterations: Array | int, _: PyTree
) -> Solution:
    """`solve`, with a `scale` of its own. `start` is a pytree of floats."""

    def play(old: Solution) -> Solution:
        units, is_near = _probe(loss, old.params)
        length = jnp.maximum(FIRST_ROUND + old.iterations, NEAR_ROUND * is_near)
        new = solve(loss, old.params, jnp.minimum(length, max_iterations - old.iterations), units)
        evaluations = old.evaluations + new.evaluations + len(old.parts.weights) + 1
        return replace(new, iterations=old.iterations + new.iterations, evaluations=evaluations)

    def goes_on(found: Solution) -> Array | bool:
        return (found.status == Status.MAX_ITERATIONS) & (found.iterations < max_iterations)

    unknown, counts = jnp.nan * ravel_pytree(start)[0][0], np.array([Status.MAX_ITERATIONS, 0, 0])
    return jax.lax.while_loop(goes_on, play, Solution(Parts.of(start), unknown, *counts))


def _probe(loss: Function, params: PyTree) -> tuple[PyTree, jax.Array]:
    """One over the root of each weight's curvature, from a probe for each array of weights; and
    whether the minimum is near."""
    point, unravel = ravel_pytree(params)
    probes = block_diag(*map(_signs, jax.tree.leaves(params))).astype(point.dtype)
    points = point + REACH * jnp.pad(probes, ((1, 0), (0, 0)))
    values, slopes = jax.lax.map(jax.value_and_grad(lambda at: loss(unravel(at))), points)
    curvature = jnp.abs(((slopes[1:] - slopes[0]) * probes).sum(0)) / REACH
    units = (curvature + FLOOR * curvature.mean()) ** -0.5
    units = jnp.where(jnp.isfinite(units), units, 1)
    return unravel(units), jnp.sum((units * slopes[0]) ** 2) / 2 < NEAR * jnp.abs(values[0])


def _signs(weights: Array) -> jax.Array:
    """Flat: one for each place on the last axis, which is the items'."""
    signs = np.random.default_rng(0).choice([-1, 1], np.shape(weights)[-1:])
    return jnp.broadcast_to(signs, np.shape(weights)).ravel()
