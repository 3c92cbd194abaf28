"""Terms that fit a model of the reward: the value half of a Dual Bandit."""

import jax
import jax.numpy as jnp

from dualjax.base.aliases import HParams, Scalar
from dualjax.losses.defining import term
from dualjax.losses.scores import Scores


@term(rewards=(0, 1), convex=True)
def likelihood(scores: Scores, hparams: HParams) -> Scalar:
    """Logistic regression of the reward on the logged item's score.

        mean over all events of CE

    CE is the cross-entropy of the reward r against sigmoid(z), z the score of the logged item. With
    position bias, sigmoid(z) is multiplied by how often its slot is seen.

    Example:
        >>> round(float(losses.likelihood(params, batch)), 3)
        0.693
    """
    return scores.mean(cross_entropy(scores))


@term(rewards=(0, 1), convex=True)
def ips_likelihood(scores: Scores, hparams: HParams) -> Scalar:
    """The likelihood as if every item had been shown equally often.

        mean over all events of CE / p

    CE is the cross-entropy of the reward r against sigmoid(z), z the score of the logged item. p is
    that item's propensity.

    Example:
        >>> round(float(losses.ips_likelihood(params, batch)), 3)
        6.931
    """
    return scores.mean(cross_entropy(scores) / scores.propensity)


@term(convex=True)
def squared_error(scores: Scores, hparams: HParams) -> Scalar:
    """The likelihood's counterpart for any rewards.

        mean over all events of (z - r)^2 / 2

    z is the score of the logged item, times any position bias, and r the reward.

    Example:
        >>> round(float(losses.squared_error(params._replace(bias=0.5), batch)), 3)
        0.125
    """
    predicted = scores.logit if scores.seen is None else scores.seen * scores.logit
    return scores.mean((predicted - scores.reward) ** 2) / 2


def cross_entropy(scores: Scores) -> jax.Array:
    z, reward, seen = scores.logit, scores.reward, scores.seen
    if seen is None:
        return _softplus(z) - reward * z
    # 1 - seen * sigmoid(z) is (1 + (1 - seen) exp(z)) / (1 + exp(z)).
    unseen = _softplus(z + jnp.log(jnp.maximum(1 - seen, 1e-12)))
    return _softplus(z) - reward * (z + jnp.log(seen)) - (1 - reward) * unseen


@jax.custom_jvp
def _softplus(z: jax.Array) -> jax.Array:
    """`jax.nn.softplus` with one exponential for value and slope, at a third of the cost."""
    return jnp.maximum(z, 0) + jnp.log(1 + jnp.exp(-jnp.abs(z)))


@_softplus.defjvp
def _softplus_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (z,), (tangent,) = primals, tangents
    small = jnp.exp(-jnp.abs(z))
    # At 0, JAX gives `abs` the slope 1. This branch agrees, so the curvature there is right too.
    return _softplus(z), tangent * jnp.where(z >= 0, 1, small) / (1 + small)
