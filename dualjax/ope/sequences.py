"""Intervals that hold however often one looks, by betting (Waudby-Smith and Ramdas 2024).

If terms Y >= 0 have the mean m, the wealth of a gambler who stakes a share c on each,
prod (1 + c (Y / m - 1)), is a martingale: with a probability of 1 - risk it never reaches 1 / risk.
A mean under which it has is ruled out. The wealth is averaged over a ladder of stakes, so that it
depends on no order of the events, and each day's log can be judged afresh.
"""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import special

from dualjax.base.errors import InputError
from dualjax.base.lazy import optimize
from dualjax.ope.feedback import Feedback
from dualjax.ope.intervals import Estimate, check_level

STAKES = 0.9 * 0.5 ** np.arange(20)


def confidence_sequence(
    feedback: Feedback,
    *,
    max_weight: float | None = None,
    rewards: tuple[float, float] | None = None,
    level: float = 0.95,
) -> Estimate:
    """IPS, with an interval that may be computed again and again as a log of separate events grows.

    With a probability of `level`, none of those intervals ever misses the truth.

    Args:
        feedback: All events so far.
        max_weight: The largest weight that the logger could give, on which only the upper end
            depends. By default 1 over the smallest propensity so far.
        rewards: The lowest and the highest possible. By default 0 and 1, or those so far if they
            lie outside.
        level: Of the whole sequence.

    Example:
        >>> many = ope.Feedback([1, 0], [0.5, 0.5], [0.5, 0.5], count=[300, 700])
        >>> [round(end, 2) for end in ope.confidence_sequence(many)]
        [0.3, 0.25, 0.35]
    """
    check_level(level)
    lowest, highest = rewards or reward_range(feedback)
    bound = weight_bound(feedback) if max_weight is None else max_weight
    if not (lowest <= feedback.reward.min() and feedback.reward.max() <= highest < math.inf):
        raise InputError(f"rewards={rewards} does not hold the log's rewards")
    if not feedback.weight.max() * (1 - 1e-6) <= bound < math.inf:
        raise InputError(f"max_weight must be finite, and at least {feedback.weight.max():.6g}")
    found = bet(feedback, np.asarray(feedback.weight), (0, bound), (lowest, highest), level)
    return Estimate(*(lowest + end for end in found))


def reward_range(feedback: Feedback) -> tuple[float, float]:
    return min(0.0, float(feedback.reward.min())), max(1.0, float(feedback.reward.max()))


def weight_bound(feedback: Feedback) -> float:
    return 1 / float(feedback.propensity.min())


def bet(
    feedback: Feedback,
    weight: np.ndarray,
    weights: tuple[float, float],
    rewards: tuple[float, float],
    level: float,
    design_effect: float = 1.0,
) -> Estimate:
    """For the mean of weight x (reward - lowest reward), given the ranges of both.

    The weights must average at most 1, or at most 0 if some may be negative.
    """
    (lightest, heaviest), span = weights, rewards[1] - rewards[0]
    count = np.ones(len(weight)) if feedback.count is None else np.asarray(feedback.count)
    count, risk = count / design_effect, (1 - level) / 2
    gain = weight * (feedback.reward - rewards[0])
    low = lightest * span + _lowest_mean([(gain - lightest * span, 0.0)], count, risk)
    # Two bets against a high mean: one leans on the largest weight, the other on their average.
    mean_weight = float(lightest >= 0)
    shortfall = (weight - lightest) * span - gain
    bets = [
        (heaviest * span - gain, heaviest * span),
        (shortfall, (mean_weight - lightest) * span),
    ]
    return Estimate(float(feedback.mean(gain)), low, -_lowest_mean(bets, count, risk))


def _lowest_mean(bets: Sequence[tuple[np.ndarray, float]], count: np.ndarray, risk: float) -> float:
    """The least m that is not ruled out, where each bet has terms >= 0 with the mean m + shift."""
    tallies = [(*_tally(terms, shift, count), shift) for terms, shift in bets]

    def log_wealth(mean: float) -> float:
        each = [
            np.log1p(STAKES[:, None] * (terms / (mean + shift) - 1)) @ times
            for terms, times, shift in tallies
        ]
        return float(special.logsumexp(each) - math.log(np.size(each) / risk))

    floor = -min(shift for _, shift in bets)
    top = max(terms @ times / times.sum() - shift for terms, times, shift in tallies)
    start = floor + 1e-9 * (top - floor)
    if not top > floor or log_wealth(start) <= 0:
        return floor
    return float(optimize.brentq(log_wealth, start, top, xtol=1e-9 * (top - floor)))


def _tally(terms: np.ndarray, shift: float, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct terms, rounded to 12 bits of their distance from `shift`, and their counts."""
    mantissa, exponent = np.frexp(terms - shift)
    place, distinct = pd.factorize(np.ldexp(np.round(mantissa * 4096) / 4096, exponent))
    return np.maximum(distinct + shift, 0), np.bincount(place, count)
