"""Terms that are only ever added to another loss, and so are no methods."""

import jax
import jax.numpy as jnp

from dualjax.base.aliases import HParams, Scalar
from dualjax.losses.defining import term
from dualjax.losses.scores import Scores
from dualjax.losses.shrinkage import PENALTY_RANGES, half_squares, prior_penalty
from dualjax.losses.weights import CLIP_RANGE, click_rate, clip, self_normalised
from dualjax.ope import estimators


@term(whole_log=True, ranges=CLIP_RANGE)
def variance_penalty(scores: Scores, hparams: HParams) -> Scalar:
    """POEM's penalty: the standard error of `cb`.

        sqrt(var / N1),   var = the sample variance over C of r min(w, clip)

    C holds the N1 events with a reward other than 0. w = pi / p is the logged item's softmax
    probability over its propensity, and r the reward.

    Hyperparameters:
        clip: The largest weight; by default there is none.

    Example:
        >>> round(float(losses.variance_penalty(params, batch)), 3)
        0.0
    """
    clicked = scores.clicked
    variance = clicked.variance(estimators.ips(clicked.feedback, clip(hparams)).numerator)
    return _root(variance / jnp.maximum(click_rate(scores) * scores.batch.n_events, 1))


@term(whole_log=True)
def snips_penalty(scores: Scores, hparams: HParams) -> Scalar:
    """Norm-POEM's penalty: the standard error of `snips`.

        sqrt(sum(w^2 (r - V)^2)) / sum(w),   V = sum(r w) / sum(w), over all events

    w = pi / p is the logged item's softmax probability over its propensity, and r the reward.

    Example:
        >>> round(float(losses.snips_penalty(params, batch)), 3)
        0.001
    """
    feedback = self_normalised(scores)
    error = feedback.weight * (scores.reward - estimators.snips(feedback).value)
    return _root(scores.sum(error**2))


@term(convex=True)
def imitation(scores: Scores, hparams: HParams) -> Scalar:
    """An estimate of KL(logging policy, learnt policy).

        mean over all events of ln(p / pi)

    pi is the logged item's softmax probability, and p its propensity.

    Example:
        >>> round(abs(float(losses.imitation(params, batch))), 3)
        0.0
    """
    # Apart, the first mean is constant, and is computed once outside the solver's loop.
    return scores.mean(jnp.log(scores.propensity)) - scores.policy_sum(1.0) / scores.total


@term(convex=True)
def exact_imitation(scores: Scores, hparams: HParams) -> Scalar:
    """KL(logging policy, learnt policy), from a log with whole logging distributions.

        mean over all events of the sum over items of p ln(p / pi)

    pi is an item's softmax probability, and p the logger's.

    Example:
        >>> whole = sim.simulate(world, "uniform", 100, distributions=True)
        >>> round(abs(float(losses.exact_imitation(params, dualjax.pack(whole)))), 3)
        0.0
    """
    logging = scores.logging
    divergence = jax.scipy.special.xlogy(logging, logging) - logging * scores.log_probabilities
    return scores.mean(scores.batch.of_rows(divergence.sum(1)))


@term(convex=True)
def l2(scores: Scores, hparams: HParams) -> Scalar:
    """The size of the model. The hyperparameter `l2` adds a multiple of it to any loss.

        (sum of the squares of `params.penalised` + sum of (bias - mean bias)^2) / 2

    Example:
        >>> round(float(losses.l2(policy.params, batch)), 3)  # ten weights of 1
        5.0
    """
    return half_squares(scores)


@term(ranges={"prior": PENALTY_RANGES["prior"]}, convex=True)
def gaussian_prior(scores: Scores, hparams: HParams) -> Scalar:
    """With `likelihood`, a normal prior on each weight. The hyperparameter adds it to any loss.

        l2 / (events * prior^2)

    Hyperparameters:
        prior: Its standard deviation.

    Example:
        >>> round(float(losses.gaussian_prior(policy.params, batch, {"prior": 0.5})) * len(log))
        20
    """
    return prior_penalty(scores, hparams["prior"])


def _root(value: jax.Array) -> jax.Array:
    """A square root whose gradient at 0 is 0."""
    positive = value > 1e-30
    return jnp.where(positive, jnp.sqrt(jnp.where(positive, value, 1)), 0)
