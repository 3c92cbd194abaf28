"""Weighted least squares for all folds and all priors at once, by conjugate gradients."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dualjax.data.arrays import HostMatrix

N_FOLDS = 4
SPREADS = 0.04 * 2.5 ** np.arange(6, dtype=np.float32)  # that a prior may cause in the scores
MAX_STEPS, TOLERANCE = 50, 1e-3


@dataclass(frozen=True, eq=False)
class Targets:
    """Noisy values to predict. Each group has a level of its own, so only differences count."""

    value: np.ndarray  # [rows]
    weight: np.ndarray  # [rows] one over the noise's variance
    group: np.ndarray  # [rows] codes from 0
    fold: np.ndarray  # [rows]

    def levels(self, values: np.ndarray, weight: np.ndarray | None = None) -> np.ndarray:
        """The mean of each row's group, for [rows] or [rows, k] values."""
        weight = self.weight if weight is None else weight
        return (self._members @ (weight * values) / (self._members @ weight + 1e-20))[self.group]

    def residual(self, predicted: np.ndarray | float = 0.0) -> np.ndarray:
        return (rest := self.value - predicted) - self.levels(rest)

    def loss(self, predicted: np.ndarray | float = 0.0) -> float:
        """Minus the log-likelihood."""
        return float(self.weight @ self.residual(predicted) ** 2 / 2)

    def less(self, predicted: np.ndarray | float) -> "Targets":
        return replace(self, value=self.value - predicted)

    @cached_property
    def _members(self) -> sparse.csr_array:
        rows = np.arange(len(self.group))
        return sparse.csr_array((np.ones(len(rows), np.float32), (self.group, rows)))


class RidgeFit(NamedTuple):
    weights: np.ndarray  # [columns] from all rows
    held_out: np.ndarray  # [rows] each predicted without its fold
    variance: Any  # of the prior


def ridge_by_folds(x: HostMatrix, targets: Targets) -> RidgeFit:
    """With the prior under which held-out rows are best predicted."""
    share = targets.weight / targets.weight.sum()
    power = (share @ (x * x) - (share @ x) ** 2).sum()  # what a variance of 1 adds to the scores'
    variances = SPREADS**2 / np.float32(max(power, 1e-6))
    is_used = np.repeat(targets.fold[:, None] != np.arange(N_FOLDS + 1), len(SPREADS), axis=1)
    found = ridge(x, targets, 1 / np.tile(variances, N_FOLDS + 1), is_used)
    scores = (x @ found).reshape(-1, N_FOLDS + 1, len(SPREADS))
    # Each fold's model has a level of its own, which must not pass for a prediction.
    scores -= np.einsum("e,efs->fs", share.astype(np.float32), scores)
    held_out = scores[np.arange(len(scores)), targets.fold]
    best = int(np.argmin([*map(targets.loss, held_out.T)]))
    return RidgeFit(found[:, best - len(SPREADS)], held_out[:, best], float(variances[best]))


def ridge(
    x: HostMatrix, targets: Targets, precision: np.ndarray, is_used: np.ndarray
) -> np.ndarray:
    """[columns, k] modes, for [rows, k] masks and priors around 0 that broadcast to the result."""
    weight = (targets.weight[:, None] * is_used).astype(np.float32)

    def pulled(values: np.ndarray) -> np.ndarray:
        return x.T @ (weight * (values - targets.levels(values, weight)))

    def dot(one: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.einsum("jk,jk->k", one, other) + np.float32(1e-30)

    diagonal = (x * x).T @ weight + precision
    rest = pulled(targets.value.astype(np.float32)[:, None] + 0 * weight)
    found, direction = np.zeros_like(rest), rest / diagonal
    size = first = dot(rest, direction)
    for _ in range(MAX_STEPS):
        bent = pulled(x @ direction) + precision * direction
        step = size / dot(direction, bent) * (size > TOLERANCE**2 * first)
        if not step.any():
            break
        found, rest = found + step * direction, rest - step * bent
        before, size = size, dot(rest, rest / diagonal)
        direction = rest / diagonal + size / before * direction
    return found
