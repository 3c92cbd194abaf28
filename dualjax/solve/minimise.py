"""The solver as a pure function, which `fit` and the user's own `jit` and `vmap` share."""

from functools import partial

import jax
import numpy as np

from dualjax.base.aliases import Array, HParams, PyTree
from dualjax.base.backend import on_cpu
from dualjax.base.errors import InputError, check_count
from dualjax.base.in_turn import in_turn
from dualjax.base.trees import Parts, is_array
from dualjax.data.log import Log
from dualjax.losses.compose import LossFunction
from dualjax.losses.objective import Objective
from dualjax.models.protocol import trainable
from dualjax.packing.batch import Batch
from dualjax.packing.sections import first_copy
from dualjax.solve import lbfgs
from dualjax.solve.solution import Solution

IN_TURN_FROM = 150_000  # numbers in a problem: members side by side then outgrow the cache


def minimise(
    loss: LossFunction,
    params: PyTree,
    batch: Batch,
    hparams: HParams | None = None,
    *,
    max_iterations: Array | int = 200,
    scale: PyTree = None,
) -> Solution:
    """Minimises a loss with L-BFGS. It is pure, so it works under `jit` and nested `vmap`.

    It never ends above the starting loss. A member of a `vmap` that fails says so in its status,
    and leaves the others alone. No gradient passes through the solution.

    Args:
        loss: A `Loss`, or any function of `(params, batch, hparams)`.
        params: The model to start from. Its floats are trained.
        batch: One log from `pack`. Map over the leading axis of several.
        hparams: Numbers by name. `l2` and `prior` add their penalties; a name that nothing reads
            is refused.
        max_iterations: The most steps to take.
        scale: A preconditioner, of the same form and shapes as `params`: for each weight, one over
            the square root of the loss's curvature along it, or a rough guess at that.

    Returns:
        A `Solution`, with `params`, `loss`, `iterations` and `status`.

    Example:
        >>> def solve(batch, alpha):
        ...     return dualjax.minimise(losses.log_dual_bandit, params, batch, {"alpha": alpha})
        >>> over_alphas = jax.vmap(solve, (None, 0))
        >>> over_logs = jax.jit(jax.vmap(over_alphas, (0, None)))
        >>> over_logs(dualjax.pack([log, log]), np.array([0.5, 0.9, 0.99])).loss.shape
        (2, 3)
    """
    if not callable(loss):
        raise InputError(f"minimise takes a loss, such as dualjax.losses.cb, not {loss!r}")
    if isinstance(batch, Log):
        raise InputError("minimise takes a batch; make one of the log with dualjax.pack")
    if not is_array(max_iterations):
        check_count("max_iterations", max_iterations)
    start = Parts.of(trainable(params))
    if not start.weights:
        raise InputError(f"params is no pytree of floats, but a {type(params).__name__}")
    units = None if scale is None else Parts.of(trainable(scale)).weights
    if units is not None and list(map(np.shape, units)) != list(map(np.shape, start.weights)):
        raise InputError("scale must have the same form and shapes as params")
    # A policy's hparams also record options such as `scale`, which are words.
    numbers = {
        name: value for name, value in (hparams or {}).items() if not isinstance(value, str | None)
    }
    return _minimise(Objective(loss), start, batch, numbers, max_iterations, units)


@partial(jax.jit, static_argnums=0, inline=True)
def _minimise(
    objective: Objective,
    start: Parts,
    batch: Batch,
    hparams: HParams,
    max_iterations: Array | int,
    scale: PyTree,
) -> Solution:
    def solve() -> Solution:
        loss, agreed = partial(objective, data=(batch, hparams)), partial(first_copy, batch)
        return lbfgs.minimise(loss, start.join(), max_iterations, scale, agreed)

    n_numbers = sum(map(np.size, jax.tree.leaves((batch, start))))
    return in_turn(solve) if on_cpu() and n_numbers >= IN_TURN_FROM else solve()
