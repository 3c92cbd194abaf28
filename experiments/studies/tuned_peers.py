"""Three plain learners that a user would try first, each tuned on held-out users."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from dualjax import Log, Policy
from dualjax.data.arrays import HostMatrix
from dualjax.data.encoder import Encoder
from dualjax.models import Linear
from dualjax.models.protocol import Scoring

RIDGE_PENALTIES = (1.0, 10.0, 100.0, 1e3, 1e4, 1e5)
INVERSE_PENALTIES = (1e-3, 1e-2, 1e-1)
MAX_TREES, IDLE_TREES = 500, 20


@dataclass(frozen=True, eq=False)
class Trees:
    booster: Any
    n_items: int

    def scores(self, inputs: HostMatrix) -> np.ndarray:
        rows, item = np.divmod(np.arange(inputs.shape[0] * self.n_items), self.n_items)
        pieces = np.array_split(np.arange(len(rows)), 1 + len(rows) // 20_000)
        found = (
            self.booster.predict(_with_item(inputs[rows[j]], item[j]), num_threads=1)
            for j in pieces
        )
        return np.concatenate(list(found)).reshape(-1, self.n_items)


def ridge(log: Log, seed: int) -> Policy:
    """A ridge regression per item, with the penalty of least held-out squared error."""
    scale, (train, held) = _scale(log), hold_out(log, seed)
    weights, bias = _ridges(train, scale, RIDGE_PENALTIES)
    errors = [
        np.average((_logged(held, w, b) - held.reward) ** 2, weights=held.count)
        for w, b in zip(weights, bias, strict=True)
    ]
    weights, bias = _ridges(log, scale, (RIDGE_PENALTIES[np.argmin(errors)],))
    return _policy(log, Linear(weights[0], bias[0]))


def boosted(log: Log, seed: int) -> Policy:
    """LightGBM on the features and the item as a category, stopped early."""
    import lightgbm

    train, held = (
        lightgbm.Dataset(
            _with_item(part.contexts[part.context], part.action),
            part.reward,
            weight=part.weight,
            categorical_feature=[log.n_features],
        )
        for part in hold_out(log, seed)
    )
    objective = "binary" if np.isin(log.reward, (0, 1)).all() else "regression"
    settings = {"objective": objective, "learning_rate": 0.05, "seed": seed, "verbosity": -1}
    stop = lightgbm.early_stopping(IDLE_TREES, verbose=False)
    model = lightgbm.train(
        settings | {"num_threads": 1}, train, MAX_TREES, [held], callbacks=[stop]
    )
    return _policy(log, Trees(model, log.n_items))


def classifier(log: Log, seed: int) -> Policy:
    """Logistic regression weighted by reward / propensity, its penalty set by held-out SNIPS."""
    scale, (train, held) = _scale(log), hold_out(log, seed)

    def value(inverse_penalty: float) -> float:
        weights, bias = _classify(train, scale, inverse_penalty)
        return held_out_value(held, held.contexts @ weights + bias)

    return _policy(log, _classify(log, scale, max(INVERSE_PENALTIES, key=value)))


def held_out_value(held: Log, scores: np.ndarray) -> float:
    """The SNIPS value of showing the best item by [contexts, items] scores."""
    weight = _weights(held) * (scores.argmax(axis=1)[held.context] == held.action)
    return weight @ held.reward / max(weight.sum(), 1e-12)


def _policy(log: Log, model: Linear | Scoring) -> Policy:
    return Policy(Encoder.of(log), model)


def _ridges(log: Log, scale: float, penalties: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """[penalties, features, items] and [penalties, items]. An unseen item gets the mean reward."""
    from sklearn.linear_model import Ridge

    weights = np.zeros((len(penalties), log.n_features, log.n_items))
    bias = np.full((len(penalties), log.n_items), log.mean_reward)
    for item in np.unique(log.action):
        shown = log.action == item
        contexts = log.contexts[log.context[shown]].astype(float) / scale
        contexts = contexts.toarray() if sparse.issparse(contexts) else contexts
        # One target per penalty lets scikit-learn form the Gram matrix once.
        targets = np.tile(log.reward[shown, None], len(penalties))
        model = Ridge(np.array(penalties)).fit(contexts, targets, log.count[shown])
        weights[..., item], bias[:, item] = model.coef_ / scale, model.intercept_
    return weights, bias


def _classify(log: Log, scale: float, inverse_penalty: float) -> Linear:
    from sklearn.linear_model import LogisticRegression

    gain = (log.reward - min(log.reward.min(), 0)) * _weights(log)  # weights cannot be negative
    kept = np.flatnonzero(gain)
    items = np.unique(log.action[kept])
    weights, bias = np.zeros((log.n_features, log.n_items)), np.full(log.n_items, -1e30)
    bias[items] = 0
    if len(items) > 1:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of iterations
            model = LogisticRegression(C=inverse_penalty, max_iter=200).fit(
                log.contexts[log.context[kept]] / scale,
                log.action[kept],
                gain[kept] / gain[kept].mean(),
            )
        scored = items[-len(model.coef_) :]  # of two classes, only the second has coefficients
        weights[:, scored], bias[scored] = model.coef_.T / scale, model.intercept_
    return Linear(weights, bias)


def hold_out(log: Log, seed: int) -> tuple[Log, Log]:
    held = log.folds(5, seed) == 0
    return log.select(~held), log.select(held)


def _scale(log: Log) -> float:
    """One for all features: a z-score would blow up the rare words of a text."""
    contexts = log.contexts.astype(float)
    variance = (contexts * contexts).mean(axis=0) - contexts.mean(axis=0) ** 2
    return float(np.sqrt(max(variance.mean(), 0))) or 1.0


def _weights(log: Log) -> np.ndarray:
    return log.count if log.propensity is None else log.count / log.propensity


def _logged(log: Log, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return (log.contexts @ weights + bias)[log.context, log.action]


def _with_item(contexts: HostMatrix, item: np.ndarray) -> HostMatrix:
    column = item[:, None].astype(np.float32)
    if sparse.issparse(contexts):
        return sparse.csr_matrix(sparse.hstack([contexts, sparse.csr_array(column)]))
    return np.hstack([contexts, column])
