"""Propensities for a log that has none, when the user asks for them."""

from dataclasses import replace

import numpy as np
from scipy import special

from dualjax.base.options import Options
from dualjax.data.encoder import learn_scaling
from dualjax.data.log import Log
from dualjax.learners.initial import initial_params
from dualjax.learners.problem import Problem
from dualjax.learners.training import train
from dualjax.losses import log_cb
from dualjax.serving.policy import SCORES_PER_BLOCK
from dualjax.serving.scorer import Scorer

LINEAR_UP_TO = 250_000  # weights
FLOOR = 1e-4  # of the uniform propensity: a model's error must not make a weight of 10^9


def with_estimated_propensity(log: Log, seed: int = 0) -> Log:
    """Fits a softmax to what was shown. It cannot undo a choice made on unlogged information."""
    encoder = learn_scaling(log, "sqrt" if log.schema.kind == "views" else "standard")
    ones = np.ones(len(log))
    shown = replace(encoder.encode(log), reward=ones, propensity=ones, logging=None)
    model = "linear" if log.n_features * log.n_items <= LINEAR_UP_TO else "low_rank"
    options = Options(seed=seed, model=model, intercept=True)
    problem = Problem(shown, initial_params(shown, options))
    scorer = Scorer(encoder, train([problem], log_cb, [{"prior": 3.0}], options)[0][0].params)
    propensity, order = np.empty(len(log)), np.argsort(log.context, kind="stable")
    for events in np.array_split(order, max(1, len(log) * log.n_items // SCORES_PER_BLOCK)):
        rows, row = np.unique(log.context[events], return_inverse=True)
        scores = np.asarray(scorer(log.contexts[rows]))
        if log.allowed is not None:
            scores = np.where(log.allowed[rows].toarray(), scores, -np.inf)
        propensity[events] = special.softmax(scores, axis=1)[row, log.action[events]]
    return replace(log, propensity=np.clip(propensity, FLOOR / log.n_items, 1))
