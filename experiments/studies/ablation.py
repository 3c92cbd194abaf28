"""`auto` taken apart: each step adds one ingredient to the step before."""

from collections.abc import Callable
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np

import dualjax
from dualjax import losses
from dualjax.base.aliases import HParams
from dualjax.base.options import Options
from dualjax.data.encoder import Encoder
from dualjax.data.examples import Examples
from dualjax.data.log import Log
from dualjax.fitting.embedding import Embedding, learn_embedding
from dualjax.fitting.problem import Problem
from dualjax.fitting.training import train
from dualjax.learners import design, evidence
from dualjax.learners.latent import to_policy
from dualjax.learners.likelihoods import capped_likelihood, likelihood_of
from dualjax.learners.regression import Regression, regress
from dualjax.losses import Scores
from dualjax.models import Linear
from dualjax.policy import Policy

ALPHA = 0.999


def with_prior(method: str, log: Log, seed: int, **hparams: float) -> Policy:
    """One of the paper's losses on better features, with intercepts and a fixed prior."""
    return dualjax.fit(log, method, seed=seed, scale="sqrt", intercept=True, prior=0.3, **hparams)


def on_factors(log: Log, seed: int, *, ties: bool, effect: float | None) -> Policy:
    features, encoded, embedding = _factors(log, seed)
    inputs = design.embedded_design(
        features, encoded, embedding if ties else embedding._replace(items=None)
    )
    return to_policy(log, inputs, regress(inputs.examples, inputs.prior, effect=effect))


def without_ceiling(log: Log, seed: int) -> Policy:
    return to_policy(log, *_selected(log, seed))


def with_policy_term(alpha: float, log: Log, seed: int) -> Policy:
    """The Dual Bandit objective, started from `auto`, with the prior and the link that it chose."""
    inputs, posterior = _selected(log, seed)[0], _levelled(log, seed)
    link = likelihood_of(inputs.examples, min(posterior.ceiling, 1 - 1e-6))
    hparams = {
        "alpha": alpha,
        **link.hparams,
        "mean": posterior.prior_mean.T,
        "variance": posterior.prior_variance[:, None],
    }
    [[solution]] = train([Problem(inputs.examples, posterior.model)], _DUAL, [hparams], Options())
    return to_policy(
        log, inputs, posterior._replace(model=Linear(*map(np.asarray, solution.params)))
    )


@losses.term
def _negative_log_posterior(scores: Scores, hparams: HParams) -> jax.Array:
    distance = jnp.vstack([scores.params.bias, scores.params.weights]) - hparams["mean"]
    return capped_likelihood.of(scores, hparams) + jnp.sum(distance**2 / hparams["variance"]) / (
        2 * scores.total
    )


_DUAL = losses.mix(losses.cb, _negative_log_posterior)


# Several steps share each of these.
@lru_cache(maxsize=1)
def _selected(log: Log, seed: int) -> tuple[design.Design, Regression]:
    return evidence.select(log, seed)[1:3]


@lru_cache(maxsize=1)
def _levelled(log: Log, seed: int) -> Regression:
    return evidence.with_ceiling(*_selected(log, seed))


@lru_cache(maxsize=1)
def _factors(log: Log, seed: int) -> tuple[Encoder, Examples, Embedding]:
    features, encoded = design.scaled(log)
    return features, encoded, learn_embedding(log, encoded.inputs, evidence.RANK, seed)


def _step(name: str, learn: Callable[[Log, int], Policy]) -> Callable[[Log, int], Policy]:
    def step(log: Log, seed: int) -> Policy:
        return learn(log, seed)

    step.__name__ = f"ablation_{name}"
    return step


STEPS = (
    _step("prior", partial(with_prior, "likelihood")),
    _step("prior_dual", partial(with_prior, "dual_bandit", alpha=ALPHA)),
    _step("factors", partial(on_factors, ties=False, effect=0.3)),
    _step("ties", partial(on_factors, ties=True, effect=0.3)),
    _step("evidence", partial(on_factors, ties=True, effect=None)),
    _step("counts", without_ceiling),
    _step("auto_dual", partial(with_policy_term, ALPHA)),
    _step("auto_dual_strong", partial(with_policy_term, 0.99)),
)
