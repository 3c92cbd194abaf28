"""Newton steps on weights that are taken to be independent and normal: variational Bayes.

Each step also sets its block's prior. A group of weights, such as a field or a cross of two fields,
has the variance that maximises the evidence, so one that predicts nothing is pruned.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dualjax.base.aliases import Array
from dualjax.solve.line import Line
from dualjax.solve.pieces import Block, LazyBlock, Piece
from dualjax.solve.posterior import Gaussian

SPREADS = 0.004 * 1.45 ** np.arange(19, dtype=np.float32)  # that a group may cause in the scores
BIAS_VARIANCE = 100.0
# A prior for words has a part common to all weights, and a tail with room for a few large ones.
TAIL_SPREADS = (0, 0.125, 0.25, 0.5, 1)  # standard deviations that the tail may add to the scores
TAIL_POWER = 4  # how strongly a weight's share of that spread grows with its size


class DiagonalBlocks:
    """Of a term that is linear in its weights. Its arrays follow the flattened weights."""

    damping: np.ndarray | None = (
        None  # what of the earlier curvature is there only to shorten steps
    )

    def __init__(
        self,
        weights: Array,
        start: Gaussian,
        earlier: Gaussian,
        blocks: Sequence[LazyBlock],
        group: np.ndarray,
        min_log_evidence: float | None,  # that a group must gain; None leaves the weights free
        total: Callable[[], float],  # the curvature along the bias, of all logs so far
    ) -> None:
        self.shape, self.blocks, self.group = np.shape(weights), blocks, group.ravel()
        self.min_log_evidence, self.total = min_log_evidence, total
        self.mean, self.hessian, self.information = (
            np.array(each, np.float32).ravel()
            for each in (weights, start.hessian, start.information)
        )
        self.earlier = earlier.hessian.ravel(), earlier.information.ravel()
        self.prior = np.zeros(self.group.max(initial=0) + 1, np.float32)  # [groups] variances
        used = np.flatnonzero(start.prior_variance)
        np.maximum.at(self.prior, self.group[used], start.prior_variance.ravel()[used])

    @property
    def weights(self) -> np.ndarray:
        return self.mean.reshape(self.shape).copy()

    @property
    def gaussian(self) -> Gaussian:
        arrays = self.hessian, self.information, self.prior[self.group]
        return Gaussian(*(array.reshape(self.shape).copy() for array in arrays))

    def measure(self, line: Line, spread: float = 0.3) -> None:
        """Sets the Gaussian to what the rows say here, with priors of this spread."""
        for block in filter(None, (each.made() for each in self.blocks)):
            self._measure(line, block)
        power = np.bincount(self.group, self.hessian, len(self.prior)) / self.total()
        self.prior[:] = np.where(power > 1e-9, spread**2 / np.maximum(power, 1e-9), 0)

    def step(self, line: Line, include_pruned: bool = True) -> float:
        for each in self.blocks:
            if (include_pruned or self.mean[each.index].any()) and (block := each.made()):
                self._update(line, block)
        return 0.0

    def gradient(self, line: Line) -> np.ndarray:
        """Of the rows alone, along the weights that are not pruned."""
        found = np.zeros_like(self.mean)
        for each in self.blocks:
            if self.prior[self.group[each.index]].any() and (block := each.made()):
                found[block.index] = self._sums(line, block)[0]
        return found.reshape(self.shape)

    def sums(self, line: Line) -> tuple[np.ndarray, np.ndarray]:
        """The rows' slope and curvature along every weight."""
        slope, hessian = np.zeros((2, len(self.mean)), np.float32)
        for block in filter(None, (each.made() for each in self.blocks)):
            slope[block.index], hessian[block.index] = self._sums(line, block)
        return slope.reshape(self.shape), hessian.reshape(self.shape)

    def _update(self, line: Line, block: Block) -> None:
        slope, hessian = self._measure(line, block)
        mean, prior = self.mean[block.index], self._set_prior(line, block)
        if (leaving := mean * (prior == 0)).any():
            self._move(line, block, -leaving)
        if prior.any():
            precision = np.divide(1, prior, np.zeros_like(prior), where=prior > 0)
            slope = slope - precision * mean
            step = _newton_step(block, hessian, slope, prior)
            bend = np.sum(step**2 * (precision + self.earlier[0][block.index]))
            self._move(line, block, step, (np.sum(step * slope), bend))

    def _measure(self, line: Line, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """The log-likelihood's slope and curvature along each of the block's weights."""
        (slope, hessian), index = self._sums(line, block), block.index
        mean, (old_hessian, old_information) = self.mean[index], (e[index] for e in self.earlier)
        slope, hessian = slope + old_information - old_hessian * mean, hessian + old_hessian
        own = hessian if self.damping is None else np.maximum(hessian - self.damping[index], 0)
        self.hessian[index], self.information[index] = own, slope + own * mean
        return slope, hessian

    def _sums(self, line: Line, block: Block) -> tuple[np.ndarray, np.ndarray]:
        left, right, _ = block
        assert right is not None
        slope = left.summed(line.slope, right.values)
        return slope, left.summed(line.curvature, right.squares, squared=True)

    def _move(self, line: Line, block: Block, step: np.ndarray, parabola: Any = None) -> None:
        """Given the slope along the step and the prior's curvature, only as far as pays."""
        left, right, index = block
        change = left.xp.einsum("ek,ek->e", left.values @ step, right.values)  # type: ignore[union-attr]
        size = 1.0 if parabola is None else line.step_size(change, *parabola)
        self.mean[index] += size * step
        line.move(size * change)

    def _set_prior(self, line: Line, block: Block) -> np.ndarray:
        """Of the block's own groups. Gives each weight's variance."""
        group = self.group[block.index]
        if self.min_log_evidence is None:
            self.prior[group] = BIAS_VARIANCE
        else:
            own, code = np.unique(group, return_inverse=True)
            totals = (array[block.index].ravel() for array in (self.hessian, self.information))
            rule = self.total(), self.min_log_evidence
            self.prior[own] = best_variances(code.ravel(), *totals, *rule)  # type: ignore[call-arg]
        return self.prior[group]


class FactorBlocks(DiagonalBlocks):
    """Of `Factors`. Each tower's variance holds the other back, lest rare levels overfit."""

    def restart(self, n_left: int, n_rows: int) -> None:
        """Finds each tower's output, as [rows, rank] means and variances."""
        self.n_left, zeros = n_left, np.zeros((n_rows, self.shape[1]), np.float32)
        self.output: list[Any] = [zeros, zeros]
        self.variance: list[Any] = [zeros, zeros]
        for left, _, index in filter(None, (each.made() for each in self.blocks)):
            side = self._side(index)
            self.output[side] = self.output[side] + left.values @ self.mean[index]
            self.variance[side] = self.variance[side] + left.squares @ self._variance(index)

    def measure(self, line: Line, spread: float = 0.3) -> None:
        """The prior is as wide as the weights: a spread of scores says nothing of one tower."""
        sizes = np.bincount(self.group, minlength=len(self.prior)).clip(1)
        self.prior[:] = np.bincount(self.group, self.mean**2, len(self.prior)) / sizes
        for block in filter(None, (each.made() for each in self.blocks)):
            self._measure(line, block)

    def _side(self, index: np.ndarray) -> int:
        return int(index[0, 0] >= self.n_left * self.shape[1])

    def _variance(self, index: np.ndarray) -> np.ndarray:
        prior = self.prior[self.group[index]]
        return prior / (1 + prior * self.hessian[index])

    def _update(self, line: Line, block: Block) -> None:
        (left, _, index), side = block, self._side(block.index)
        before = self._variance(index)
        super()._update(line, block)
        change = left.squares @ (self._variance(index) - before)
        self.variance[side] = left.xp.maximum(self.variance[side] + change, 0)

    def _sums(self, line: Line, block: Block) -> tuple[np.ndarray, np.ndarray]:
        left, side = block.left, self._side(block.index)
        partner, variance = self.output[1 - side], self.variance[1 - side]
        slope = left.summed(line.slope, partner)
        slope -= left.summed(line.curvature, variance * self.output[side])
        return slope, left.summed(line.curvature, partner**2 + variance, squared=True)

    def _move(self, line: Line, block: Block, step: np.ndarray, parabola: Any = None) -> None:
        (left, _, index), side = block, self._side(block.index)
        moved, size = left.values @ step, 1.0
        change = left.xp.einsum("ek,ek->e", moved, self.output[1 - side])
        if parabola is not None:
            spread = left.xp.einsum("ek,ek,ek->e", self.variance[1 - side], moved, moved)
            size = line.step_size(change, parabola[0], parabola[1] + float(line.curvature @ spread))
        self.mean[index] += size * step
        self.output[side] = self.output[side] + size * moved
        line.move(size * change)


class TableBlock(DiagonalBlocks):
    """Of a weight for each column and item: for words, ids and new levels, which factors miss."""

    tail: float | None = None  # the mean variance that the prior's tail adds

    @property
    def gaussian(self) -> Gaussian:
        found = super().gaussian
        tail = _tail_variances(self.hessian, self.information, self.tail or 0.0)
        return Gaussian(
            found.hessian, found.information, found.prior_variance + tail.reshape(self.shape)
        )

    def _set_prior(self, line: Line, block: Block) -> np.ndarray:
        hessian, information, *earlier = (
            array[block.index].ravel() for array in (self.hessian, self.information, *self.earlier)
        )
        # What a variance of 1 adds to that of the scores.
        power = max((hessian - earlier[0]).sum(), 1e-9) / (float(line.curvature.sum()) + 1e-9)
        codes, total = np.zeros(len(hessian), int), hessian.sum() / power + 1e-9
        self.prior[:] = common = max(best_variances(codes, hessian, information, total, 0)[0], 1e-9)
        if self.tail is None:
            # The evidence cannot choose the tail: one click beside a rare word looks like a large
            # weight. So it is the one under which the earlier logs alone best predict the new one.
            def loss(tail: float) -> float:
                variance = common + _tail_variances(*earlier, tail)  # type: ignore[call-arg]
                change = _mode(*earlier, variance) - self.mean[block.index].ravel()  # type: ignore[call-arg]
                return line.loss(line.score + block.left.values @ change).value

            self.tail = min((spread**2 / power for spread in TAIL_SPREADS), key=loss)
        return (common + _tail_variances(hessian, information, self.tail))[:, None]


class SlotBlock:
    """Newton steps on the logarithms of the slots' rates, of which the highest stays at 0."""

    def __init__(self, start: Gaussian, earlier: Gaussian, slots: Piece) -> None:
        self.gaussian, self.earlier, self.slots = start, earlier, slots.values

    def sums(self, line: Line) -> tuple[np.ndarray, ...]:
        return tuple(np.asarray(self.slots.T @ each) for each in line.along_slots())

    def measure(self, line: Line) -> np.ndarray:
        slope, hessian = self.sums(line)
        slope = slope + self.earlier.information - self.earlier.hessian * line.log_seen
        hessian = hessian + self.earlier.hessian
        self.gaussian = Gaussian(hessian, slope + hessian * line.log_seen, 0 * hessian)
        return slope

    def step(self, line: Line) -> None:
        slope = self.measure(line)
        moved = np.clip(line.log_seen + np.clip(slope / (self.gaussian.hessian + 1), -1, 1), -9, 0)
        line.log_seen = (moved - moved.max()).astype(np.float32)
        line.expand()


def best_variances(
    group: np.ndarray, hessian: np.ndarray, information: np.ndarray, total: float, least: float
) -> np.ndarray:
    """[groups] the variances that gain most log evidence; 0 unless that exceeds `least`.

    `group` has a code from 0 for each weight, and `total` is the curvature along the bias.
    """
    power = np.bincount(group, hessian) / total  # what a variance of 1 adds to that of the scores
    tried = SPREADS[:, None] ** 2 / np.maximum(power, 1e-9).astype(np.float32)
    each = log_evidence(hessian, information, tried[:, group])
    gains = np.stack([np.bincount(group, row) for row in each])
    return tried[gains.argmax(axis=0), np.arange(len(power))] * (gains.max(axis=0) > least)


def log_evidence(hessian: np.ndarray, information: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """What each weight gains by this prior, over being 0."""
    ratio = hessian * variance
    return (information**2 * variance / (1 + ratio) - np.log1p(ratio)) / 2


def _mode(hessian: np.ndarray, information: np.ndarray, variance: Any) -> np.ndarray:
    return variance * information / (1 + variance * hessian)


def _tail_variances(hessian: np.ndarray, information: np.ndarray, mean: float) -> np.ndarray:
    """Prior variances of about this mean, nearly all of it for the weights that look large."""
    size = np.abs(_mode(hessian, information, mean), dtype=float) ** TAIL_POWER
    return (mean * size * hessian.sum() / (hessian @ size + 1e-300)).astype(np.float32)


def _newton_step(
    block: Block, hessian: np.ndarray, slope: np.ndarray, prior: np.ndarray
) -> np.ndarray:
    """Where the block has correlated numbers, the Hessian is taken to have their correlations."""
    step = prior * slope / (1 + prior * hessian)
    sides: list[tuple[Piece | None, bool]] = [(block.right, False), (block.left, True)]
    for piece, is_left in sides:
        if piece is not None and piece.correlation is not None:
            h, v, own = (each.T if is_left else each for each in (hessian, prior, step))
            if (rows := np.flatnonzero(v.any(axis=1))).size * h.shape[1] ** 3 < 1e9:
                root, h, v = np.sqrt(h[rows]), h[rows], v[rows]
                system = (v * root)[:, :, None] * piece.correlation * root[:, None]
                pull = (own[rows] * (1 + v * h))[..., None]
                own[rows] = np.linalg.solve(system + np.eye(h.shape[1]), pull)[..., 0]
            break
    return step
