"""The inputs of the Bayesian regression, and the way from its answer back to a policy."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dualjax.embedding import Embedding, principal_axes
from dualjax.features import Features, learn_features
from dualjax.learners.regression import Prior
from dualjax.log import Log
from dualjax.models import Linear, LowRank
from dualjax.policy import Scorer

HESSIAN_BUDGET = 20_000_000  # items x inputs^2
PASS_BUDGET = 1e11  # events x inputs^2


class Design(NamedTuple):
    """inputs = features(contexts) @ encoder - centre"""

    features: Features
    encoder: np.ndarray | None  # [features, inputs]; None keeps every feature
    centre: np.ndarray  # [inputs]
    prior: Prior
    log: Log  # with the inputs as its contexts

    def scorer(self, model: Linear) -> Scorer:
        """The same scores from raw contexts, in the smaller of the two forms."""
        bias = model.bias - self.centre @ model.weights
        if self.encoder is None:
            return Scorer(self.features, Linear(model.weights, bias))
        if self.encoder.size + model.weights.size < len(self.encoder) * len(bias):
            return Scorer(self.features, LowRank(self.encoder, model.weights, bias))
        return Scorer(self.features, Linear(self.encoder @ model.weights, bias))


def scaled(log: Log, decay: float = 1.0) -> tuple[Features, Log]:
    """Square roots of shares of views, which tame heavy users and popular items; else z-scores."""
    features = learn_features(log, "sqrt" if log.schema.kind == "views" else "standard", decay)
    return features, features.encode(log)


def widest(log: Log) -> int:
    """The most inputs that the regression can afford on this log."""
    affordable = min(HESSIAN_BUDGET / log.n_items, PASS_BUDGET / len(log)) ** 0.5
    return int(np.clip(affordable, 4, 512))


def plain_design(log: Log, seed: int = 0) -> Design:
    """The scaled features, or their principal axes where they are view counts or too many."""
    features, log = scaled(log)
    width = min(12, widest(log)) if log.schema.kind == "views" else widest(log)
    if log.n_features > width:
        return embedded_design(features, log, Embedding(principal_axes(log.contexts, width, seed)))
    # Numbers and categories each get a prior of their own.
    group = 1 + (np.arange(log.n_features) >= len(log.schema.numeric))
    return make_design(
        features, log, None, Prior(group, np.zeros((log.n_items, len(group) + 1, 0)))
    )


def embedded_design(features: Features, log: Log, embedding: Embedding) -> Design:
    """Ties an item's clicks to its organic views, as strongly as the log bears out.

    The prior mean of its intercept follows its popularity, and that of its slopes its factors.
    """
    rank = embedding.encoder.shape[1]
    ties = np.zeros((log.n_items, rank + 1, 0 if embedding.items is None else 2))
    if embedding.items is not None:
        ties[:, 0, 0], ties[:, 1:, 1] = embedding.popularity, embedding.items
    return make_design(features, log, embedding.encoder, Prior(np.ones(rank, int), ties))


def make_design(features: Features, log: Log, encoder: np.ndarray | None, prior: Prior) -> Design:
    """`log` holds the scaled contexts, which this call may centre in place."""
    inputs = log.contexts if encoder is None else log.contexts @ encoder
    inputs = inputs.toarray() if sparse.issparse(inputs) else inputs
    centre = inputs.mean(axis=0, dtype=float).astype(np.float32)
    inputs -= centre
    return Design(features, encoder, centre, prior, replace(log, contexts=inputs, views=None))
