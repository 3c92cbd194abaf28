"""The terms with which the two papers raise a policy's estimated reward."""

import jax.numpy as jnp

from dualjax.base.aliases import HParams, Scalar
from dualjax.losses.compose import UNBOUNDED
from dualjax.losses.defining import term
from dualjax.losses.scores import Scores
from dualjax.losses.weights import CLIP_RANGE, NOT_NEGATIVE, click_rate, clip, self_normalised
from dualjax.ope import estimators


@term(ranges=CLIP_RANGE)
def cb(scores: Scores, hparams: HParams) -> Scalar:
    """The contextual bandit: IPS, averaged over the clicks.

        -mean over C of r min(w, clip)

    C holds the N1 events with a reward other than 0. w = pi / p is the logged item's softmax
    probability over its propensity, and r the reward.

    Hyperparameters:
        clip: The largest weight; by default there is none.

    Example:
        >>> round(float(losses.cb(params, batch)), 3)
        -1.0
    """
    return -estimators.ips(scores.clicked.feedback, clip(hparams)).value


@term(rewards=NOT_NEGATIVE, convex=True)
def log_cb(scores: Scores, hparams: HParams) -> Scalar:
    """The logarithmic contextual bandit, which is convex for a linear model.

        -mean over C of r ln(pi) / p

    C holds the N1 events with a reward other than 0. pi is the logged item's softmax probability, p
    its propensity, and r the reward.

    Example:
        >>> round(float(losses.log_cb(params, batch)), 2)
        23.03
    """
    clicked = scores.clicked
    return -clicked.policy_sum(clicked.reward / clicked.propensity) / clicked.total


@term(ranges=CLIP_RANGE)
def ips(scores: Scores, hparams: HParams) -> Scalar:
    """The textbook IPS estimator, negated.

        -mean over all events of r min(w, clip)

    w = pi / p is the logged item's softmax probability over its propensity, and r the reward.

    Hyperparameters:
        clip: The largest weight; by default there is none.

    Example:
        >>> round(float(losses.ips(params, batch)), 2)
        -0.01
    """
    return cb.of(scores, hparams) * click_rate(scores)


@term(rewards=NOT_NEGATIVE, convex=True)
def log_ips(scores: Scores, hparams: HParams) -> Scalar:
    """The textbook logarithmic IPS estimator, negated.

        -mean over all events of r ln(pi) / p

    pi is the logged item's softmax probability, p its propensity, and r the reward.

    Example:
        >>> round(float(losses.log_ips(params, batch)) / log.mean_reward, 2)
        23.03
    """
    return log_cb.of(scores, hparams) * click_rate(scores)


@term(ranges={"baseline": UNBOUNDED})
def banditnet(scores: Scores, hparams: HParams) -> Scalar:
    """IPS on rewards less a baseline, so that events without a click count too.

        -sum over all events of (r - baseline) w, over N1

    N1 is the number of events with a reward other than 0. w = pi / p is the logged item's softmax
    probability over its propensity, and r the reward.

    Hyperparameters:
        baseline: By default the mean reward.

    Example:
        >>> round(float(losses.banditnet(params, batch, {"baseline": 0.0})), 3)
        -1.0
    """
    baseline = hparams.get("baseline", scores.mean(scores.reward))
    gain = (scores.reward - baseline) / scores.propensity
    return -scores.policy_sum(gain, jnp.exp) / scores.clicked.total


@term(whole_log=True)
def snips(scores: Scores, hparams: HParams) -> Scalar:
    """The self-normalised IPS estimator, negated.

        -sum(r w) / sum(w), over all events

    w = pi / p is the logged item's softmax probability over its propensity, and r the reward.

    Example:
        >>> round(float(losses.snips(params, batch)), 2)
        -0.01
    """
    return -estimators.snips(self_normalised(scores)).value
