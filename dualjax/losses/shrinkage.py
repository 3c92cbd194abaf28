"""The penalties that any loss gains from the hyperparameters `l2` and `prior`."""

import math

import jax
import jax.numpy as jnp

from dualjax.base.aliases import Scalar
from dualjax.base.errors import InputError
from dualjax.losses.scores import Scores


def half_squares(scores: Scores) -> jax.Array:
    model = scores.params
    if not hasattr(model, "penalised"):
        raise InputError(
            f"l2 and prior need the model's `penalised`; {type(model).__name__} has none"
        )
    bias = jnp.asarray(model.bias)
    return sum(jnp.sum(w**2) for w in (*model.penalised, bias - bias.mean())) / jnp.array(2)


def l2_penalty(scores: Scores, weight: Scalar) -> jax.Array:
    return half_squares(scores) * weight


def prior_penalty(scores: Scores, width: Scalar) -> jax.Array:
    return half_squares(scores) / (scores.batch.n_events * width**2)


PENALTIES = {"l2": l2_penalty, "prior": prior_penalty}
PENALTY_RANGES = {"l2": (0, math.inf), "prior": (1e-15, math.inf)}
