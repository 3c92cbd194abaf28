"""The models that `fit_path` fits, and their priors at each step of a path.

A prior's variances, and the diagonal of a Hessian, are pytrees of the same form as the model.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from dualjax.base.aliases import Array, Scalar
from dualjax.models.protocol import Inputs

SHARED_WIDTH = 0.5  # of the slopes that all items share, relative to their own
ADAPTED_SHARE = 0.8  # of a slope's variance, which follows that slope's size in the step before
N_FACTORS = 8


class SharedSlopes(NamedTuple):
    """A linear model in which each item departs from slopes that all items share."""

    own: "Array | LowRankSlopes"  # [inputs, items], whole or in factors
    shared: Scalar  # [inputs, 1]
    intercept: Scalar  # [items]
    level: Scalar

    def embed(self, contexts: Inputs) -> Inputs:
        return contexts

    @property
    def head(self) -> Array:
        own = self.own.left @ self.own.right if isinstance(self.own, LowRankSlopes) else self.own
        return own + self.shared

    @property
    def bias(self) -> Scalar:
        return self.intercept + self.level

    @property
    def accepts_sparse(self) -> bool:
        return True


class LowRankSlopes(NamedTuple):
    left: Array  # [inputs, rank]
    right: Array  # [rank, items]


Own: TypeAlias = Array | LowRankSlopes
# (the last fit's own slopes, the width, [inputs, items] the slopes' curvature, [inputs] each one's
# share of the variance) -> where the own slopes start, their prior's variance, and their curvature
Prior: TypeAlias = Callable[[Own, float, np.ndarray, np.ndarray], tuple[Own, Own, Own]]


def normal(last: Own, width: float, curvature: np.ndarray, _: np.ndarray) -> tuple[Own, Own, Own]:
    return last, np.full(curvature.shape, width**2, np.float32), curvature


def adapted(
    last: Own, width: float, curvature: np.ndarray, usage: np.ndarray
) -> tuple[Own, Own, Own]:
    """Gives more room to the slopes that were large, as a prior with heavy tails would."""
    size = np.abs(last) + 1e-12
    return last, width**2 * (1 - ADAPTED_SHARE + ADAPTED_SHARE * size / (usage @ size)), curvature


def low_rank(
    decay: float, last: Own, width: float, curvature: np.ndarray, _: np.ndarray
) -> tuple[Own, Own, Own]:
    """Each factor's variance is `decay` times the last one's, so that spare factors fade.

    The items' factors restart at their prior's size, since none would grow again from 0.
    """
    if not isinstance(last, LowRankSlopes):
        right = np.random.default_rng(0).normal(size=(N_FACTORS, curvature.shape[1]))
        last = LowRankSlopes(np.zeros((len(curvature), N_FACTORS)), right)
    length = np.sqrt(np.mean(last.right**2, axis=1)) + 1e-12
    start = LowRankSlopes(last.left * length, last.right / length[:, None])
    share = decay ** np.arange(N_FACTORS)
    variance = LowRankSlopes(width**2 / 4 * share / share.sum(), np.ones(()))
    reach = start.left**2 + variance.left / 4
    return start, variance, LowRankSlopes(curvature @ start.right.T**2, reach.T @ curvature)


PRIORS: dict[str, Prior] = {
    "normal": normal,
    "adapted": adapted,
    "low_rank": partial(low_rank, 0.7),
    "very_low_rank": partial(low_rank, 0.4),
}
