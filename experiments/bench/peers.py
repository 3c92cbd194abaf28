"""The two halves of `log_dual_bandit` as scikit-learn and SciPy minimise them, in float64."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, sparse, special
from sklearn.linear_model import LogisticRegression

from dualjax.data.log import Log
from dualjax.models import Linear
from experiments.bench.measure import timed


class PeerFit(NamedTuple):
    seconds: float  # not counting the building of its features
    iterations: int
    loss: float


def likelihood(log: Log) -> PeerFit:
    """Logistic regression on sparse Kronecker features."""
    x = _kronecker(log)
    seconds, model = _fit(x, log.reward, log.weight, intercept=True)
    z = model.decision_function(x)
    loss = np.average(np.logaddexp(0, z) - log.reward * z, weights=log.weight)
    return PeerFit(seconds, int(model.n_iter_[0]), loss)


def log_cb(log: Log) -> PeerFit:
    """Multinomial regression on the clicks, weighted by inverse propensity."""
    x, action, weight = _clicks(log)
    seconds, model = _fit(x, action, weight, intercept=False)
    table = special.log_softmax(model.decision_function(x), axis=1)
    loss = -weight @ table[np.arange(len(action)), np.searchsorted(model.classes_, action)]
    return PeerFit(seconds, int(model.n_iter_[0]), loss / (log.count @ log.reward))


def scipy_loss(log: Log, alpha: float, start: Linear, iterations: int) -> float:
    """Where SciPy's L-BFGS gets to, with a gradient written out by hand."""
    kronecker, (x, action, weight) = _kronecker(log), _clicks(log)
    share, weight = (
        alpha * log.count / log.count.sum(),
        (1 - alpha) * weight / (log.count @ log.reward),
    )
    shown = np.arange(len(action)), action

    def value_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        z = kronecker @ flat[:-1] + flat[-1]
        table = special.log_softmax(x @ flat[:-1].reshape(-1, log.n_items), axis=1)
        error, softmax_slope = (
            share * (special.expit(z) - log.reward),
            np.exp(table) * weight[:, None],
        )
        softmax_slope[shown] -= weight
        value = share @ (np.logaddexp(0, z) - log.reward * z) - weight @ table[shown]
        return value, np.append(kronecker.T @ error + (x.T @ softmax_slope).ravel(), error.sum())

    options = {"maxiter": iterations, "ftol": 0, "gtol": 0}
    flat = np.append(start.weights, start.bias).astype(float)
    return optimize.minimize(
        value_and_gradient, flat, jac=True, method="L-BFGS-B", options=options
    ).fun


def _fit(x: Any, y: np.ndarray, weight: Any, intercept: bool) -> tuple[float, Any]:
    model = LogisticRegression(C=np.inf, max_iter=200, tol=0, fit_intercept=intercept)
    with warnings.catch_warnings(action="ignore"):  # that 200 iterations do not converge
        return timed(lambda: model.fit(x, y, sample_weight=weight))


def _kronecker(log: Log) -> sparse.csr_array:
    x = log.contexts[log.context].astype(float)
    cell = x.indices * log.n_items + np.repeat(log.action, np.diff(x.indptr))
    return sparse.csr_array(
        (x.data, cell, x.indptr), shape=(len(log), log.n_features * log.n_items)
    )


def _clicks(log: Log) -> tuple[sparse.csr_array, np.ndarray, np.ndarray]:
    assert log.propensity is not None
    rows = np.flatnonzero(log.reward)
    weight = log.count[rows] / log.propensity[rows]
    return log.contexts[log.context[rows]].astype(float), log.action[rows], weight
