"""The parts that objectives are made of. All are minimised.

Notation: N events, of which the set C of N1 have a reward r other than 0; z the score of the
logged action, pi its softmax probability, p its propensity, w = pi / p.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from dualjax.losses.compose import HParams, term
from dualjax.losses.scores import EXCLUDED, Scores
from dualjax.packing.matrix import take

UNIT, POSITIVE = (0, 1), (0, math.inf)


@term(rewards=UNIT)
def likelihood(scores: Scores, hparams: HParams) -> jax.Array:
    """Mean over N of the cross-entropy of r against sigmoid(z)."""
    return scores.mean(_cross_entropy(scores))


@term(rewards=UNIT)
def ips_likelihood(scores: Scores, hparams: HParams) -> jax.Array:
    """Mean over N of the cross-entropy divided by p."""
    return scores.mean(_cross_entropy(scores) / scores.propensity)


@term
def squared_error(scores: Scores, hparams: HParams) -> jax.Array:
    """Mean over N of (z - r)^2 / 2: the likelihood's counterpart for any rewards."""
    return scores.mean((scores.logit - scores.reward) ** 2) / 2


@term
def cb(scores: Scores, hparams: HParams) -> jax.Array:
    """-mean over C of r min(w, clip): the contextual bandit. Reads `clip` if given."""
    return -scores.clicked.mean(_clipped_rewards(scores.clicked, hparams))


@term(rewards=POSITIVE)
def log_cb(scores: Scores, hparams: HParams) -> jax.Array:
    """-mean over C of r ln(pi) / p."""
    clicked = scores.clicked
    return -clicked.mean(clicked.reward * clicked.log_probability / clicked.propensity)


@term
def ips(scores: Scores, hparams: HParams) -> jax.Array:
    """-mean over N of r min(w, clip): the textbook estimator. Reads `clip` if given."""
    return cb.of(scores, hparams) * _click_rate(scores)


@term(rewards=POSITIVE)
def log_ips(scores: Scores, hparams: HParams) -> jax.Array:
    """-mean over N of r ln(pi) / p: the textbook logarithmic estimator."""
    return log_cb.of(scores, hparams) * _click_rate(scores)


@term(whole_log=True)
def variance_penalty(scores: Scores, hparams: HParams) -> jax.Array:
    """sqrt(var / N1), var the sample variance over C of r min(w, clip) (POEM)."""
    clicked = scores.clicked
    n_clicks = _click_rate(scores) * scores.batch.n_events
    return _root(clicked.variance(_clipped_rewards(clicked, hparams)) / jnp.maximum(n_clicks, 1))


@term
def banditnet(scores: Scores, hparams: HParams) -> jax.Array:
    """-sum over N of (r - baseline) w, over N1. `baseline` defaults to the mean reward."""
    baseline = hparams.get("baseline", scores.mean(scores.reward))
    total = scores.sum((scores.reward - baseline) * scores.weight)
    return -total / jnp.where(scores.clicked.total > 0, scores.clicked.total, 1)


@term
def imitation(scores: Scores, hparams: HParams) -> jax.Array:
    """Mean over N of -ln(w), which estimates KL(logging, learnt)."""
    return scores.mean(jnp.log(scores.propensity) - scores.log_probability)


@term
def exact_imitation(scores: Scores, hparams: HParams) -> jax.Array:
    """Mean over N of KL(logging, learnt), from whole logging distributions."""
    logging = scores.logging
    divergence = jax.scipy.special.xlogy(logging, logging) - logging * scores.log_probabilities
    return scores.mean(take(divergence.sum(1), scores.batch.context))


@term(whole_log=True)
def snips(scores: Scores, hparams: HParams) -> jax.Array:
    """-sum(r w) / sum(w), over N."""
    return -scores.sum(scores.reward * _normalised_weights(scores))


@term(whole_log=True)
def snips_penalty(scores: Scores, hparams: HParams) -> jax.Array:
    """sqrt(sum(w^2 (r - V)^2)) / sum(w), over N, V the SNIPS value (Norm-POEM)."""
    weight = _normalised_weights(scores)
    return _root(scores.sum((weight * (scores.reward - scores.sum(scores.reward * weight))) ** 2))


@term(reward_model=True)
def doubly_robust(scores: Scores, hparams: HParams) -> jax.Array:
    """-mean over N of E_pi[q] + min(w, clip) (r - q), q cross-fitted (Dudik et al. 2011)."""
    residual = scores.reward - scores.logged(scores.predicted)
    return -scores.mean(scores.expected(scores.predicted) + _clipped(scores, hparams) * residual)


@term(whole_log=True)
def beta_ips(scores: Scores, hparams: HParams) -> jax.Array:
    """-(b + mean over N of w (r - b)), b the baseline of least variance (Gupta et al. 2024).

    b = sum((w^2 - w) r) / sum(w^2 - w). Near the logger the denominator vanishes or is negative,
    so it is kept above N / 10, which moves b towards the mean reward.
    """
    weight, centre = scores.weight, scores.mean(scores.reward)
    excess = weight**2 - weight
    shift = scores.mean(excess * (scores.reward - centre)) / jnp.maximum(scores.mean(excess), 0.1)
    return -(centre + shift + scores.mean(weight * (scores.reward - centre - shift)))


@term(rewards=POSITIVE)
def log_smoothing(scores: Scores, hparams: HParams) -> jax.Array:
    """-mean over N of ln(1 + l w r) / l (Sakhi et al. 2024). `smoothing` is l, or 1 / sqrt(N)."""
    clicked = scores.clicked
    strength = jnp.maximum(hparams.get("smoothing", scores.batch.n_events**-0.5), 1e-12)
    smoothed = jnp.log1p(strength * clicked.weight * clicked.reward) / strength
    return -clicked.sum(smoothed) / scores.total


@term
def exp_smoothing(scores: Scores, hparams: HParams) -> jax.Array:
    """-mean over N of r pi / p^e (Aouali et al. 2023). `power` is e, or 1 - N^(-1/4)."""
    clicked, power = scores.clicked, hparams.get("power", 1 - scores.batch.n_events**-0.25)
    return (
        -clicked.sum(clicked.reward * clicked.probability / clicked.propensity**power)
        / scores.total
    )


@term
def top_k(scores: Scores, hparams: HParams) -> jax.Array:
    """-mean over N of r (1 - (1 - pi)^k) / p, for lists of `k` items (Chen et al. 2019)."""
    clicked = scores.clicked
    listed = -jnp.expm1(hparams["k"] * jnp.log1p(-jnp.minimum(clicked.probability, 1 - 1e-7)))
    return -clicked.sum(clicked.reward * listed / clicked.propensity) / scores.total


@term
def l2(scores: Scores, hparams: HParams) -> jax.Array:
    """Half the sum of the squared weights, and of the intercepts' distances from their mean."""
    bias = jnp.asarray(scores.params.bias)
    return sum(jnp.sum(w**2) for w in (*scores.params.penalised, bias - bias.mean())) / jnp.array(2)


@term
def gaussian_prior(scores: Scores, hparams: HParams) -> jax.Array:
    """`l2` / (N prior^2): with `likelihood`, a prior of deviation `prior` on each weight."""
    return l2.of(scores, hparams) / (scores.batch.n_events * hparams["prior"] ** 2)


def _cross_entropy(scores: Scores) -> jax.Array:
    return _softplus(scores.logit) - scores.reward * scores.logit


@jax.custom_jvp
def _softplus(z: jax.Array) -> jax.Array:
    """`jax.nn.softplus` with one exponential for value and slope, at a third of the cost."""
    return jnp.maximum(z, 0) + jnp.log(1 + jnp.exp(-jnp.abs(z)))


@_softplus.defjvp
def _softplus_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Any, Any]:
    (z,), (tangent,) = primals, tangents
    small = jnp.exp(-jnp.abs(z))
    return _softplus(z), tangent * jnp.where(z > 0, 1, small) / (1 + small)


def _click_rate(scores: Scores) -> jax.Array:
    return scores.clicked.total / scores.total


def _clipped(scores: Scores, hparams: HParams) -> jax.Array:
    clip = hparams.get("clip")
    return scores.weight if clip is None else jnp.minimum(scores.weight, clip)


def _clipped_rewards(scores: Scores, hparams: HParams) -> jax.Array:
    return scores.reward * _clipped(scores, hparams)


def _normalised_weights(scores: Scores) -> jax.Array:
    """w / sum(w), in logarithms, since every w may underflow."""
    log_weight = scores.log_probability - jnp.log(scores.propensity)
    log_weight = jnp.where(scores.batch.count > 0, log_weight, EXCLUDED)
    weight = jnp.exp(log_weight - jax.lax.stop_gradient(log_weight.max()))
    return weight / scores.sum(weight)


def _root(value: jax.Array) -> jax.Array:
    """A square root whose gradient at 0 is 0."""
    positive = value > 1e-30
    return jnp.where(positive, jnp.sqrt(jnp.where(positive, value, 1)), 0)
