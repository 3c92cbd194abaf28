"""Gradient boosting of oblivious trees on squared error, stopped by held-out rows."""

from typing import NamedTuple

import numpy as np

from dualjax.models.shapes import Trees
from dualjax.solve.ridge import N_FOLDS, Targets

DEPTH, N_BINS, RATE = 4, 24, 0.2
MAX_TREES, PATIENCE = 200, 10  # of each fold
ROW_SHARE, MAX_ROWS, FEW_COLUMNS = 0.6, 20_000, 6  # that one tree sees; or a third of the columns
PRIOR_ROWS = 20  # that hold a leaf at 0


class Boosted(NamedTuple):
    trees: Trees  # the mean of the folds' models
    held_out: np.ndarray  # [rows]
    gains: np.ndarray  # [columns] of all splits on each


def boost(x: np.ndarray, targets: Targets, random: np.random.Generator) -> Boosted:
    """The folds grow in step, and stop together when their held-out rows gain no more."""
    some = x[:: 1 + len(x) // 5000]
    edges = np.quantile(some, np.arange(1, N_BINS) / N_BINS, axis=0, method="lower").T
    bins = np.array([*map(np.searchsorted, edges, x.T)], np.uint8)  # [columns, rows]
    scores, rows = np.zeros((N_FOLDS, len(x))), np.arange(len(x))
    n_columns = min(len(bins), max(FEW_COLUMNS, len(bins) // 3))
    penalty, grown = PRIOR_ROWS * targets.weight.mean() + 2, []
    best = targets.loss(), 0, scores[0].copy()
    for n_rounds in range(1, MAX_TREES + 1):
        for fold, score in enumerate(scores):
            weight = targets.weight * (targets.fold != fold)
            rest = targets.value - score
            slope = weight * (rest - targets.levels(rest, weight))
            chance = min(ROW_SHARE, MAX_ROWS / len(x))
            seen = np.flatnonzero((random.random(len(x)) < chance) & (weight > 0))
            columns = random.permutation(len(bins))[:n_columns]
            own, cut, gain = _splits(bins[columns][:, seen], slope[seen], weight[seen], penalty)
            leaf = 2 ** np.arange(DEPTH)[::-1] @ (bins[columns[own]] > cut[:, None])
            sums, sizes = (np.bincount(leaf, each, 2**DEPTH) for each in (slope, weight))
            score += (leaves := RATE * sums / (sizes + penalty))[leaf]
            grown.append((columns[own], edges[columns[own], cut], leaves / N_FOLDS, gain))
        if (loss := targets.loss(held_out := scores[targets.fold, rows])) < best[0]:
            best = loss, n_rounds, held_out
        if n_rounds >= best[1] + (PATIENCE if best[1] else PATIENCE // 3):
            break
    column, threshold, leaves, gain = (
        np.array(each)[: N_FOLDS * best[1]] for each in zip(*grown, strict=True)
    )
    trees = Trees(column.T.astype(np.int32, "C"), threshold.T.copy(), leaves.astype(np.float32))
    return Boosted(trees, best[2], np.bincount(column.ravel(), gain.ravel(), len(bins)))


def _splits(
    bins: np.ndarray, slope: np.ndarray, weight: np.ndarray, penalty: float
) -> tuple[np.ndarray, ...]:
    """[depth] the column of each question, its last bin on the left, and its gain."""
    size, found = len(bins) * N_BINS, []
    cell = bins + N_BINS * np.arange(len(bins))[:, None]
    columns = [np.tile(each, len(bins)) for each in (slope, weight)]
    for depth in range(DEPTH):
        sums, sizes = (
            np.bincount(cell.ravel(), each, size << depth).reshape(-1, len(bins), N_BINS).cumsum(2)
            for each in columns
        )
        gain = sums**2 / (sizes + penalty)
        gain += (sums[..., -1:] - sums) ** 2 / (sizes[..., -1:] - sizes + penalty)
        gain = (gain[..., :-1] - gain[..., -1:]).sum(axis=0)
        column, cut = np.unravel_index(gain.argmax(), gain.shape)
        found.append((column, cut, max(gain.max(), 0)))
        cell += (bins[column] > cut) * (size << depth)
    return tuple(map(np.array, zip(*found, strict=True)))
