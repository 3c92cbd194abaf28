"""A Laplace approximation of the posterior around a policy's scores."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import linalg, sparse

from dualjax.base.errors import InputError, check_count
from dualjax.data.encoder import recent_counts
from dualjax.data.examples import Examples
from dualjax.data.log import Log
from dualjax.data.thinning import affordable
from dualjax.fitting.embedding import principal_axes
from dualjax.learners.likelihoods import Likelihood, likelihood_of
from dualjax.learners.regression import Prior, Resumed, regress
from dualjax.models.blend import Blend
from dualjax.models.factors import Projection, sources
from dualjax.models.pair_posterior import PairPosterior
from dualjax.models.posterior import Posterior
from dualjax.models.protocol import Inputs, Model, hidden, is_pair_model, scores
from dualjax.models.updated import Updated
from dualjax.policy import Policy
from dualjax.serving.blocks import SCORES_PER_BLOCK
from dualjax.serving.requests import aligned_log

MAX_HESSIAN_VALUES = 2_000_000  # items x factors^2, unless that leaves fewer than `FEW_FACTORS`
FEW_FACTORS, MAX_FEW_VALUES = 16, 20_000_000
MAX_FACTOR_VALUES = 50_000_000  # contexts x factors


def with_posterior(policy: Policy, log: Log, rank: int = 256) -> Policy:
    """Adds a posterior, so that the policy can give `deviations`, explore by them, and `update`.

    It covers each item's intercept, and its slopes along the leading directions of the model's
    inputs: fewer for large catalogues. What the model is unsure of in other directions is left out.

    Args:
        policy: Learnt from this log, with scores that are logits, or else rewards.
        log: What it was learnt from.
        rank: The most directions.

    Example:
        >>> learnt = recipe.with_posterior(dualjax.fit(log, "likelihood", prior=0.1), log)
        >>> learnt.deviations(np.ones(10)).shape
        (1, 10)
    """
    check_count("rank", rank, 0, 256)
    if isinstance(policy.posterior, PairPosterior) or isinstance(policy.params, Updated):
        return policy
    if is_pair_model(policy.params):
        raise InputError("a model of pairs gets its posterior from auto or recipe.pair_regression")
    if not hasattr(policy.params, "embed"):
        raise InputError(f"a posterior needs a model, and {policy.method} has none")
    return replace(policy, posterior=posterior_of(policy, log, rank))


def posterior_of(
    policy: Policy, log: Log, rank: int = 256, prior: Model | None = None
) -> Posterior:
    """`prior` is a model of what the scores were expected to be, before any reward was seen."""
    whole, model = log, policy.scorer.params
    log = aligned_log(affordable(log, 0), policy.origin)
    fit, raw = likelihood_of(Examples.of(log)), recent_counts(log, policy.encoder.decay)
    sample = policy.encoder(raw[log.context[:: 1 + len(log) // 4000]])
    most = max(MAX_HESSIAN_VALUES, min(MAX_FEW_VALUES, log.n_items * (FEW_FACTORS + 1) ** 2))
    rank = min(rank, int((most / log.n_items) ** 0.5) - 1, MAX_FACTOR_VALUES // raw.shape[0])
    projection, group = _projection(sources(model, sample), rank)
    x = np.column_stack([np.ones(sample.shape[0]), projection(model, sample)]).astype(float)
    gram = x.T @ x + 1e-6 * np.eye(x.shape[1])

    def coefficients(of: Model) -> np.ndarray:
        blocks = (x[rows].T @ scores(of, sample[rows]) for rows in _slices(len(x), log.n_items))
        return linalg.solve(gram, sum(blocks) / fit.unit).T - fit.level * np.eye(1, x.shape[1])

    mode = coefficients(model)
    ties = np.zeros((*mode.shape, 0))
    if prior is not None:
        ties = coefficients(prior)[..., None]
        ties = 3 * (ties - ties.mean(axis=0))  # so that its coefficient of 1 is a likely one
    examples, offset = in_factors(policy, log, projection, mode, fit)
    found = regress(examples, Prior(group, ties), fit, resumed=Resumed(mode, offset, n_passes=1))
    # A sample's gradient is mostly noise, and so long a log has all but outweighed the prior.
    information = (
        found.information
        if len(log) == len(whole)
        else np.einsum("aij,aj->ai", found.hessian, mode)
    )
    arrays = mode, found.hessian, information, ties, found.prior_variance / fit.unit**2
    numbers = 0 if fit.is_logistic else fit.unit, fit.level, np.zeros((3, 0, log.n_items))
    return Posterior(*projection, group, *(np.asarray(a, np.float32) for a in (*arrays, *numbers)))  # type: ignore[arg-type]


def in_factors(
    policy: Policy, log: Log, projection: Projection, mode: np.ndarray, fit: Likelihood
) -> tuple[Examples, np.ndarray]:
    """The log with the factors as its inputs, and [events] the part of the policy's score, in the
    likelihood's units, that `mode` does not give."""
    model, raw = policy.scorer.params, recent_counts(log, policy.encoder.decay)
    factors = np.empty((raw.shape[0], len(projection.centre)), np.float32)
    offset, order = np.empty(len(log), np.float32), np.argsort(log.context, kind="stable")
    ordered = log.context[order]
    for rows in _slices(len(factors), log.n_items if isinstance(model, Blend | Updated) else 1):
        inputs = policy.encoder(raw[rows])
        is_updated = isinstance(model, Updated)
        own = (model.base, model.base_inputs(inputs)) if is_updated else (model, inputs)
        factors[rows] = projection(*own)
        events = order[slice(*np.searchsorted(ordered, [rows.start, rows.stop]))]
        for part in (events[each] for each in _slices(len(events), 1)):
            context, item = log.context[part], log.action[part]
            along = np.einsum("ek,ek->e", factors[context], mode[item, 1:]) + mode[item, 0]
            score = _logged_scores(model, inputs, context - rows.start, item)
            offset[part] = score / fit.unit - fit.level - along
    return Examples.of(log, factors), offset


def _logged_scores(model: Model, inputs: Inputs, row: np.ndarray, item: np.ndarray) -> np.ndarray:
    rows, row = np.unique(row, return_inverse=True)
    if isinstance(model, Blend | Updated):
        return np.asarray(scores(model, inputs[rows]))[row, item]
    x, head = hidden(model, inputs[rows]), np.asarray(model.head)
    bias = np.broadcast_to(model.bias, head.shape[1])[item]
    if not sparse.issparse(x):
        return np.einsum("eh,eh->e", np.asarray(x)[row], head.T[item]) + bias
    entries = x[row].tocoo()
    return (
        np.bincount(entries.row, entries.data * head[entries.col, item[entries.row]], len(row))
        + bias
    )


def _slices(length: int, width: int) -> Iterator[slice]:
    size = max(1, SCORES_PER_BLOCK // max(width, 512))
    return (slice(first, first + size) for first in range(0, length, size))


def _projection(samples: list[Inputs], rank: int) -> tuple[Projection, np.ndarray]:
    """Each source's principal components, and [k] groups that let the prior follow their order."""
    bases, groups, left = [], [], rank
    for number, sample in enumerate(samples):
        share = left // (len(samples) - number)
        bases.append(_components(sample if sparse.issparse(sample) else np.asarray(sample), share))
        groups.append(
            1 + 4 * number + np.searchsorted([4, 16, 64], np.arange(bases[-1].shape[1]), "right")
        )
        left -= bases[-1].shape[1]
    centre = [np.asarray(x.mean(axis=0)) @ basis for x, basis in zip(samples, bases, strict=True)]
    basis = linalg.block_diag(*bases).astype(np.float32)
    return Projection(basis, np.concatenate(centre, dtype=np.float32)), np.concatenate(groups)


def _components(x: Inputs, rank: int) -> np.ndarray:
    """[columns, at most rank] without those along which nothing varies."""
    if not min(rank, x.shape[1]):
        return np.zeros((x.shape[1], 0))
    if x.shape[1] > 4 * rank:
        axes = principal_axes(x, rank)
    else:
        dense = x.toarray() if sparse.issparse(x) else x
        axes = np.linalg.eigh(np.atleast_2d(np.cov(dense.T, bias=True)))[1][:, ::-1][:, :rank]
    variance = np.var(x @ axes.astype(float), axis=0)
    return axes[:, variance > max(1e-6 * variance.max(), 1e-12)]
