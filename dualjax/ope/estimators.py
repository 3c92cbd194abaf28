"""Estimators of a policy's mean reward, as per-event values. Each formula is written once, for
NumPy and for JAX, so that an estimator can also be a loss.

`Feedback` explains the symbols. N is the number of events.
"""

import math

import numpy as np

from dualjax.base.aliases import Array, Scalar
from dualjax.base.errors import InputError
from dualjax.ope.feedback import Feedback, Values, namespace


def ips(feedback: Feedback, clip: Scalar = math.inf) -> Values:
    """Inverse propensity scoring.

        mean min(w, clip) r

    Args:
        feedback: The events.
        clip: The largest weight.

    Example:
        >>> round(float(ope.ips(feedback).value), 3)
        0.75
    """
    return _weighted(feedback, _clipped(feedback, clip))


def snips(feedback: Feedback) -> Values:
    """Self-normalised IPS (Swaminathan and Joachims 2015).

        sum w r / sum w

    Args:
        feedback: The events.

    Example:
        >>> round(float(ope.snips(feedback).value), 3)
        0.6
    """
    return ips(feedback)._replace(denominator=feedback.weight)


def subgaussian_ips(feedback: Feedback, power: Scalar) -> Values:
    """IPS with weights drawn towards 1 (Metelli et al. 2021).

        mean r w / (1 - power + power w)

    Args:
        feedback: The events.
        power: From 0, which leaves the weights alone, to 1, which sets them to 1.

    Example:
        >>> round(float(ope.subgaussian_ips(feedback, 0.5).value), 3)
        0.583
    """
    return _weighted(feedback, _harmonic(feedback.weight, power))


def beta_ips(feedback: Feedback) -> Values:
    """IPS around the baseline of least variance (Gupta et al. 2024).

        b + mean w (r - b),   b = sum (w^2 - w) r / sum (w^2 - w)

    Near the logging policy that denominator is noise around 0, and b is the mean reward instead.

    Args:
        feedback: The events.

    Example:
        >>> round(float(ope.beta_ips(feedback).value), 3)
        0.625
    """
    excess = excess_weight(feedback)
    total = feedback.mean(excess)
    is_sound = total > 0.1 * feedback.mean(namespace(excess).abs(excess))
    return baseline_ips(feedback, namespace(total).where(is_sound, total, math.inf))


def excess_weight(feedback: Feedback) -> Array:
    """[events] w^2 - w"""
    return feedback.weight * (feedback.weight - 1)


def baseline_ips(feedback: Feedback, mean_excess: Scalar) -> Values:
    """`beta_ips` with this for the mean of w^2 - w. A larger one moves b to the mean reward."""
    centre = feedback.mean(feedback.reward)
    shift = feedback.mean(excess_weight(feedback) * (feedback.reward - centre)) / mean_excess
    return _weighted(feedback, feedback.weight, centre + shift)._replace(base=centre + shift)


def implicit_exploration(feedback: Feedback, shift: Scalar | None = None) -> Values:
    """IPS with a constant added to each propensity.

        mean pi r / (p + shift)

    Args:
        feedback: The events.
        shift: By default 1 / (2 sqrt N).

    Example:
        >>> round(float(ope.implicit_exploration(feedback).value), 3)
        0.5
    """
    shift = 0.5 * feedback.n_events**-0.5 if shift is None else shift
    return _weighted(feedback, feedback.target / (feedback.propensity + shift))


def log_smoothing(feedback: Feedback, smoothing: Scalar | None = None) -> Values:
    """IPS with large terms damped, for rewards of 0 or more (Sakhi et al. 2024).

        mean ln(1 + smoothing w r) / smoothing

    Args:
        feedback: The events.
        smoothing: By default 1 / sqrt N. At 0 this is IPS.

    Example:
        >>> round(float(ope.log_smoothing(feedback).value), 3)
        0.549
    """
    if isinstance(feedback.reward, np.ndarray) and feedback.reward.min() < 0:
        raise InputError("log_smoothing takes no negative rewards; use dr or snips")
    xp, plain = namespace(feedback, smoothing), ips(feedback)
    strength = xp.maximum(feedback.n_events**-0.5 if smoothing is None else smoothing, 1e-15)
    return plain._replace(numerator=xp.log1p(strength * plain.numerator) / strength)


def log_smoothing_bound(feedback: Feedback, risk: Scalar = 0.05) -> Scalar:
    """A lower bound on the true value, if events are independent.

        (exp(l V - ln(1 / risk) / N) - 1) / l,   V = log_smoothing at l = 1 / sqrt N

    Args:
        feedback: The events.
        risk: The most probability with which the true value lies below the bound.

    Example:
        >>> round(float(ope.log_smoothing_bound(feedback, risk=0.5)), 3)
        0.213
    """
    xp, n = namespace(feedback, risk), feedback.n_events
    return xp.expm1(log_smoothing(feedback).value / n**0.5 + xp.log(risk) / n) * n**0.5


def dm(feedback: Feedback) -> Values:
    """The direct method: the reward model's word alone.

        mean Q

    Args:
        feedback: The events, with `predicted` and `expected`.

    Example:
        >>> round(float(ope.dm(feedback).value), 3)
        0.475
    """
    return _corrected(feedback, 0.0)


def dr(feedback: Feedback, clip: Scalar = math.inf) -> Values:
    """Doubly robust (Dudik et al. 2011). MRDR is this with another q.

        mean Q + min(w, clip) (r - q)

    Args:
        feedback: The events, with `predicted` and `expected`.
        clip: The largest weight.

    Example:
        >>> round(float(ope.dr(feedback).value), 3)
        0.6
    """
    return _corrected(feedback, _clipped(feedback, clip))


def sndr(feedback: Feedback) -> Values:
    """Self-normalised doubly robust.

        mean Q + sum w (r - q) / sum w

    Args:
        feedback: The events, with `predicted` and `expected`.

    Example:
        >>> round(float(ope.sndr(feedback).value), 3)
        0.575
    """
    return dr(feedback)._replace(denominator=feedback.weight)


def switch_dr(feedback: Feedback, threshold: Scalar) -> Values:
    """Doubly robust where the weight is small, and else the direct method (Wang et al. 2017).

        mean Q + [w <= threshold] w (r - q)

    Args:
        feedback: The events, with `predicted` and `expected`.
        threshold: The largest weight that is used.

    Example:
        >>> round(float(ope.switch_dr(feedback, 1.0).value), 3)
        0.6
    """
    return _corrected(feedback, feedback.weight * (feedback.weight <= threshold))


def shrinkage_dr(feedback: Feedback, scale: Scalar) -> Values:
    """Doubly robust with large weights shrunk (Su et al. 2020).

        mean Q + (r - q) scale w / (w^2 + scale)

    Args:
        feedback: The events, with `predicted` and `expected`.
        scale: From 0, the direct method, to infinity, which is `dr`.

    Example:
        >>> round(float(ope.shrinkage_dr(feedback, 4.0).value), 3)
        0.575
    """
    w = feedback.weight
    return _corrected(feedback, (scale != 0) * w / (1 + w**2 / (scale + (scale == 0))))


def subgaussian_dr(feedback: Feedback, power: Scalar) -> Values:
    """Doubly robust with weights drawn towards 1 (Metelli et al. 2021).

        mean Q + (r - q) w / (1 - power + power w)

    Args:
        feedback: The events, with `predicted` and `expected`.
        power: From 0, which leaves the weights alone, to 1, which sets them to 1.

    Example:
        >>> round(float(ope.subgaussian_dr(feedback, 0.5).value), 3)
        0.6
    """
    return _corrected(feedback, _harmonic(feedback.weight, power))


def cab(feedback: Feedback, clip: Scalar, remainder: Array) -> Values:
    """Continuous adaptive blending: a model values what clipping cuts off (Su et al. 2019).

        mean remainder + min(w, clip) r

    Args:
        feedback: The events.
        clip: The largest weight.
        remainder: [events] the sum over items of the predicted reward times
            max(target's probability - clip * logger's probability, 0).

    Example:
        >>> round(float(ope.cab(feedback, 1.0, np.array([0.25, 0, 0.25, 0])).value), 3)
        0.625
    """
    return ips(feedback, clip)._replace(base=remainder)


def mips(feedback: Feedback, group_weight: Array) -> Values:
    """Marginalised IPS, where an item's group explains its reward (Saito and Joachims 2022).

        mean group_weight r

    Args:
        feedback: The events.
        group_weight: [events] the target's probability of the logged item's whole group, divided
            by the logger's.

    Example:
        >>> float(ope.mips(feedback, np.array([1.5, 0.5, 1.5, 0.5])).value)
        0.5
    """
    return _weighted(feedback, group_weight)


def offcem(feedback: Feedback, group_weight: Array) -> Values:
    """Weights for the groups, and a model for differences within them (Saito et al. 2023).

        mean Q + group_weight (r - q)

    Args:
        feedback: The events, with `predicted` and `expected`.
        group_weight: As for `mips`.

    Example:
        >>> round(float(ope.offcem(feedback, np.array([1.5, 0.5, 1.5, 0.5])).value), 3)
        0.506
    """
    return _corrected(feedback, group_weight)


def dr_difference(ours: Feedback, theirs: Feedback) -> Values:
    """Between two policies on the same events. Those on which they agree add no noise."""
    values = _corrected(ours, ours.weight - theirs.weight)
    return values._replace(base=values.base - dm(theirs).base)


def minus_logged_reward(feedback: Feedback, values: Values) -> Values:
    """The paired difference between an estimate and the log's mean reward."""
    return values._replace(base=values.base - feedback.reward, tail=values.tail - feedback.tail(1))


def _weighted(feedback: Feedback, weight: Scalar, baseline: Scalar = 0.0) -> Values:
    numerator = (feedback.reward - baseline) * weight
    about = feedback.count, feedback.total, feedback.is_heavy
    return Values(numerator, 1.0, 0.0, feedback.tail(weight), *about)


def _corrected(feedback: Feedback, weight: Scalar) -> Values:
    if feedback.predicted is None or feedback.expected is None:
        raise InputError("this estimator needs a reward model's `predicted` and `expected`")
    return _weighted(feedback, weight, feedback.predicted)._replace(base=feedback.expected)


def _clipped(feedback: Feedback, clip: Scalar) -> Array:
    if isinstance(clip, float) and clip == math.inf:
        return feedback.weight
    return namespace(feedback, clip).minimum(feedback.weight, clip)


def _harmonic(weight: Array, power: Scalar) -> Array:
    return weight / namespace(weight, power).where(weight > 0, 1 - power + power * weight, 1)
