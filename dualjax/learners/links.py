"""How a score becomes an expected reward: each row's likelihood, to second order in its score."""

from typing import NamedTuple

import numpy as np
from scipy import special


class Expansion(NamedTuple):
    value: float  # summed over the rows, up to terms without the score
    slope: np.ndarray  # [rows]
    curvature: np.ndarray  # [rows] the expected one, which is never negative


def gaussian(score: np.ndarray, events: np.ndarray, reward: np.ndarray) -> Expansion:
    """With a variance of 1. Here and below, `reward` is the sum over a row's `events`."""
    return Expansion(reward @ score - events @ score**2 / 2, reward - events * score, events)


def logistic(score: np.ndarray, events: np.ndarray, reward: np.ndarray) -> Expansion:
    rate = special.expit(score)
    value = reward @ score - events @ np.logaddexp(0, score)
    return Expansion(value, reward - events * rate, events * rate * (1 - rate))


def capped(
    level: float, ceiling: float, score: np.ndarray, events: np.ndarray, reward: np.ndarray
) -> Expansion:
    """A logistic curve that levels off at `ceiling`: no item pleases a user who is not looking.

    It touches the plain curve at the score `level`, so that one prior suits both.
    """
    steepness, offset = capped_shape(level, ceiling)
    inner = steepness * score + offset
    share = special.expit(inner)
    rate = ceiling * share
    gain = steepness * (1 - share) / (1 - rate)  # of the rate's logit, per unit of score
    value = reward @ (np.log(ceiling) + special.log_expit(inner))
    value += (events - reward) @ np.log1p(-rate)
    return Expansion(value, gain * (reward - events * rate), gain**2 * events * rate * (1 - rate))


def capped_shape(level: float, ceiling: float) -> tuple[float, float]:
    """(a, b) of the curve `ceiling * sigmoid(a * score + b)`."""
    mean = special.expit(level)
    steepness = (1 - mean) / (1 - mean / ceiling)
    return steepness, special.logit(mean / ceiling) - steepness * level
