"""A Bayesian regression of reward on context for each item, with a prior that the log sets.

Item a has coefficients theta[a] ~ N(ties[a] @ shared, diag(variance)), the first its intercept.
The variances, one for each group of coefficients, maximise the evidence under a Laplace
approximation (MacKay 1992). The passes over the log differentiate a loss in JAX, on any device.
"""

from typing import NamedTuple

import numpy as np

from dualjax.data.examples import Examples
from dualjax.learners.likelihoods import Likelihood, expand, likelihood_of, to_blocks
from dualjax.models import Linear

TYPICAL_EFFECT = 0.3  # the spread of scores that a group is assumed to cause, until shown otherwise
BELIEF = 2.0  # how many well-measured coefficients that assumption is worth
# A feature that gives the reward away would widen its prior without end, until nothing outweighs
# the float32 rounding of the Hessian.
MAX_EFFECT, ROUNDING_RIDGE = 30.0, 1e-6
MAX_PASSES = 30


class Prior(NamedTuple):
    group: np.ndarray  # [features] which variance each feature's coefficients share, from 1
    ties: np.ndarray  # [items, 1 + features, traits] directions in which an item's traits move it


class Regression(NamedTuple):
    model: Linear  # the mode
    spread: np.ndarray  # [groups] of scores between items, from the intercepts and each group
    prior_mean: np.ndarray  # [items, 1 + features]
    prior_variance: np.ndarray  # [1 + features]
    evidence: float  # the log marginal likelihood
    converged: bool
    ceiling: float  # of a logistic link
    mode: np.ndarray  # these three in the likelihood's units, as in a `Posterior`
    hessian: np.ndarray
    information: np.ndarray


class Resumed(NamedTuple):
    """Where a regression starts, and what earlier logs said."""

    mode: np.ndarray  # [items, 1 + features]
    offset: np.ndarray | None  # [events] added to each score
    hessian: np.ndarray | float = 0.0
    information: np.ndarray | float = 0.0
    variance: np.ndarray | None = (
        None  # [1 + features] of the prior, which then moves only a little
    )
    n_passes: int = MAX_PASSES


def regress(
    examples: Examples,
    prior: Prior,
    link: Likelihood | None = None,
    effect: float | None = None,
    resumed: Resumed | None = None,
) -> Regression:
    """Newton's method on dense, centred inputs. `effect` fixes every group's spread."""
    n_items, width = examples.n_items, examples.n_inputs + 1
    link = link or likelihood_of(examples)
    unit, level, logistic = link.unit, link.level, link.is_logistic
    resumed = resumed or Resumed(np.zeros((n_items, width)), None)
    blocks = to_blocks(examples, unit, resumed.offset)
    sample = examples.inputs[examples.context[:: max(1, len(examples) // 100_000)]]
    power = np.append(1, np.mean(sample.astype(float) ** 2, axis=0))
    group = np.unique(np.append(0, prior.group), return_inverse=True)[1]
    group_power = np.maximum(np.bincount(group, power), 1e-12)
    typical = (effect or TYPICAL_EFFECT) ** 2 / group_power
    theta, variance, converged = resumed.mode.astype(float), typical, False
    if resumed.variance is not None:
        variance = np.bincount(group, resumed.variance) / np.bincount(group)
    for _ in range(resumed.n_passes):
        hessian, gradient, likelihood = expand(link, examples.inputs, blocks, theta)
        hessian *= 1 + ROUNDING_RIDGE * np.eye(width)
        information = gradient + np.einsum("aij,aj->ai", hessian, theta) + resumed.information
        hessian += resumed.hessian
        for _ in range(1 if effect or resumed.variance is not None else 3):
            fit = _combine(hessian, information, variance[group], prior.ties)
            if not effect:
                size = np.bincount(group, fit.squares) + BELIEF * typical
                freedom = np.maximum(np.bincount(group, fit.freedom), 0)
                variance = np.minimum(size / (freedom + BELIEF), MAX_EFFECT**2 / group_power)
        move = fit.theta - theta
        change = np.sqrt(move**2 @ power)  # about how far each item's scores move
        theta = theta + move / np.maximum(change if logistic else 0 * change, 1)[:, None]
        if converged := change.max() < 0.01:
            break
    weights, bias = unit * theta[:, 1:].T, unit * (theta[:, 0] + level)
    return Regression(
        Linear(weights.astype(np.float32), bias.astype(np.float32)),
        unit * np.sqrt(variance * group_power),
        unit * (_prior_mean(fit.shared, prior.ties) + level * np.eye(width)[0]),
        unit**2 * variance[group],
        likelihood - fit.complexity,
        bool(converged),
        float(link.hparams.get("ceiling", 1)),
        theta,
        hessian,
        information,
    )


class _Fit(NamedTuple):
    theta: np.ndarray  # [items, width]
    shared: np.ndarray  # [width + traits]
    squares: np.ndarray  # [width] summed over items, of the distance from the prior mean
    freedom: np.ndarray  # [width] how many of those coefficients the data determine
    complexity: float  # what the evidence deducts from the likelihood


def _combine(
    hessian: np.ndarray, information: np.ndarray, variance: np.ndarray, ties: np.ndarray
) -> _Fit:
    """The posterior, for a likelihood exp(information . theta - theta' hessian theta / 2)."""
    width = len(variance)
    precision = hessian + np.diag(1 / variance)
    covariance = np.linalg.inv(precision)
    gain = np.eye(width) - covariance / variance  # covariance @ hessian
    own = np.einsum("aij,aj->ai", covariance, information)
    # All items share a value for each coefficient, and one for each of the ties.
    moved, scaled = np.concatenate([gain, gain @ ties], axis=2), ties / variance[:, None]
    # The common intercept is left nearly free; the common slopes are as large as an item's own.
    shared_variance = np.full(moved.shape[2], TYPICAL_EFFECT**2)
    shared_variance[:width] = np.append(4, variance[1:])
    rows = moved.sum(0) / variance[:, None], np.tensordot(scaled, moved, ([0, 1], [0, 1]))
    shared_precision = np.diag(1 / shared_variance) + np.vstack(rows)
    pull = np.append(own.sum(0) / variance, np.tensordot(own, scaled, 2))
    shared = np.linalg.solve(shared_precision, pull)
    offset = own - moved @ shared
    squares = (offset**2).sum(0)
    volume = np.linalg.slogdet(precision)[1].sum() + len(information) * np.log(variance).sum()
    volume += np.linalg.slogdet(shared_precision)[1] + np.log(shared_variance).sum()
    distance = squares @ (1 / variance) + shared**2 @ (1 / shared_variance)
    freedom = np.einsum("aii->i", gain)
    return _Fit(
        offset + _prior_mean(shared, ties), shared, squares, freedom, (volume + distance) / 2
    )


def _prior_mean(shared: np.ndarray, ties: np.ndarray) -> np.ndarray:
    return shared[: ties.shape[1]] + ties @ shared[ties.shape[1] :]
