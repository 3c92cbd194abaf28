"""The inputs of the Bayesian regression, and the way from its answer back to a policy."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dualjax.data.encoder import Encoder, learn_scaling
from dualjax.data.examples import Examples
from dualjax.data.log import Log
from dualjax.fitting.embedding import Embedding, principal_axes
from dualjax.learners.regression import Prior
from dualjax.models import MLP, Linear, LowRank
from dualjax.serving.scorer import Scorer

HESSIAN_BUDGET = 20_000_000  # items x inputs^2
PASS_BUDGET = 1e11  # events x inputs^2
SOLVE_BUDGET = 2e7  # items x inputs^3


class Hinges(NamedTuple):
    """relu(inputs @ direction + offset) - centre"""

    direction: np.ndarray
    offset: np.ndarray
    centre: np.ndarray


class Design(NamedTuple):
    """inputs = features(contexts) @ encoder - centre, followed by any hinges of those"""

    features: Encoder
    encoder: np.ndarray | None  # [features, inputs]; None keeps every feature
    centre: np.ndarray  # [inputs]
    prior: Prior
    examples: Examples
    hinges: Hinges | None = None

    def scorer(self, model: Linear) -> Scorer:
        """The same scores from raw contexts, in the smaller of the two forms."""
        if self.hinges is not None:
            return Scorer(self.features, self._network(model, self.hinges))
        bias = model.bias - self.centre @ model.weights
        if self.encoder is None:
            return Scorer(self.features, Linear(model.weights, bias))
        if self.encoder.size + model.weights.size < len(self.encoder) * len(bias):
            return Scorer(self.features, LowRank(self.encoder, model.weights, bias))
        return Scorer(self.features, Linear(self.encoder @ model.weights, bias))

    def _network(self, model: Linear, hinges: Hinges) -> MLP:
        """The linear inputs pass through the hidden layer as relu(x) - relu(-x)."""
        width = len(self.centre)
        same = np.eye(width, dtype=np.float32)
        into = np.hstack([same, -same, hinges.direction])
        offset = np.pad(hinges.offset, (2 * width, 0)) - self.centre @ into
        linear, bent = np.split(model.weights, [width])
        encoder = into if self.encoder is None else self.encoder @ into
        weights = np.vstack([linear, -linear, bent])
        return MLP(encoder, offset, weights, model.bias - hinges.centre @ bent)


def scaled(log: Log, decay: float = 1.0) -> tuple[Encoder, Examples]:
    """Square roots of shares of views, which tame heavy users and popular items; else z-scores."""
    features = learn_scaling(log, "sqrt" if log.schema.kind == "views" else "standard", decay)
    return features, features.encode(log)


def affordable_width(log: Log | Examples) -> int:
    """The most inputs that the regression can afford on this log."""
    affordable = min(HESSIAN_BUDGET / log.n_items, PASS_BUDGET / len(log)) ** 0.5
    return int(np.clip(affordable, 4, 512))


def plain_design(log: Log, seed: int = 0, max_width: int = 512) -> Design:
    """The scaled features, or their principal axes where they are view counts or too many."""
    features, examples = scaled(log)
    width = min(12 if log.schema.kind == "views" else 512, max_width, affordable_width(log))
    if examples.n_inputs > width:
        return embedded_design(
            features, examples, Embedding(principal_axes(examples.inputs, width, seed))
        )
    # Numbers and categories each get a prior of their own.
    group = 1 + (np.arange(examples.n_inputs) >= len(log.schema.numeric))
    return make_design(
        features, examples, None, Prior(group, np.zeros((log.n_items, len(group) + 1, 0)))
    )


def judging_design(log: Log, seed: int = 0) -> Design:
    """For an estimator's reward model, which only lowers the variance, and so must be cheap."""
    return plain_design(log, seed, max(4, int((SOLVE_BUDGET / log.n_items) ** (1 / 3))))


def embedded_design(
    features: Encoder, examples: Examples, embedding: Embedding, n_counts: int = 0
) -> Design:
    """Ties an item's clicks to its organic views, as strongly as the log bears out.

    The prior mean of its intercept follows its popularity, and that of its slopes its factors.
    `n_counts` adds the most viewed items' own counts, tied by the effect of seeing an item again.
    """
    rank, usage = embedding.encoder.shape[1], np.asarray(examples.inputs.mean(axis=0))
    top = np.argsort(-usage, kind="stable")[:n_counts]
    picks = np.zeros((examples.n_inputs, len(top)), np.float32)
    picks[top, np.arange(len(top))] = 1
    ties = np.zeros((examples.n_items, 1 + rank + len(top), 3))
    if embedding.items is not None and embedding.popularity is not None:
        # Popularity is the weaker clue: people click what they would not have found themselves.
        ties[:, 0, 0], ties[:, 1 : 1 + rank, 1] = embedding.popularity / 2, embedding.items
    ties[top, 0, 2], ties[top, 1 + rank + np.arange(len(top)), 2] = usage[top], 1
    prior = Prior(np.repeat([1, 2], [rank, len(top)]), ties)
    return make_design(features, examples, np.hstack([embedding.encoder, picks]), prior)


def hinged_design(design: Design, n_hinges: int, seed: int = 0) -> Design:
    """Adds random hinges relu(u . (x - an example)) to a design, for curves and interactions."""
    x, random = design.examples.inputs, np.random.default_rng(seed)
    # Directions between examples follow the data, however many of the features are idle.
    first, second = x[random.integers(0, len(x), (2, n_hinges))]
    direction = (first - second).T
    direction /= np.maximum((x[:10_000] @ direction).std(axis=0), 1e-6)
    offset = -np.einsum("hi,ih->h", (first + second) / 2, direction)
    hinges = np.maximum(x @ direction + offset, 0)
    centre = hinges.mean(axis=0)
    group = np.append(design.prior.group, np.full(n_hinges, 3))
    return design._replace(
        hinges=Hinges(direction, offset, centre),
        prior=Prior(group, np.pad(design.prior.ties, ((0, 0), (0, n_hinges), (0, 0)))),
        examples=replace(design.examples, inputs=np.hstack([x, hinges - centre])),
    )


def make_design(
    features: Encoder, examples: Examples, encoder: np.ndarray | None, prior: Prior
) -> Design:
    """This call may centre the scaled inputs in place."""
    inputs = examples.inputs if encoder is None else examples.inputs @ encoder
    inputs = inputs.toarray() if sparse.issparse(inputs) else inputs
    centre = inputs.mean(axis=0, dtype=float).astype(np.float32)
    inputs -= centre
    return Design(features, encoder, centre, prior, replace(examples, inputs=inputs))
