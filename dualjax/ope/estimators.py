"""Estimators of a policy's mean reward, as per-event values.

p is the logged propensity, pi the target's probability of the logged item, w = pi / p, r the
reward, q the predicted reward of the logged item, Q its mean over the target's items, and N the
number of events.
"""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dualjax.base.errors import InputError

UNSEEN = 3  # clicks that may be expected where none was seen: the rule of three


@dataclass(frozen=True, eq=False)
class Feedback:
    """What estimators read. Each is [events].

    Internal: `mean`, `n_events`.
    """

    reward: np.ndarray  # r
    propensity: np.ndarray  # p
    target: np.ndarray  # pi
    predicted: np.ndarray | None = None  # q
    expected: np.ndarray | None = None  # Q
    count: np.ndarray | None = None  # how many events the row stands for

    def __post_init__(self) -> None:
        for name in (f.name for f in fields(self) if getattr(self, f.name) is not None):
            column = np.asarray(getattr(self, name), float)
            if column.shape != (np.size(self.reward),) or not np.isfinite(column).all():
                raise InputError(f"{name} must hold one finite number for each event")
            object.__setattr__(self, name, column)
        if not len(self.reward) or self.propensity.min() <= 0:
            raise InputError("feedback needs events, each with a propensity above 0")

    @cached_property
    def weight(self) -> np.ndarray:
        return self.target / self.propensity

    @property
    def n_events(self) -> float:
        return len(self.reward) if self.count is None else float(self.count.sum())

    def mean(self, values: Any) -> float:
        return float(np.average(values, weights=self.count))

    @cached_property
    def _heaviest(self) -> tuple[np.ndarray, np.ndarray]:
        """The heaviest events, as many as hold `UNSEEN` rare outcomes at the log's own rate, and
        each row's standard deviation of reward, with the sign of those outcomes."""
        centred = self.reward - self.mean(self.reward)
        if not np.ptp(self.reward) or not (spread := self.mean(centred**2) ** 0.5):
            return np.zeros(0, int), np.zeros(0)
        squares = (centred / spread) ** 2
        room = UNSEEN * self.mean(squares**2)  # for rare clicks, the kurtosis is 1 / their rate
        count = np.ones(len(centred)) if self.count is None else self.count
        lightness, n_rows = -self.weight * (count > 0), min(math.ceil(room), len(count))
        rows = np.argpartition(lightness, n_rows - 1)[:n_rows]
        rows = rows[np.argsort(lightness[rows])]
        taken = np.diff(np.minimum(np.cumsum(count[rows]), room), prepend=0)
        return rows, math.copysign(spread, self.mean(squares * centred)) * np.sqrt(taken)

    def _tail(self, weight: Any) -> np.ndarray:
        """`Values.tail` for a numerator in which each reward has this weight."""
        rows, spread = self._heaviest
        return np.broadcast_to(weight, self.reward.shape)[rows] * spread


class Values(NamedTuple):
    """The estimate is mean(base) + mean(numerator) / mean(denominator). Each is [events] or one.

    `tail` holds the numerator's standard deviations on the few heaviest events. Resampling cannot
    see that noise in a log where none of them happened to be clicked.

    Internal: `tail`.
    """

    numerator: Any
    denominator: Any = 1.0
    base: Any = 0.0
    tail: Any = 0.0


def ips(feedback: Feedback, clip: float = math.inf) -> Values:
    """mean min(w, clip) r"""
    return _weighted(feedback, np.minimum(feedback.weight, clip))


def snips(feedback: Feedback) -> Values:
    """sum w r / sum w (Swaminathan and Joachims 2015)"""
    return ips(feedback)._replace(denominator=feedback.weight)


def subgaussian_ips(feedback: Feedback, power: float) -> Values:
    """mean r w / (1 - power + power w) (Metelli et al. 2021)"""
    return _weighted(feedback, _harmonic(feedback.weight, power))


def beta_ips(feedback: Feedback) -> Values:
    """b + mean w (r - b), b = sum (w^2 - w) r / sum (w^2 - w) (Gupta et al. 2024)

    Near the logging policy that denominator is noise around 0, and b is the mean reward instead.
    """
    w, r = feedback.weight, feedback.reward
    excess = w * (w - 1)
    total = feedback.mean(excess)
    is_sound = total > 0.1 * feedback.mean(np.abs(excess))
    baseline = feedback.mean(excess * r) / total if is_sound else feedback.mean(r)
    return _weighted(feedback, w, baseline)._replace(base=baseline)


def implicit_exploration(feedback: Feedback, shift: float | None = None) -> Values:
    """mean pi r / (p + shift), by default with shift = 1 / (2 sqrt N)"""
    shift = 0.5 * feedback.n_events**-0.5 if shift is None else shift
    return _weighted(feedback, feedback.target / (feedback.propensity + shift))


def log_smoothing(feedback: Feedback, smoothing: float | None = None) -> Values:
    """mean ln(1 + l w r) / l, by default with l = 1 / sqrt N (Sakhi et al. 2024)"""
    if feedback.reward.min() < 0:
        raise InputError("log_smoothing takes no negative rewards; use dr or snips")
    smoothing = feedback.n_events**-0.5 if smoothing is None else smoothing
    plain = ips(feedback)
    if not smoothing:
        return plain
    return plain._replace(numerator=np.log1p(smoothing * plain.numerator) / smoothing)


def log_smoothing_bound(feedback: Feedback, risk: float = 0.05) -> float:
    """(exp(l V - ln(1 / risk) / N) - 1) / l, V being `log_smoothing` at its default l.

    If events are independent, the true value is below this with probability at most `risk`.
    """
    n, value = feedback.n_events, feedback.mean(log_smoothing(feedback).numerator)
    return math.expm1(value / n**0.5 + math.log(risk) / n) * n**0.5


def dm(feedback: Feedback) -> Values:
    """mean Q: the direct method"""
    return _corrected(feedback, 0.0)


def dr(feedback: Feedback, clip: float = math.inf) -> Values:
    """mean Q + min(w, clip) (r - q) (Dudik et al. 2011). MRDR is this with another q."""
    return _corrected(feedback, np.minimum(feedback.weight, clip))


def sndr(feedback: Feedback) -> Values:
    """mean Q + sum w (r - q) / sum w"""
    return dr(feedback)._replace(denominator=feedback.weight)


def switch_dr(feedback: Feedback, threshold: float) -> Values:
    """mean Q + [w <= threshold] w (r - q) (Wang et al. 2017)"""
    return _corrected(feedback, feedback.weight * (feedback.weight <= threshold))


def shrinkage_dr(feedback: Feedback, scale: float) -> Values:
    """mean Q + (r - q) scale w / (w^2 + scale) (Su et al. 2020)"""
    w = feedback.weight
    return _corrected(feedback, w / (1 + w**2 / scale) if scale else 0.0)


def subgaussian_dr(feedback: Feedback, power: float) -> Values:
    """mean Q + (r - q) w / (1 - power + power w) (Metelli et al. 2021)"""
    return _corrected(feedback, _harmonic(feedback.weight, power))


def cab(feedback: Feedback, clip: float, remainder: np.ndarray) -> Values:
    """mean remainder + min(w, clip) r (Su et al. 2019)

    `remainder` is the model's value of the probability that clipping cuts off: for each event,
    the sum over items of max(pi - clip * logging probability, 0) * predicted reward.
    """
    return ips(feedback, clip)._replace(base=remainder)


def minus_logged_reward(feedback: Feedback, values: Values) -> Values:
    """The paired difference between an estimate and the log's mean reward."""
    return values._replace(base=values.base - feedback.reward, tail=values.tail - feedback._tail(1))


def _weighted(feedback: Feedback, weight: Any, baseline: Any = 0.0) -> Values:
    return Values(weight * (feedback.reward - baseline), tail=feedback._tail(weight))


def _corrected(feedback: Feedback, weight: Any) -> Values:
    if feedback.predicted is None or feedback.expected is None:
        raise InputError("this estimator needs a reward model's `predicted` and `expected`")
    return _weighted(feedback, weight, feedback.predicted)._replace(base=feedback.expected)


def _harmonic(weight: np.ndarray, power: float) -> np.ndarray:
    return weight / np.where(weight > 0, 1 - power + power * weight, 1)
