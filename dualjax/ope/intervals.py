"""Bootstrap intervals that resample users, and SLOPE.

Every estimate is a function of three sums. So each user's events are summed once, many users are
dealt at random into `GROUPS` groups, which are as independent as users are, and only those sums
are resampled: the cost is one pass over the events, however many resamples there are.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse, special

from dualjax.base.errors import InputError
from dualjax.base.lazy import jnp
from dualjax.ope.feedback import Values, is_traced

GROUPS = 2000
RESAMPLES = 2000
# Resampling is too sure of itself where a few terms make up a sum. So an end moves out by a
# multiple of (largest influence)^2 / (standard error), which vanishes as the terms even out.
# The multiples bring coverage to about 95% over lognormal rewards and lognormal user activity.
HEAVY_STRETCH, USER_STRETCH = 5.0, 1.2
FEW_USERS = 150  # effective ones
PIECES = 1_000_000  # into which heavy rows may be cut, in all


class Estimate(NamedTuple):
    """A value and its interval. NaN where the log cannot give one.

    Attributes:
        value: The point estimate.
        low: The interval's lower end.
        high: Its upper end.

    Example:
        >>> value, low, high = ope.estimate(ope.snips(feedback))
    """

    value: float
    low: float
    high: float


UNKNOWN = Estimate(math.nan, math.nan, math.nan)


def widened(found: Estimate, down: float, up: float) -> Estimate:
    return Estimate(found.value, float(found.low - down), float(found.high + up))


def covering(found: Estimate, sound: Estimate) -> Estimate:
    """Resampling cannot see a bias, so a biased estimate's interval takes in a sound one."""
    return Estimate(found.value, min(found.low, sound.low), max(found.high, sound.high))


class Bootstrap(NamedTuple):
    counts: np.ndarray  # [events]
    groups: sparse.csc_array  # [groups, events] what one more draw of a group adds to the counts
    size: np.ndarray  # [groups] its row sums
    extra: np.ndarray  # [resamples, groups] draws of each group, less 1
    has_few_users: bool

    def estimate(self, values: Values, level: float = 0.95) -> Estimate:
        """The bias-corrected and accelerated percentile interval, stretched to cover the `tail`."""
        columns = [np.asarray(column, float) for column in (*values[:3], 1.0)]
        total = np.array([self.counts @ c if c.ndim else c * self.counts.sum() for c in columns])
        sums = np.column_stack([self.groups @ c if c.ndim else c * self.size for c in columns])
        value = float(_value(total))
        if not math.isfinite(value):
            return UNKNOWN
        if np.count_nonzero(self.size) < 2:
            return Estimate(value, math.nan, math.nan)
        resampled, without = _value(total + self.extra @ sums), _value(total - sums)
        resampled, without = resampled[np.isfinite(resampled)], without[np.isfinite(without)]
        z = special.ndtri((1 + level) / 2)
        noise = math.copysign(np.linalg.norm(values.tail), np.sum(values.tail)) / total[1]
        ends = [value, value + z * noise, *_percentiles(value, resampled, without, z)]
        down, up = self._stretch(value - without, bool(values.is_heavy))
        return Estimate(value, float(min(ends) - down), float(max(ends) + up))

    def error(self, terms: np.ndarray) -> float:
        """The standard error of the mean of [events] terms."""
        centred = terms - np.average(terms, weights=self.counts)
        return float(np.linalg.norm(self.groups @ centred) / self.counts.sum())

    def _stretch(self, influence: np.ndarray, is_heavy: bool) -> np.ndarray:
        """How much further the interval reaches, downwards and upwards."""
        largest = np.array([influence.min(initial=0), influence.max(initial=0)]) ** 2
        reach = largest / (np.linalg.norm(influence) + 1e-300)
        by_users = USER_STRETCH * self.has_few_users * reach.max()
        return np.maximum(HEAVY_STRETCH * is_heavy * reach, by_users)


def bootstrap(count: np.ndarray, user: np.ndarray | None, seed: int = 0) -> Bootstrap:
    """`user` holds codes from 0. Without it, a row of count c is c independent events."""
    random = np.random.default_rng(seed)
    if user is None:
        pieces = np.minimum(np.ceil(count), max(1, PIECES // len(count))).astype(np.int32)
        events = np.repeat(count / np.maximum(pieces, 1), pieces)
        share = np.minimum(events, np.sqrt(events))  # c events vary sqrt(c) times as much as one
        n_clusters, cluster = len(share), np.arange(len(share))
    else:
        present = np.bincount(user, count) > 0
        pieces, share = np.ones(len(count), np.int32), count
        n_clusters, cluster = int(present.sum()), np.maximum(np.cumsum(present) - 1, 0)[user]
    n_groups = min(n_clusters, GROUPS)
    group = cluster if n_clusters <= GROUPS else random.integers(GROUPS, size=n_clusters)[cluster]
    bounds = np.concatenate([[0], np.cumsum(pieces)])
    groups = sparse.csc_array((share, group, bounds), shape=(n_groups, len(count)))
    size = np.bincount(group, share, n_groups)
    has_few_users = user is not None and size.sum() ** 2 < FEW_USERS * (size @ size)
    return Bootstrap(count, groups, size, _extra_draws(n_groups, seed), has_few_users)


def estimate(
    values: Values,
    *,
    user: ArrayLike | None = None,
    count: ArrayLike | None = None,
    level: float = 0.95,
    seed: int = 0,
) -> Estimate:
    """An estimator's value, and its bootstrap interval from resampling users, or else events.

    The interval is of what the estimator averages to. That is not the policy's value if it is
    biased, as `dm` and clipped weights are; `evaluate` widens theirs.

    Under `jit`, `vmap` or `grad` it gives the value alone, and the interval's ends are NaN.

    Args:
        values: What an estimator gave.
        user: [events] any labels; events with one label are resampled together.
        count: [events] how many events each row stands for; by default, the feedback's.
        level: Of the interval.
        seed: Of the resampling.

    Example:
        >>> ope.estimate(ope.ips(feedback), user=["a", "a", "b", "b"]).value
        0.75
    """
    check_level(level)
    count = values.counts if count is None else count
    if is_traced([values, count]):
        value = values._replace(counts=None if count is None else jnp.asarray(count)).value
        return Estimate(value, math.nan, math.nan)  # type: ignore[arg-type]
    shape = np.shape(values.numerator)
    count = np.ones(shape) if count is None else np.asarray(count, float)
    if count.shape != shape or (user is not None and np.shape(user) != shape):
        raise InputError("user and count must have one entry for each event")
    if not (np.isfinite(count).all() and count.any() and count.min() >= 0):
        raise InputError("counts must be finite, not negative, and not all 0")
    codes = None if user is None else np.unique(user, return_inverse=True)[1]
    return bootstrap(count, codes, seed).estimate(values, level)


def slope(candidates: Sequence[Estimate]) -> int:
    """The index of the narrowest estimate that agrees with all wider ones (Su et al. 2020).

    Args:
        candidates: One estimator's results at several values of its parameter.

    Example:
        >>> ope.slope([ope.Estimate(5, 1, 9), ope.Estimate(4, 3, 5), ope.Estimate(-9, -9.1, -8.9)])
        1
    """
    value, low, high = np.array(candidates, float).T
    order = np.argsort(low - high, kind="stable")
    for place, i in enumerate(order[1:], 1):
        wider = order[:place]
        # A skewed interval is measured on the side that faces the other estimate.
        is_above = value[i] > value[wider]
        ours = np.where(is_above, value[i] - low[i], high[i] - value[i])
        theirs = np.where(is_above, (high - value)[wider], (value - low)[wider])
        if not (np.abs(value[i] - value[wider]) <= ours + (6**0.5 - 1) * theirs).all():
            return int(wider[-1])
    return int(order[-1])


def check_level(level: object) -> None:
    if not isinstance(level, float | np.floating) or not 0.5 <= level <= 0.999:
        raise InputError(f"level must be a number from 0.5 to 0.999, not {level!r}")


def _percentiles(value: float, resampled: np.ndarray, without: np.ndarray, z: float) -> np.ndarray:
    """BCa (Efron 1987). `without` is the estimate with each group left out."""
    if np.ptp(resampled) <= 1e-12 * abs(value):
        return np.full(2, value)
    below = (np.mean(resampled < value) + np.mean(resampled <= value)) / 2
    bias = special.ndtri(np.clip(below, 0.1, 0.9))
    influence = (without.mean() - without) / np.ptp(resampled)
    skew = np.sum(influence**3) / (6 * np.sum(influence**2) ** 1.5 + 1e-300)
    ends = bias + np.array([-z, z])
    return np.quantile(resampled, special.ndtr(bias + ends / np.maximum(1 - skew * ends, 0.01)))


def _value(sums: np.ndarray) -> np.ndarray:
    numerator, denominator, base, count = sums.T
    # A resample that leaves out every weighted event has a denominator of rounding error.
    denominator = np.where(np.abs(denominator) > 1e-12 * np.abs(denominator).max(), denominator, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        return numerator / denominator + base / count


@lru_cache(maxsize=1)
def _extra_draws(n_groups: int, seed: int) -> np.ndarray:
    draws = np.random.default_rng([seed, 1]).integers(n_groups, size=(RESAMPLES, n_groups))
    return np.stack([np.bincount(row, minlength=n_groups) for row in draws]) - 1.0
