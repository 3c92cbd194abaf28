"""Updates one weight for each column and item: for words, ids and new levels, which factors miss.

The weights are taken to be independent, so two numbers for each sum up all the logs so far.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from dualjax.data.log import Log
from dualjax.learners.field_priors import best_variances
from dualjax.learners.likelihoods import Likelihood

N_STEPS = 6
# The prior has a part common to all weights, and a tail that leaves room for a few large ones.
TAIL_SPREADS = (0, 0.125, 0.25, 0.5, 1)  # standard deviations that the tail may add to the scores
TAIL_POWER = 4  # how strongly a weight's share of that spread grows with its size


class Totals(NamedTuple):
    """The log-likelihood of a weight w is information w - hessian w^2 / 2."""

    hessian: np.ndarray
    information: np.ndarray

    def mode(self, variance: np.ndarray | float) -> np.ndarray:
        return variance * self.information / (1 + variance * self.hessian)

    def tail_variances(self, mean: float) -> np.ndarray:
        """Prior variances of about this mean, nearly all of it for the weights that look large."""
        size = np.abs(self.mode(mean)) ** TAIL_POWER
        return mean * size * self.hessian.sum() / (self.hessian @ size + 1e-300)


def fitted_table(
    log: Log,
    inputs: sparse.csr_array,
    score: np.ndarray,
    start: np.ndarray,
    statistics: np.ndarray,
    fit: Likelihood,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weights, their statistics as in `Posterior.table`, and [events] how far scores moved.

    `score` includes the weights at `start`. Each Newton step is as long as pays.
    """
    rows = inputs[log.context].tocoo()
    cell = rows.col.astype(np.int64) * log.n_items + log.action[rows.row]
    design = sparse.csr_array((rows.data, (rows.row, cell)), (len(log), start.size))
    weights = start.ravel().astype(float)
    old = Totals(*statistics[:2].reshape(2, -1).astype(float))
    moved, reward, tail = np.zeros(len(log)), log.reward / fit.unit, None
    for _ in range(N_STEPS):
        predicted = special.expit(score + moved) if fit.is_logistic else score + moved
        count = log.count / (1 if fit.is_logistic else np.mean((reward - predicted) ** 2) + 1e-3)
        curvature = count * (predicted * (1 - predicted) if fit.is_logistic else 1)
        hessian = design.power(2).T @ curvature + old.hessian
        slope = design.T @ (count * (reward - predicted)) + old.information - old.hessian * weights
        totals = Totals(hessian, slope + hessian * weights)
        # What a variance of 1 adds to that of the scores.
        power = max((hessian - old.hessian).sum(), 1e-9) / curvature.sum()
        common = _common_variance(totals, power)
        if tail is None:
            tail = _best_tail(log, design, score - design @ weights, old, common, power, fit)
        prior = common + totals.tail_variances(tail)
        change = design @ (step := (prior * slope - weights) / (1 + prior * hessian))
        bend = curvature @ change**2 + step**2 @ (old.hessian + 1 / prior) + 1e-30
        size = min(step @ (slope - weights / prior) / bend, 3 / (np.abs(change).max() + 1e-30))
        weights, moved = weights + size * step, moved + size * change
    found = np.stack([*totals, prior]).reshape(statistics.shape)
    return weights.reshape(start.shape).astype(np.float32), found, moved


def _common_variance(totals: Totals, power: float) -> float:
    """Of a normal prior for all weights, by the evidence."""
    known = np.flatnonzero(totals.hessian)
    hessian, information = totals.hessian[known], totals.information[known]
    variances = best_variances(0 * known, hessian, information, hessian.sum() / power, 0)[0]
    return max(variances.sum(), 1e-9)


def _best_tail(
    log: Log,
    design: sparse.csr_array,
    rest: np.ndarray,
    old: Totals,
    common: float,
    power: float,
    fit: Likelihood,
) -> float:
    """The tail's mean variance under which the earlier logs alone best predict the new one.

    The evidence cannot choose it: one click beside a rare word looks like a large weight.
    `rest` is [events] the score without the table.
    """
    reward = log.reward / fit.unit

    def loss(mean: float) -> float:
        score = rest + design @ old.mode(common + old.tail_variances(mean))
        each = np.logaddexp(0, score) - reward * score if fit.is_logistic else (score - reward) ** 2
        return float(log.count @ each)

    return min((spread**2 / power for spread in TAIL_SPREADS), key=loss)
