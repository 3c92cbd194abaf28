"""Propensities for a log that has none, when the user asks for them."""

from dataclasses import replace

import numpy as np
from scipy import special

from dualjax.base.options import Options
from dualjax.data.catalogue import places_of
from dualjax.data.encoder import Encoder, learn_scaling
from dualjax.data.examples import Examples
from dualjax.data.log import Log
from dualjax.data.pair_encoder import (
    PairEncoder,
    PairSource,
    calls_for_pairs,
    catalogue_of,
    learn_pair_encoder,
)
from dualjax.fitting.problem import Problem
from dualjax.fitting.starts import initial_params
from dualjax.fitting.training import train
from dualjax.losses import log_cb
from dualjax.policy import Policy
from dualjax.serving.requests import requests_of
from dualjax.serving.scorer import Scorer

LINEAR_UP_TO = 250_000  # weights
FLOOR = 1e-4  # of the uniform propensity: a model's error must not make a weight of 10^9


def with_estimated_propensity(log: Log, seed: int = 0) -> Log:
    """Fits a softmax to what was shown. It cannot undo a choice made on unlogged information."""
    encoder: Encoder | PairEncoder
    features, ones = None, np.ones(len(log))
    if calls_for_pairs(log):
        encoder, features = learn_pair_encoder(log, matches=False), catalogue_of(log).items.values
        examples = Examples.of_pairs(log, PairSource.of(encoder, log))
        options, prior = Options(seed=seed, model="towers", rank=4, max_iterations=60), 0.1
    else:
        encoder = learn_scaling(log, "sqrt" if log.schema.kind == "views" else "standard")
        model = "linear" if log.n_features * log.n_items <= LINEAR_UP_TO else "low_rank"
        examples, options, prior = (
            encoder.encode(log),
            Options(seed, model=model, intercept=True),
            3.0,
        )
    shown = replace(examples, reward=ones, propensity=ones, logging=None)
    problem = Problem(shown, initial_params(shown, options))
    scorer = Scorer(encoder, train([problem], log_cb, [{"prior": prior}], options)[0][0].params)
    logger = Policy(scorer, log.items, log.schema, item_features=features)
    propensity, order, first = np.empty(len(log)), np.argsort(log.context, kind="stable"), 0
    contexts = log.context[order]
    for block in logger.engine.of_many(requests_of(log, logger.origin)).scores():
        events = order[slice(*np.searchsorted(contexts, [first, first + len(block.score)]))]
        row, column = log.context[events] - first, log.action[events]
        column = column if block.item is None else places_of(block.item, row, column)
        propensity[events] = special.softmax(block.score, axis=1)[row, column]
        first += len(block.score)
    declared = replace(log.declared, propensity_kind="marginal")  # the position is a feature
    return replace(log, propensity=np.clip(propensity, FLOOR / log.n_items, 1), declared=declared)
