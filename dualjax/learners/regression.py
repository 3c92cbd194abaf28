"""A Bayesian regression of reward on context for each item, with a prior that the log sets.

Item a has coefficients theta[a] ~ N(ties[a] @ shared, diag(variance)), the first its intercept.
The variances, one for each group of coefficients, maximise the evidence under a Laplace
approximation (MacKay 1992). Rewards from 0 to 1 get a logistic link; any others are Gaussian.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from dualjax.data.examples import Examples
from dualjax.data.log import Log
from dualjax.learners import links
from dualjax.models import Linear

TYPICAL_EFFECT = 0.3  # the spread of scores that a group is assumed to cause, until shown otherwise
BELIEF = 2.0  # how many well-measured coefficients that assumption is worth
MAX_PASSES = 30
ROWS_PER_BLOCK = 65_536


class Prior(NamedTuple):
    group: np.ndarray  # [features] which variance each feature's coefficients share, from 1
    ties: np.ndarray  # [items, 1 + features, traits] directions in which an item's traits move it


class Posterior(NamedTuple):
    model: Linear  # the mode
    spread: np.ndarray  # [groups] of scores between items, from the intercepts and each group
    prior_mean: np.ndarray  # [items, 1 + features]
    prior_variance: np.ndarray  # [1 + features]
    evidence: float  # the log marginal likelihood
    converged: bool
    ceiling: float  # of a logistic link


def is_logistic(examples: Examples | Log) -> bool:
    return bool(examples.reward.min() >= 0 and examples.reward.max() <= 1)


def smoothed_rate(examples: Examples) -> float:
    """The mean reward, kept off 0 and 1."""
    total = examples.count.sum()
    return (examples.mean_reward * total + 0.5) / (total + 1)


def regress(
    examples: Examples,
    prior: Prior,
    logistic: bool,
    effect: float | None = None,
    ceiling: float = 1.0,
) -> Posterior:
    """`examples.inputs` are dense and centred. `effect` fixes every group's spread."""
    n_items, width = examples.n_items, examples.n_inputs + 1
    link: Callable[..., links.Expansion]
    if logistic:
        unit, level = 1.0, special.logit(smoothed_rate(examples))
        link = links.logistic if ceiling == 1 else partial(links.capped, level, ceiling)
    else:
        mean, link = examples.mean_reward, links.gaussian
        unit = np.sqrt(np.average((examples.reward - mean) ** 2, weights=examples.count)) or 1.0
        level = mean / unit
    rows = _by_item(examples, examples.reward / unit)
    sample = examples.inputs[examples.context[:: max(1, len(examples) // 100_000)]]
    power = np.append(1, np.mean(sample.astype(float) ** 2, axis=0))
    group = np.unique(np.append(0, prior.group), return_inverse=True)[1]
    group_power = np.maximum(np.bincount(group, power), 1e-12)
    typical = (effect or TYPICAL_EFFECT) ** 2 / group_power
    ties = np.concatenate([np.broadcast_to(np.eye(width), (n_items, width, width)), prior.ties], 2)

    theta, variance, converged = np.zeros((n_items, width)), typical, False
    for _ in range(MAX_PASSES):
        hessian, gradient, likelihood = _expand(examples.inputs, rows, theta, level, link)
        information = gradient + np.einsum("aij,aj->ai", hessian, theta)
        for _ in range(1 if effect else 3):
            fit = _combine(hessian, information, variance[group], ties)
            if not effect:
                size = np.bincount(group, fit.squares) + BELIEF * typical
                variance = size / (np.bincount(group, fit.freedom) + BELIEF)
        move = fit.theta - theta
        change = np.sqrt(move**2 @ power)  # about how far each item's scores move
        theta = theta + move / np.maximum(change if logistic else 0 * change, 1)[:, None]
        if converged := change.max() < 0.01:
            break
    weights, bias = unit * theta[:, 1:].T, unit * (theta[:, 0] + level)
    return Posterior(
        Linear(weights.astype(np.float32), bias.astype(np.float32)),
        unit * np.sqrt(variance * group_power),
        unit * (ties @ fit.shared + level * np.eye(width)[0]),
        unit**2 * variance[group],
        likelihood - fit.complexity,
        bool(converged),
        ceiling,
    )


class _Rows(NamedTuple):
    item: int
    context: np.ndarray
    events: np.ndarray
    reward: np.ndarray  # summed over the events of this context and item
    squares: float


def _by_item(examples: Examples, target: np.ndarray) -> list[_Rows]:
    n_contexts = examples.n_contexts
    keys, row = np.unique(
        examples.action.astype(np.int64) * n_contexts + examples.context, return_inverse=True
    )
    count, reward, squares = (np.bincount(row, examples.count * target**j) for j in range(3))
    item, context = np.divmod(keys, n_contexts)
    starts = np.union1d(np.flatnonzero(np.diff(item)) + 1, np.arange(0, len(keys), ROWS_PER_BLOCK))
    return [
        _Rows(item[a], context[a:b], count[a:b], reward[a:b], squares[a:b].sum())
        for a, b in zip(starts, [*starts[1:], len(keys)], strict=True)
    ]


def _expand(
    contexts: np.ndarray,
    rows: list[_Rows],
    theta: np.ndarray,
    level: float,
    link: Callable[..., links.Expansion],
) -> tuple[np.ndarray, np.ndarray, float]:
    """Each item's negative Hessian and gradient at `theta`, and the log-likelihood."""
    hessian, gradient, value = np.zeros((*theta.shape, theta.shape[1])), np.zeros(theta.shape), 0.0
    for item, context, events, reward, _ in rows:
        x = np.ones((len(context), theta.shape[1]))
        x[:, 1:] = contexts[context]
        part, slope, curvature = link(x @ theta[item] + level, events, reward)
        value += part
        gradient[item] += slope @ x
        x *= np.sqrt(curvature)[:, None]
        hessian[item] += x.T @ x
    if link is not links.gaussian:
        return hessian, gradient, value
    n_events = sum(row.events.sum() for row in rows)
    noise = (sum(row.squares for row in rows) - 2 * value + BELIEF) / (n_events + BELIEF)
    return hessian / noise, gradient / noise, -n_events * (np.log(noise) + 1) / 2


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
    gain = covariance @ hessian
    own = np.einsum("aij,aj->ai", covariance, information)
    moved = gain @ ties
    # The common intercept is left nearly free; the common slopes are as large as an item's own.
    shared_variance = np.full(ties.shape[2], TYPICAL_EFFECT**2)
    shared_variance[:width] = np.append(4, variance[1:])
    scaled = (ties / variance[:, None]).reshape(-1, ties.shape[2])
    shared_precision = np.diag(1 / shared_variance) + scaled.T @ moved.reshape(scaled.shape)
    shared = np.linalg.solve(shared_precision, scaled.T @ own.ravel())
    offset = own - moved @ shared
    squares = (offset**2).sum(0)
    volume = np.linalg.slogdet(precision)[1].sum() + len(information) * np.log(variance).sum()
    volume += np.linalg.slogdet(shared_precision)[1] + np.log(shared_variance).sum()
    distance = squares @ (1 / variance) + shared**2 @ (1 / shared_variance)
    freedom = np.einsum("aii->i", gain)
    return _Fit(offset + ties @ shared, shared, squares, freedom, (volume + distance) / 2)
