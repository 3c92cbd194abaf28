"""Low-dimensional pictures of users and items, learnt without looking at a reward."""

import numpy as np

from dualjax.base.aliases import PyTree
from dualjax.base.errors import InputError
from dualjax.base.options import Options
from dualjax.bayes.designs import Embedding, principal_axes, unit_variance
from dualjax.data.arrays import HostMatrix
from dualjax.data.examples import Examples
from dualjax.data.log import Log
from dualjax.fitting.problem import Problem
from dualjax.fitting.training import train
from dualjax.losses import Loss, log_cb
from dualjax.models import LowRank

FULL_SOFTMAX_UP_TO = 256  # items
ENOUGH_SCORES = 3_000_000  # contexts x items: a few thousand numbers need no more data
NEGATIVES = 256


def learn_embedding(log: Log, inputs: HostMatrix, rank: int, seed: int = 0) -> Embedding:
    """From predicting each user's next views, or from principal axes if the log has no views.

    `inputs` are the log's contexts, scaled.
    """
    if log.n_features == 0:
        raise InputError("the log has no features to embed")
    axes, pairs = principal_axes(inputs, rank, seed), _next_views(log, inputs)
    if pairs is None:
        return Embedding(axes)
    views = np.bincount(pairs.action, minlength=log.n_items)
    level = np.log(views + 0.5, dtype=np.float32)
    start = LowRank(axes, np.zeros((axes.shape[1], log.n_items), np.float32), level - level.mean())
    model = fit_views(pairs, start, log_cb, seed)
    return _balanced(model, inputs[:: max(1, inputs.shape[0] // 100_000)], views)


def fit_views(views: Examples, start: PyTree, loss: Loss, seed: int) -> PyTree:
    """The model that minimises a loss of the softmax over viewed items, with a prior of width 1."""
    if views.n_items <= FULL_SOFTMAX_UP_TO:
        n_folds = -(-views.n_contexts * views.n_items // ENOUGH_SCORES)
        views = views.select(views.folds(n_folds, seed) == 0)
        options = Options(solver="lbfgs", max_iterations=100)
    else:
        options = Options(
            seed=seed, negatives=NEGATIVES, epochs=8, batch_size=4096, holdout=0.03,
            learning_rate=0.02,
        )  # fmt: skip
    [[found]] = train([Problem(views, start)], loss, [{"prior": 1.0}], options, if_small="least")
    return found.params


def pretrained(start: LowRank, log: Log, inputs: HostMatrix, seed: int) -> LowRank:
    """A low-rank model whose encoder starts as the embedding of the log's users."""
    learnt = learn_embedding(log, inputs, start.encoder.shape[1], seed).encoder
    return start._replace(encoder=np.hstack([learnt, start.encoder[:, learnt.shape[1] :]]))


def _next_views(log: Log, inputs: HostMatrix) -> Examples | None:
    """Examples in which each context 'clicks' the items that its user viewed next."""
    if (views := log.views) is None or not len(views.item):
        return None
    seen = np.flatnonzero(views.stop > views.start)
    stops, first = np.unique(views.stop[seen], return_index=True)
    latest = np.searchsorted(stops, np.arange(len(views.item)), "right") - 1
    usable = np.flatnonzero(latest >= 0)
    usable = usable[views.user[stops[latest[usable]] - 1] == views.user[usable]]
    if not len(usable):
        return None
    ones = np.ones(len(usable))
    context, item, user = seen[first[latest[usable]]], views.item[usable], views.user[usable]
    return Examples(inputs, log.n_items, context, item, ones, ones, propensity=ones, user=user)


def _balanced(model: LowRank, x: HostMatrix, views: np.ndarray) -> Embedding:
    """Moves all scale to the users' side, so that an axis which predicts little is small."""
    trust = views / (views + 30.0)  # the factors of a rarely viewed item are mostly noise
    trust /= trust.sum()
    items = model.weights.T - trust @ model.weights.T
    variance, axes = np.linalg.eigh((items.T * trust) @ items)
    spread = np.sqrt(np.maximum(variance, 1e-6 * variance.max() + 1e-30))
    appetite = model.bias + np.asarray(x.mean(axis=0)) @ model.encoder @ model.weights
    appetite = appetite - trust @ appetite
    return Embedding(
        unit_variance(model.encoder @ axes * spread, x),
        items @ axes / spread,
        appetite / (np.sqrt(trust @ appetite**2) or 1),
    )
