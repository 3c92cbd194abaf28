"""Where training starts."""

from typing import Any

import jax
import numpy as np
from scipy import special

from dualjax import models
from dualjax.base.errors import InputError
from dualjax.data.arrays import as_matrix
from dualjax.data.log import Log
from dualjax.learners.options import Options
from dualjax.packing.batch import MAX_LINEAR_WEIGHTS


def check_size(n_features: int, n_items: int, options: Options) -> None:
    n_weights = (options.embedding or n_features) * n_items
    if options.model in (None, "linear") and n_weights > MAX_LINEAR_WEIGHTS:
        raise InputError(
            f"a linear model of {n_items:,} items needs {n_weights:,} weights, and the limit is "
            f"{MAX_LINEAR_WEIGHTS:,}; use the model low_rank or mlp, or the method auto"
        )


def initial_params(log: Log, options: Options) -> Any:
    """Weights uniform in +-1/sqrt(inputs), as in the papers. They depend on the seed alone."""
    if not isinstance(options.model, str):
        return _checked(options.model, log)
    random, rank = np.random.default_rng(options.seed), options.rank

    def uniform(*shape: int, inputs: int = 0) -> np.ndarray:
        bound = max(inputs or shape[0], 1) ** -0.5
        return np.asarray(random.uniform(-bound, bound, shape), np.float32)

    bias = uniform(inputs=max(log.n_features, 1))
    if options.intercept or options.model != "linear":
        mean = log.mean_reward
        level = special.logit(mean) if 0 < mean < 1 else 0
        bias = np.full(log.n_items if options.intercept else (), level, np.float32)
    if options.model == "linear":
        return models.Linear(uniform(log.n_features, log.n_items), bias)
    # A user has few of the features, however many there are.
    encoder = uniform(log.n_features, rank, inputs=min(max(log.n_features, 1), 100))
    if options.model == "mlp":
        return models.MLP(encoder, uniform(rank), uniform(rank, log.n_items) / 10, bias)
    if options.item_features is None:
        return models.LowRank(encoder, uniform(rank, log.n_items) / 10, bias)
    table = as_matrix(options.item_features, "item_features")
    table = table.toarray() if hasattr(table, "toarray") else table
    if len(table) != log.n_items or not np.isfinite(table).all():
        raise InputError(f"item_features needs a row of finite numbers for {log.n_items:,} items")
    return models.LowRank(encoder, uniform(rank, table.shape[1]) / 10, bias, table)


def _checked(params: Any, log: Log) -> Any:
    params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), params)
    try:
        fits = models.scores(params, np.zeros((1, log.n_features), np.float32)).shape[1:]
    except (TypeError, ValueError):
        fits = None
    if fits != (log.n_items,):
        raise InputError(f"the model must map {log.n_features} features to {log.n_items} items")
    return params
