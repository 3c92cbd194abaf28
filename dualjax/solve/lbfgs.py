"""jaxopt's L-BFGS, driven one loss evaluation at a time. The only module that imports jaxopt.

jaxopt's own line searches cost two evaluations an iteration (zoom) or can keep a step that raised
the loss (backtracking), and as inner loops they make every member of a vmap wait for the slowest.
Here each pass of one flat loop asks jaxopt for an update at a trial step size, and keeps it if
it meets the Wolfe conditions. The loss is traced once, which also makes compilation quick.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from dualjax.base.aliases import Array, PyTree, Scalar
from dualjax.base.trees import Parts
from dualjax.solve.solution import RUNNING, Solution, Status

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "JAXopt is no longer maintained")
    from jaxopt import LBFGS

HISTORY = 10
SCALED_HISTORY = 4  # a preconditioned problem needs less, and long vectors make it dear
DECREASE, CURVATURE = 1e-4, 0.9  # the Wolfe constants
STRICT_TRIALS = 10  # trials, after which any sufficient decrease will do
MAX_TRIALS = 30
FLAT_STEPS = 3  # steps in a row that gain only rounding error: converged


class _Search(NamedTuple):
    """The step size to try, within the bracket that earlier trials left."""

    step: jax.Array
    low: jax.Array
    high: jax.Array
    trials: jax.Array | int


class _Loop(NamedTuple):
    point: jax.Array
    state: PyTree  # jaxopt's
    search: _Search
    flat_steps: jax.Array | int
    evaluations: jax.Array | int
    status: jax.Array | int


def minimise(
    loss: Callable[[PyTree], jax.Array],
    start: PyTree,
    max_iterations: Array | int = 200,
    scale: PyTree = None,
) -> Solution:
    """Never ends above the starting loss. Works under `jit` and `vmap`.

    `scale` is about how far each weight must move. The search then runs in those units.

    >>> solution = minimise(lambda x: jnp.sum((x - 3.0) ** 2), jnp.zeros(2))
    >>> solution.params.round(4).tolist()
    [3.0, 3.0]
    """
    parts = Parts.of(start)
    origin, unravel = ravel_pytree(parts.weights)
    units = None if scale is None else ravel_pytree(Parts.of(scale).weights)[0].astype(origin.dtype)
    point = origin if units is None else jnp.zeros_like(origin)

    def at(point: jax.Array) -> Parts:
        return parts.having(unravel(point if units is None else origin + units * point))

    def value(point: jax.Array) -> jax.Array:
        return jnp.asarray(loss(at(point).join()), point.dtype)

    history = HISTORY if units is None else SCALED_HISTORY
    resolution = jnp.finfo(point.dtype).eps
    fresh = _Search._make([*jnp.array([1, 0, jnp.inf], point.dtype), 0])

    def attempt(loop: _Loop) -> _Loop:
        old, search, is_first = loop.state, loop.search, loop.evaluations == 0
        point, new = _solver(jax.value_and_grad(value), search.step, history).update(
            loop.point, old
        )
        move = point - loop.point
        slope, new_slope = jnp.sum(old.grad * move), jnp.sum(new.grad * move)
        gain, noise = old.value - new.value, resolution * jnp.abs(old.value)
        finite = jnp.isfinite(new.value) & jnp.isfinite(new.error)
        decreased = finite & (gain >= jnp.maximum(-DECREASE * slope, 0))
        flattened = (new_slope >= CURVATURE * slope) | (search.trials >= STRICT_TRIALS)
        accept = jnp.where(is_first, finite, decreased & flattened)

        # A pair of negative curvature would spoil the Hessian; the first pass has no pair at all.
        usable = (new.rho_history > 0) & jnp.isfinite(new.rho_history)
        gamma = jnp.where((new_slope > slope) & jnp.isfinite(new.gamma), new.gamma, old.gamma)
        first_step = jnp.minimum(1, 1 / jnp.abs(new.grad).sum()) if units is None else 1.0
        new = new._replace(
            rho_history=jnp.where(usable, new.rho_history, 0),
            gamma=jnp.where(is_first, first_step, gamma),
        )
        is_flat = ~is_first & finite & (jnp.abs(gain) <= noise) & (jnp.abs(slope) <= 4 * noise)
        flat_steps = jnp.where(is_flat, loop.flat_steps + 1, jnp.where(accept, 0, loop.flat_steps))
        status = jnp.select(
            [
                is_first & ~finite,
                (flat_steps >= FLAT_STEPS) | (accept & (new.error == 0)),
                accept & (new.iter_num > max_iterations),
                ~accept & (search.trials >= MAX_TRIALS),
            ],
            list(
                map(int, [Status.FAILED, Status.CONVERGED, Status.MAX_ITERATIONS, Status.STALLED])
            ),
            RUNNING,
        )
        kept = jax.lax.cond(
            accept,
            lambda: (point, new, fresh),
            lambda: (loop.point, old, _narrow(search, decreased, slope, gain)),
        )
        return _Loop._make([*kept, flat_steps, loop.evaluations + 1, status])

    # With no gradient yet, the first pass moves nowhere and so evaluates the starting point.
    blank = _solver(lambda x: (jnp.full((), jnp.nan, x.dtype), jnp.zeros_like(x)), 1.0, history)
    initial = _Loop(point, blank.init_state(point), fresh, 0, 0, RUNNING)
    end = jax.lax.while_loop(lambda loop: loop.status == RUNNING, attempt, initial)
    iterations = jnp.maximum(end.state.iter_num - 1, 0)
    return Solution(at(end.point), end.state.value, end.status, iterations, end.evaluations)


def _solver(
    value_and_grad: Callable[[jax.Array], tuple[jax.Array, jax.Array]], step: Scalar, history: int
) -> LBFGS:
    return LBFGS(
        value_and_grad,
        value_and_grad=True,
        stepsize=lambda _: step,
        history_size=history,
        linesearch="backtracking",  # unused with a given step, and the cheapest to construct
        implicit_diff=False,
        jit=False,
    )


def _narrow(search: _Search, too_short: jax.Array, slope: jax.Array, gain: jax.Array) -> _Search:
    """The next trial: longer, between the two ends, or at the minimum of a fitted parabola."""
    low = jnp.where(too_short, search.step, search.low)
    high = jnp.where(too_short, search.high, search.step)
    parabola = jnp.clip(jnp.nan_to_num(slope / (2 * (slope + gain))), 0.1, 0.5) * high
    step = jnp.where(jnp.isinf(high), 4 * low, jnp.where(low > 0, (low + high) / 2, parabola))
    return _Search(step, low, high, search.trials + 1)
