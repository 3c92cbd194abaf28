"""Measures of how much more one policy earns than another, on the same events."""

import math

import numpy as np
from scipy import special

from dualjax.ope import sequences
from dualjax.ope.estimators import dr, dr_difference, ips
from dualjax.ope.feedback import UNSEEN, Values
from dualjax.ope.intervals import UNKNOWN, Estimate, widened
from dualjax.ope.support import Side

UNSEEN_PRICE = 100  # times the largest reward in the log: what an item that never sold may cost
CLICK_PRIOR = 0.3  # of a click, in the leader's favour: 0 is the exact test, 0.5 Jeffreys' prior


def difference(ours: Side, theirs: Side, level: float) -> Estimate:
    draws = ours.events.draws
    found = draws.estimate(dr_difference(ours.feedback, theirs.feedback), level)
    if theirs.is_logger:
        return found
    # Each policy has its own heaviest events, whose missing clicks widen the interval.
    back = draws.estimate(dr_difference(theirs.feedback, ours.feedback), level)
    return Estimate(found.value, min(found.low, -back.high), max(found.high, -back.low))


def lift(ours: Side, theirs: Side, level: float) -> Estimate:
    """The difference over the size of their value, unless that value could be 0."""
    gain, base = dr_difference(ours.feedback, theirs.feedback), dr(theirs.feedback)
    value = widened(ours.events.draws.estimate(base, level), *theirs.leeway)
    if not (value.low > 0 or value.high < 0):
        return UNKNOWN
    size = math.copysign(1, value.value) * (base.numerator + base.base)
    ratio = gain._replace(numerator=gain.numerator + gain.base, denominator=size, base=0.0)
    least = min(abs(value.low), abs(value.high))
    return widened(ours.events.draws.estimate(ratio, level), *leeway(ours, theirs) / least)


def leeway(ours: Side, theirs: Side) -> np.ndarray:
    """How far unsupported items may move the `difference`, downwards and upwards."""
    return ours.leeway + theirs.leeway[::-1]


def anytime_difference(ours: Side, theirs: Side, level: float) -> Estimate:
    """A confidence sequence. Where users have several events, the counts are divided by the
    variance that this adds, so the guarantee is then approximate."""
    feedback, events = ours.feedback, ours.events
    weight, rewards = feedback.weight - theirs.feedback.weight, sequences.reward_range(feedback)
    theirs_most = 1.0 if theirs.is_logger else sequences.weight_bound(theirs.feedback)
    effect = 1.0
    if events.cluster is not None:
        gain = weight * (feedback.reward - rewards[0])
        gain = gain - feedback.mean(gain)
        by_cluster = np.bincount(events.cluster, gain * events.count)
        effect = max(1.0, by_cluster @ by_cluster / (events.count @ gain**2 + 1e-300))
    weights = -theirs_most, sequences.weight_bound(feedback)
    return sequences.bet(feedback, np.asarray(weight), weights, rewards, level, effect)


def worst_case(ours: Side, level: float) -> Estimate:
    """The gain over the logger, if every unsupported item earns the lowest reward."""
    feedback, found = ours.feedback, ours.found
    # Weights that add up to too much, by chance or by a fault, must not make the gain.
    weight = feedback.weight / max(1.0, found.mean_weight + found.unsupported_mass)
    values = Values((weight - 1) * (feedback.reward - feedback.reward.min()))
    return ours.events.draws.estimate(values._replace(is_heavy=feedback.is_heavy), level)


def rare_outcome_risk(ours: Side, theirs: Side) -> float:
    """For rewards of two values: the one-sided p-value of so many more of the higher for us.

    It compares the rarer value's rate on the events that we favour with that on those which they
    favour, as two weighted Poisson counts. For two items that is close to Fisher's exact test.
    """
    feedback, events = ours.feedback, ours.events
    is_high = feedback.reward > feedback.reward.min()
    high_is_rare = feedback.mean(is_high) <= 0.5
    is_rare, lead = is_high == high_is_rare, feedback.weight - theirs.feedback.weight
    more, fewer = (np.maximum(sign * lead, 0) for sign in ((1, -1) if high_is_rare else (-1, 1)))
    n_more, n_fewer = (events.effective(weight * is_rare) for weight in (more, fewer))
    if n_more < 2.5 or not fewer.any():
        return 1.0
    rate_more, rate_fewer = (feedback.mean(w * is_rare) / feedback.mean(w) for w in (more, fewer))
    # What one more outcome would add to each rate. The side that must be low may have seen none.
    unseen = feedback.mean(fewer**2) / feedback.mean(fewer) ** 2 / ours.found.events
    step_fewer = max(rate_fewer / max(n_fewer, 1), unseen)
    odds = step_fewer / (step_fewer + rate_more / n_more)
    shapes = n_more + CLICK_PRIOR, rate_fewer / step_fewer + 1 - CLICK_PRIOR
    return float(special.betainc(*shapes, odds))


def gain_from_unsold(ours: Side, theirs: Side) -> float:
    """How much of our gain may rest on items that have earned nothing yet, where rewards have no
    known size: such an item may sell rarely and dearly. Negative if we favour those items."""
    feedback, events = ours.feedback, ours.events
    reward = np.asarray(feedback.reward)
    if not (is_unsold := unsold_items(events.item, events.count, reward)).any():
        return 0.0
    rows = is_unsold[events.item]
    moved = float(feedback.mean((theirs.feedback.weight - feedback.weight) * rows))
    leader = ours if moved > 0 else theirs
    weight = leader.feedback.weight * ~rows
    as_good = abs(moved) * feedback.mean(weight * reward) / (feedback.mean(weight) + 1e-300)
    at_most = abs(moved) * UNSEEN * UNSEEN_PRICE * reward.max() / events.count[rows].sum()
    return math.copysign(min(as_good, at_most), moved)


def unsold_items(item: np.ndarray, count: np.ndarray, reward: np.ndarray) -> np.ndarray:
    """[items] whether one was shown often enough to have sold, and did not. Clicks are no sales."""
    if reward.min() != 0 or reward.max() <= 1:
        return np.zeros(0, bool)
    shown, sales = (np.bincount(item, count * x) for x in (1, reward > 0))
    return (sales == 0) & (shown * sales.sum() / shown[sales > 0].sum() >= UNSEEN)


def hidden_choice(ours: Side, theirs: Side) -> float:
    """The factor G that would explain the difference away, if the logger's true odds of showing an
    item may be from 1 / G to G times the estimated ones (Tan 2006)."""
    feedback = ours.feedback
    their_value = ips(theirs.feedback).value / max(theirs.found.mean_weight, 1e-300)
    surplus = feedback.reward - their_value
    surplus = surplus * math.copysign(1, feedback.mean(feedback.weight * surplus))
    # The weight is target + (weight - target), and only the second part holds the odds.
    fixed, odds = feedback.mean(feedback.target * surplus), feedback.weight - feedback.target
    above, below = (feedback.mean(odds * np.maximum(sign * surplus, 0)) for sign in (1, -1))
    if not below:
        return math.inf
    return max(1.0, float((fixed + (fixed**2 + 4 * above * below) ** 0.5) / (2 * below)))
