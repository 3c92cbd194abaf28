"""The second solver, which takes and returns the same types as `minimise`."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from dualjax.base.aliases import HParams, PyTree
from dualjax.base.errors import InputError, check_count
from dualjax.base.trees import Parts
from dualjax.losses import squared_error
from dualjax.losses.compose import Loss, as_loss
from dualjax.losses.hparams import MissingHParam
from dualjax.models import Additive, Crosses, Linear, Positioned, Towers
from dualjax.models.feature_maps import Projection
from dualjax.models.terms import Term
from dualjax.packing.batch import Batch
from dualjax.solve import priors
from dualjax.solve.block_newton import BlockNewton
from dualjax.solve.likelihood import Likelihood
from dualjax.solve.posterior import ItemGaussian, Posterior
from dualjax.solve.row_loss import RowLoss
from dualjax.solve.rows import Rows
from dualjax.solve.solution import Solution, Status

MAX_HESSIAN_VALUES = 50_000_000  # items x inputs^2


def newton(
    loss: Loss,
    params: PyTree,
    batch: Batch,
    hparams: HParams | None = None,
    *,
    max_iterations: int = 30,
    earlier: Posterior | None = None,
) -> Solution:
    """Minimises a loss of the logged item's score with normal priors, which the evidence chooses.

    The loss, summed over the events, is taken as minus a log-likelihood. This is the solver of
    `auto`'s regressions and of `update`. It prunes what predicts nothing, and so cannot be traced.

    Args:
        loss: One that reads no softmax, such as `losses.likelihood` or your own of `scores.logit`.
        params: A `Linear`, `Crosses` or `Towers` to start from, perhaps `Positioned`; or with
            `earlier`, the params that came with that.
        batch: One log from `pack`.
        hparams: Numbers by name.
        max_iterations: The most passes over all blocks of weights.
        earlier: The `posterior` of an earlier solution or of a policy, which then stands for its
            events.

    Returns:
        A `Solution` with a `posterior`. Its `loss` is without the priors.

    Example:
        >>> first = dualjax.newton(losses.likelihood, params, batch)
        >>> more = dualjax.pack(sim.simulate(world, "uniform", 100, seed=1))
        >>> dualjax.newton(losses.likelihood, first.params, more, earlier=first.posterior).status
        <Status.CONVERGED: 1>
    """
    if not isinstance(batch, Batch) or np.ndim(batch.total):
        raise InputError("newton takes the batch of one log; make it with dualjax.pack")
    check_count("max_iterations", max_iterations)
    if not isinstance(earlier, Posterior | None):
        raise InputError("earlier= takes a posterior, such as a solution's or a policy's")
    rows, loss, params = Rows.of_batch(batch), as_loss(loss), jax.device_get(params)
    model, log_seen = params if isinstance(params, Positioned) else (params, ())
    fit = Likelihood(loss.rewards == (0, 1), 0.0)
    if loss is squared_error:  # whose priors are in units of the rewards' deviation
        fit = Likelihood.linear(rows.reward, rows.count)
    start = earlier or _prior(model, rows, fit, log_seen)
    columns = rows.reward / start.likelihood.reward_scale, rows.count, batch.propensity
    on_device = (None if each is None else rows.xp.asarray(each) for each in columns)
    try:
        solver = BlockNewton(start, rows, loss=RowLoss(loss, hparams or {}, *on_device))  # type: ignore[arg-type]
        n_steps = solver.settle(most=max_iterations)
    except MissingHParam as error:
        raise InputError(f"{loss.name} needs the hyperparameter {error}") from None
    found = solver.posterior
    model = _shaped_like(model, found.model)
    value = solver.line.value * found.likelihood.reward_scale**2 / solver.line.loss.n_events
    status = Status.CONVERGED if n_steps else Status.MAX_ITERATIONS
    parts = Parts.of(Positioned(model, found.log_seen) if len(log_seen) else model)
    n = n_steps or max_iterations
    return Solution(parts, value, status if np.isfinite(value) else Status.FAILED, n, n, found)


def _prior(model: Any, rows: Rows, fit: Likelihood, log_seen: Any) -> Posterior:
    if isinstance(model, Crosses | Towers):
        # A batch does not name its fields, so each number is one, and all entries are one more.
        fields = (np.arange(side.width).clip(max=side.block.shape[-1]) for side in rows.inputs)
        terms = {name: term.times(1 / fit.reward_scale) for name, term in model.terms.items()}
        return priors.of_terms(terms, fit, tuple(fields), log_seen)
    if not isinstance(model, Linear):
        raise InputError(f"newton takes no {type(model).__name__} without earlier=; use minimise")
    n_inputs, n_items = model.weights.shape
    if n_inputs != rows.inputs[0].shape[1] or n_items <= rows.action.max():
        raise InputError(
            f"a model of {n_inputs} features and {n_items} items does not fit the batch"
        )
    if n_items * n_inputs**2 > MAX_HESSIAN_VALUES:
        raise InputError(f"items x inputs^2 is past newton's limit of {MAX_HESSIAN_VALUES:,}")
    features = Projection.with_constant((None,), np.eye(n_inputs), np.zeros(n_inputs))
    blank = ItemGaussian.of(np.arange(1 + n_inputs) > 0, np.zeros((n_items, 1 + n_inputs, 0)))
    level = Likelihood.of(rows.reward, rows.count).level if fit.is_logistic else fit.level
    found = priors.of_slopes(features, n_inputs, blank, fit._replace(level=level))
    slots = priors.of_terms({}, fit, (), log_seen)
    return replace(found.with_gaussians(slots.gaussians), log_seen=slots.log_seen)


def _shaped_like(model: Any, found: Additive) -> Any:
    terms: dict[str, Any] = {
        name: term.times(found.scale)
        for name, term in found.terms.items()
        if isinstance(term, Term)
    }
    if isinstance(model, Linear) and list(found.terms) == ["slopes"]:
        features, weights = terms["slopes"].features, terms["slopes"].weights
        return Linear(features.basis @ weights, terms["slopes"].bias - features.centre @ weights)
    if isinstance(model, Crosses | Towers) and terms.keys() == model.terms.keys():
        arrays = (getattr(terms[n], "towers", [terms[n].weights]) for n in model.terms)
        return type(model)(*(array for each in arrays for array in each))
    return found
