"""`auto` taken apart: each step adds one ingredient to the step before."""

from collections.abc import Callable
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np

import dualjax
from dualjax import losses
from dualjax.embedding import Embedding, learn_embedding
from dualjax.features import Features
from dualjax.learners import auto, design
from dualjax.learners.latent import to_policy
from dualjax.learners.regression import regress
from dualjax.log import Log
from dualjax.losses import Scores
from dualjax.losses.compose import HParams
from dualjax.models import Linear
from dualjax.options import Options
from dualjax.policy import Policy
from dualjax.training import Problem, train

ALPHA = 0.999


def with_prior(method: str, log: Log, seed: int, **hparams: float) -> Policy:
    """One of the paper's losses on better features, with intercepts and a fixed prior."""
    return dualjax.fit(log, method, seed=seed, scale="sqrt", intercept=True, prior=0.3, **hparams)


def on_factors(log: Log, seed: int, *, ties: bool, effect: float | None) -> Policy:
    features, encoded, embedding = _factors(log, seed)
    inputs = design.embedded_design(
        features, encoded, embedding if ties else embedding._replace(items=None)
    )
    return to_policy(inputs, regress(inputs.log, inputs.prior, True, effect))


def with_policy_term(log: Log, seed: int) -> Policy:
    """The Dual Bandit objective, started from `auto` and under the prior that `auto` chose."""
    _, inputs, posterior, _ = auto.select(log, seed)
    mean, variance = posterior.prior_mean.T, posterior.prior_variance[:, None]

    @losses.term
    def prior(scores: Scores, hparams: HParams) -> jax.Array:
        theta = jnp.vstack([scores.params.bias, scores.params.weights])
        return jnp.sum((theta - mean) ** 2 / variance) / (2 * scores.batch.n_events)

    loss = losses.mix(losses.cb, losses.likelihood + prior)
    solution = train([Problem(inputs.log, posterior.model)], loss, [{"alpha": ALPHA}], Options())[
        0
    ][0]
    return to_policy(inputs, posterior._replace(model=Linear(*map(np.asarray, solution.params))))


@lru_cache(maxsize=1)  # three steps share it
def _factors(log: Log, seed: int) -> tuple[Features, Log, Embedding]:
    features, encoded = design.scaled(log)
    return features, encoded, learn_embedding(encoded, auto.RANK, seed)


STEPS: dict[str, Callable[[Log, int], Policy]] = {
    "ablation_prior": partial(with_prior, "likelihood"),
    "ablation_prior_dual": partial(with_prior, "dual_bandit", alpha=ALPHA),
    "ablation_factors": partial(on_factors, ties=False, effect=0.3),
    "ablation_ties": partial(on_factors, ties=True, effect=0.3),
    "ablation_evidence": partial(on_factors, ties=True, effect=None),
    "ablation_auto_dual": with_policy_term,
}
