"""A Laplace approximation of the posterior around a policy's scores."""

from dataclasses import replace

import numpy as np

from dualjax.base.errors import InputError, check_count
from dualjax.data.encoder import recent_counts
from dualjax.data.examples import Examples
from dualjax.data.log import Log
from dualjax.learners.likelihoods import expand, likelihood_of, to_blocks
from dualjax.models.pair_posterior import PairPosterior
from dualjax.models.posterior import Posterior
from dualjax.models.protocol import Inputs, hidden, is_pair_model
from dualjax.serving.blocks import SCORES_PER_BLOCK
from dualjax.serving.policy import Policy
from dualjax.serving.requests import aligned_log

MIN_SPREAD = 0.05  # of a factor's coefficients between items, however alike the fitted ones are
MAX_HESSIAN_VALUES = 20_000_000


def with_posterior(policy: Policy, log: Log, rank: int = 16) -> Policy:
    """Adds a posterior, so that the policy can give `deviations`.

    It covers each item's intercept, and its slopes along the few directions in which the scores
    vary most. What the model is unsure of in other directions is left out.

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
    if isinstance(policy.posterior, PairPosterior):
        return policy
    if is_pair_model(policy.params):
        raise InputError("a model of pairs gets its posterior from auto or recipe.pair_regression")
    if not hasattr(model := policy.params, "embed"):
        raise InputError(f"a posterior needs a model, and {policy.method} has none")
    log = aligned_log(log, policy.origin)
    examples, head = (
        Examples.of(log, recent_counts(log, policy.encoder.decay)),
        np.asarray(model.head),
    )
    fit = likelihood_of(examples)

    def embedded(contexts: np.ndarray | slice) -> Inputs:
        return hidden(model, policy.encoder(examples.inputs[contexts]))

    sample = embedded(examples.context[:: 1 + len(examples) // 4000])
    mean = np.asarray(sample.mean(axis=0))
    rank = min(rank, int((MAX_HESSIAN_VALUES / log.n_items) ** 0.5) - 1)
    basis = _directions(sample, mean, head, rank)
    factors = np.empty((examples.n_contexts, basis.shape[1]), np.float32)
    size = max(1, SCORES_PER_BLOCK // max(len(head), 512))
    for first in range(0, len(factors), size):
        factors[first : first + size] = embedded(slice(first, first + size)) @ basis
    factors -= (centre := mean @ basis)
    seen = np.asarray(sample @ basis - centre)
    slopes = np.asarray(seen.T @ sample) @ head / len(seen)
    theta = np.vstack([mean @ head + model.bias, slopes]).T / fit.unit
    theta[:, 0] -= fit.level
    blocks = to_blocks(replace(examples, inputs=factors), fit.unit)
    hessian = expand(fit, factors, blocks, theta)[0]
    variance = _prior_variance(hessian, theta)
    scaled = (np.float32(hessian / fit.unit**2), np.float32(variance * fit.unit**2))
    return replace(policy, posterior=Posterior(basis, centre, *scaled))  # type: ignore[arg-type]


def _directions(sample: np.ndarray, mean: np.ndarray, head: np.ndarray, rank: int) -> np.ndarray:
    """[hidden, k] the scores' principal components, each of variance 1."""
    some = head[:, :: 1 + head.shape[1] // 256]
    scores = np.asarray(sample @ some, float) - mean @ some
    variance, axes = np.linalg.eigh(np.atleast_2d(np.cov(scores.T, bias=True)))
    kept = np.flatnonzero(variance > max(1e-4 * variance[-1], 1e-10))[::-1][:rank]
    return (some @ axes[:, kept] / np.sqrt(variance[kept])).astype(np.float32)


def _prior_variance(hessian: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """How much items differ, by expectation-maximisation: fitted coefficients are shrunk."""
    squares = theta.var(axis=0) + MIN_SPREAD**2
    variance, curvature = squares, np.einsum("aii->ai", hessian)
    for _ in range(10):
        variance = squares + np.mean(1 / (curvature + 1 / variance), axis=0)
    return variance
