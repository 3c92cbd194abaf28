"""What several terms compute from the importance weights."""

import math

import jax
import jax.numpy as jnp

from dualjax.base.aliases import Array, HParams
from dualjax.losses.plackett_luce import EXCLUDED
from dualjax.losses.scores import Scores
from dualjax.ope.feedback import Feedback

CLIP_RANGE = {"clip": (1e-30, math.inf)}
NOT_NEGATIVE = (0, math.inf)


def clip(hparams: HParams) -> float:
    given = hparams.get("clip")
    return math.inf if given is None else given


def click_rate(scores: Scores) -> Array:
    """What turns a mean over the clicks into one over all events."""
    return scores.clicked.batch.total / scores.total


def self_normalised(scores: Scores) -> Feedback:
    """Feedback whose weights sum to 1. They are scaled in logarithms, since all may underflow."""
    log_weight = scores.log_probability - jnp.log(scores.propensity)
    log_weight = jnp.where(scores.batch.count > 0, log_weight, EXCLUDED)
    weight = jnp.exp(log_weight - jax.lax.stop_gradient(log_weight.max()))
    rows = scores.reward, jnp.ones_like(weight), weight / scores.sum(weight)
    return Feedback.unchecked(*rows, None, None, scores.batch.count, 1.0)
