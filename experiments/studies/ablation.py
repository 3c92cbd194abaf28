"""`auto` taken apart: each step adds one ingredient to the step before."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import jax
import jax.numpy as jnp

import dualjax
from dualjax import losses
from dualjax.auto import regression
from dualjax.auto.regression import SlopesFit, fit_slopes, to_policy
from dualjax.base.aliases import HParams
from dualjax.base.options import Options
from dualjax.bayes import designs
from dualjax.data.encoder import Encoder
from dualjax.data.examples import Examples
from dualjax.data.log import Log
from dualjax.fitting.embedding import learn_embedding
from dualjax.fitting.problem import Problem
from dualjax.fitting.training import train
from dualjax.losses import Scores
from dualjax.losses.capped import capped_likelihood
from dualjax.models import Linear
from dualjax.policy import Policy
from dualjax.solve.likelihood import Likelihood
from dualjax.solve.rows import Rows, embedded

ALPHA = 0.999


def with_prior(method: str, log: Log, seed: int, **hparams: float) -> Policy:
    """One of the paper's losses on better features, with intercepts and a fixed prior."""
    return dualjax.fit(log, method, seed=seed, scale="sqrt", intercept=True, prior=0.3, **hparams)


def on_factors(log: Log, seed: int, *, ties: bool, effect: float | None) -> Policy:
    (encoder, examples), embedding = _scaled(log), _factors(log, seed)
    embedding = embedding if ties else embedding._replace(items=None)
    design = designs.embedded_design(examples.inputs, log.n_items, embedding)
    start = design.prior(Likelihood.of(log.reward, log.count))
    return to_policy(log, encoder, fit_slopes(start, Rows.of(examples), effect))


def without_ceiling(log: Log, seed: int) -> Policy:
    return to_policy(log, _scaled(log)[0], _selected(log, seed))


def with_policy_term(alpha: float, log: Log, seed: int) -> Policy:
    """The Dual Bandit objective, started from `auto`, with the prior and the link that it chose."""
    (encoder, examples), fit = _scaled(log), _levelled(log, seed)
    model, link = fit.posterior.model, fit.posterior.likelihood
    slopes = model.terms["slopes"]
    hparams = {
        "alpha": alpha,
        **link._replace(ceiling=min(link.ceiling, 1 - 1e-6)).hparams,
        "mean": fit.prior_mean.T,
        "variance": fit.posterior.gaussians["slopes"].prior_variance[:, None],
        "level": link.level,
    }
    features = replace(examples, inputs=embedded(slopes, examples.inputs)[:, 1:])
    start = Linear(slopes.weights[1:], slopes.weights[0] + link.level)
    [[solution]] = train([Problem(features, start)], _DUAL, [hparams], Options())
    weights = jnp.vstack([solution.params.bias - link.level, solution.params.weights])
    return Policy(encoder, model.with_weights({"slopes": jax.device_get(weights)}))


@losses.term
def _negative_log_posterior(scores: Scores, hparams: HParams) -> jax.Array:
    model = scores.params
    distance = jnp.vstack([model.bias - hparams["level"], model.weights]) - hparams["mean"]
    prior = jnp.sum(distance**2 / hparams["variance"]) / 2
    return capped_likelihood.of(scores, hparams) + prior / scores.total


_DUAL = losses.mix(losses.cb, _negative_log_posterior)


# Several steps share each of these.
@lru_cache(maxsize=1)
def _scaled(log: Log) -> tuple[Encoder, Examples]:
    return designs.scaled(log)


@lru_cache(maxsize=1)
def _selected(log: Log, seed: int) -> SlopesFit:
    return regression.best_design(log, Rows.of(_scaled(log)[1]), seed)[1]


@lru_cache(maxsize=1)
def _levelled(log: Log, seed: int) -> SlopesFit:
    return regression.with_ceiling(_selected(log, seed), Rows.of(_scaled(log)[1]))


@lru_cache(maxsize=1)
def _factors(log: Log, seed: int) -> designs.Embedding:
    return learn_embedding(log, _scaled(log)[1].inputs, regression.RANK, seed)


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
