"""Newton steps on each item's `Slopes`, with a prior that the log sets.

Item a has coefficients ~ N(shared + basis[a] @ more shared, diag(variance)). The variances, one for
each group of coefficients, maximise the evidence under a Laplace approximation (MacKay 1992).
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dualjax.base.aliases import Array
from dualjax.base.backend import take
from dualjax.models.terms import Slopes
from dualjax.solve.line import Line
from dualjax.solve.posterior import ItemGaussian
from dualjax.solve.rows import Rows, embedded

TYPICAL_EFFECT = 0.3  # the spread of scores that a group is assumed to cause, until shown otherwise
PRIOR_PSEUDO_COUNT = 2.0  # how many well-measured coefficients that assumption is worth
# A feature that gives the reward away would widen its prior without end, until nothing outweighs
# the float32 rounding of the Hessian.
MAX_EFFECT, ROUNDING_RIDGE = 30.0, 1e-6
NUMBERS_PER_CHUNK = 2**18  # which stay in a CPU's cache; an accelerator takes 256 times as many


class ItemBlock:
    """The rows are put in strips of one item each, so that a pass is a few batched products."""

    def __init__(
        self, term: Slopes, start: ItemGaussian, earlier: ItemGaussian, rows: Rows
    ) -> None:
        self.earlier, self.gaussian, self.xp = earlier, start, rows.xp
        self.mode: np.ndarray = np.asarray(term.weights.T, float) + start.offset
        self.spread: float | None = None  # fixes that of every group
        self.n_prior_steps = 1 if earlier.hessian.any() else 3  # in each step of the weights
        features = embedded(term, rows.inputs[0])
        sample = features[rows.context[:: max(1, len(rows.action) // 100_000)]]
        self.power = np.mean(sample.astype(float) ** 2, axis=0)
        self.item, row, place = _strips(rows.action, *self.mode.shape)
        self.features, self.context, self.row, self.is_event, self.place = map(
            self.xp.asarray, (features, rows.context[row], np.maximum(row, 0), row >= 0, place)
        )
        most = NUMBERS_PER_CHUNK * (1 if self.xp is np else 256)
        size = 1 + most // (row.shape[1] * features.shape[1])
        self.chunks = [slice(first, first + size) for first in range(0, len(row), size)]

    @property
    def weights(self) -> np.ndarray:
        return (self.mode - self.gaussian.offset).T.astype(np.float32)

    def measure(self, line: Line) -> None:
        """Sets the Gaussian to what the rows say here, with the prior that this calls for."""
        slope, hessian = self.sums(line)
        hessian *= 1 + ROUNDING_RIDGE * np.eye(len(self.power))
        information = slope + np.einsum("aij,aj->ai", hessian, self.mode) + self.earlier.information
        self._set_prior(hessian + self.earlier.hessian, information)

    def gradient(self, line: Line) -> np.ndarray:
        """Of the rows alone."""
        return self.sums(line)[0].T.astype(np.float32)

    def sums(self, line: Line) -> tuple[np.ndarray, np.ndarray]:
        """The rows' slope and curvature, in the shapes of the Gaussian."""
        hessian, slope = np.zeros(self.earlier.hessian.shape), np.zeros(self.mode.shape)
        for chunk in self.chunks:  # their sums are kept in float64, so that no log is too long
            x, item = take(self.features, self.context[chunk]), self.item[chunk]
            of_rows, curvature = (
                (take(each, self.row[chunk]) * self.is_event[chunk])[:, None]
                for each in (line.slope, line.curvature)
            )
            starts = np.flatnonzero(np.diff(item, prepend=-1))
            hessian[item[starts]] += np.add.reduceat(np.asarray(x.mT * curvature @ x), starts)
            slope[item[starts]] += np.add.reduceat(np.asarray(of_rows @ x)[:, 0], starts)
        return slope, hessian

    def step(self, line: Line, include_pruned: bool = True) -> float:
        """Says how far the scores of the item that moved most did."""
        self.measure(line)
        move = self.fit.mode - self.mode
        distance = np.sqrt(move**2 @ self.power)
        move = move if line.is_quadratic else move / np.maximum(distance, 1)[:, None]
        self.mode = self.mode + move
        steps = self.xp.asarray(move, np.float32)[self.item, :, None]
        changes = [take(self.features, self.context[chunk]) @ steps[chunk] for chunk in self.chunks]
        line.move(take(self.xp.concatenate(changes).ravel(), self.place))
        return float(distance.max()) / 2

    @property
    def spreads(self) -> np.ndarray:
        """[groups] of the scores between items, from the intercepts and from each group."""
        group = np.unique(self.gaussian.group, return_inverse=True)[1]
        return np.sqrt(np.bincount(group, self.power * self.gaussian.prior_variance))

    def _set_prior(self, hessian: np.ndarray, information: np.ndarray) -> None:
        group = np.unique(self.gaussian.group, return_inverse=True)[1]
        power = np.maximum(np.bincount(group, self.power), 1e-12)
        typical = (self.spread or TYPICAL_EFFECT) ** 2 / power
        variance = np.bincount(group, self.gaussian.prior_variance) / np.bincount(group)
        variance = np.where(variance > 0, variance, typical)
        for _ in range(1 if self.spread else self.n_prior_steps):
            self.fit = _combine(
                hessian, information, variance[group], self.gaussian.prior_mean_basis
            )
            if not self.spread:
                size = np.bincount(group, self.fit.squares) + PRIOR_PSEUDO_COUNT * typical
                freedom = np.maximum(np.bincount(group, self.fit.freedom), 0)
                variance = np.minimum(size / (freedom + PRIOR_PSEUDO_COUNT), MAX_EFFECT**2 / power)
        h, i, v = (array.astype(np.float32) for array in (hessian, information, variance[group]))
        self.gaussian = replace(self.gaussian, hessian=h, information=i, prior_variance=v)


def _strips(action: np.ndarray, n_items: int, width: int) -> tuple[np.ndarray, Array, Array]:
    """[strips] the items, [strips, length] the rows and then -1, and [rows] the place of each."""
    length = int(np.clip(max(len(action) / n_items / 8, width / 2), 8, 1024))
    n_rows, order = np.bincount(action), np.argsort(action, kind="stable")
    n_strips = -(-n_rows // length)
    slack = n_strips * length - n_rows
    place = np.empty(len(action), np.int32)
    place[order] = np.arange(len(action)) + np.repeat(np.cumsum(slack) - slack, n_rows)
    row = np.full(n_strips.sum() * length, -1, np.int32)
    row[place] = np.arange(len(action))
    return np.repeat(np.arange(len(n_rows)), n_strips), row.reshape(-1, length), place


class _Fit(NamedTuple):
    mode: np.ndarray  # [items, width]
    prior_mean: np.ndarray  # [items, width]
    squares: np.ndarray  # [width] summed over items, of the distance from the prior's mean
    freedom: np.ndarray  # [width] how many of those coefficients the data determine
    precision: np.ndarray  # [items, width, width]
    rest: float  # of twice the complexity

    @property
    def complexity(self) -> float:
        """What the evidence deducts from the likelihood."""
        return (np.linalg.slogdet(self.precision)[1].sum() + self.rest) / 2


def _combine(
    hessian: np.ndarray, information: np.ndarray, variance: np.ndarray, basis: np.ndarray
) -> _Fit:
    """The posterior, for a likelihood exp(information . w - w' hessian w / 2)."""
    width = len(variance)
    precision = hessian + np.diag(1 / variance)
    covariance = np.linalg.inv(precision)
    gain = np.eye(width) - covariance / variance  # covariance @ hessian
    own = np.einsum("aij,aj->ai", covariance, information)
    # All items share a value for each coefficient, and one for each column of the basis.
    moved, scaled = np.concatenate([gain, gain @ basis], axis=2), basis / variance[:, None]
    # The common intercept is left nearly free; the common slopes are as large as an item's own.
    shared_variance = np.full(moved.shape[2], TYPICAL_EFFECT**2)
    shared_variance[:width] = np.append(4, variance[1:])
    rows = moved.sum(0) / variance[:, None], np.tensordot(scaled, moved, ([0, 1], [0, 1]))
    shared_precision = np.diag(1 / shared_variance) + np.vstack(rows)
    pull = np.append(own.sum(0) / variance, np.tensordot(own, scaled, 2))
    shared = np.linalg.solve(shared_precision, pull)
    departure, mean = own - moved @ shared, shared[:width] + basis @ shared[width:]
    squares = (departure**2).sum(0)
    volume = len(information) * np.log(variance).sum() + np.log(shared_variance).sum()
    volume += np.linalg.slogdet(shared_precision)[1]
    distance = squares @ (1 / variance) + shared**2 @ (1 / shared_variance)
    freedom = np.einsum("aii->i", gain)
    return _Fit(departure + mean, mean, squares, freedom, precision, volume + distance)
