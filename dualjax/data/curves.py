"""Numeric columns as standard scores, each with a few curves beside it."""

from typing import NamedTuple

import numpy as np

from dualjax.base.lazy import special

LEVELS = np.linspace(-2.9, 2.9, 25)  # normal scores, at whose quantiles a column has its knots
HINGES = np.array([-0.8, 0.0, 0.8], np.float32)  # standard scores at which a curve may bend
MAX_SKEW = 1.0  # past it, a column such as a price is replaced by its normal scores


class Curves(NamedTuple):
    """Each output has mean 0 and variance 1 (or 0), and a column's outputs are uncorrelated.

    A gap gives 0 in all of its column's outputs, and is flagged if training saw gaps there.
    """

    knots: np.ndarray  # [columns, knots] raw values, beyond which nothing changes
    scores: np.ndarray  # [columns, knots] the standard score at each
    curved: np.ndarray  # [curved columns]
    mixing: np.ndarray  # [curved columns, 2 + hinges, hinges] from 1, the score and its hinges
    gaps: np.ndarray  # [columns with gaps]
    gap_share: np.ndarray  # [columns with gaps]

    @property
    def width(self) -> int:
        return len(self.knots) + len(HINGES) * len(self.curved) + len(self.gaps)

    def names(self, of_columns: list[str]) -> list[str]:
        """[outputs] the field of each."""
        curves = [f"curves of {of_columns[j]}" for j in self.curved for _ in HINGES]
        return of_columns + curves + [f"gaps in {of_columns[j]}" for j in self.gaps]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """[rows, outputs] the scores, then the curves, then the flags."""
        score = np.empty(x.shape, np.float32, order="F")
        for j, (knots, scores) in enumerate(zip(self.knots, self.scores, strict=True)):
            score[:, j] = np.interp(x[:, j], knots, scores)
        is_gap = np.isnan(x)
        score[is_gap] = 0
        curves = _bent(score.T[self.curved]) @ self.mixing * ~is_gap.T[self.curved, :, None]
        flags = is_gap[:, self.gaps] - self.gap_share
        flags = flags / np.sqrt(self.gap_share * (1 - self.gap_share))
        curves = curves.transpose(1, 0, 2).reshape(len(x), len(self.curved) * len(HINGES))
        return np.concatenate([score, curves, flags], axis=1, dtype=np.float32)


def learn_curves(x: np.ndarray, may_curve: np.ndarray) -> Curves:
    """From a [rows, columns] sample. `may_curve` masks the columns."""
    knots, scores = np.zeros((2, x.shape[1], len(LEVELS)))
    curved, mixing = [], []
    for j, column in enumerate(x.T.astype(float)):
        present = column[~np.isnan(column)]
        if (n_distinct := len(np.unique(present))) < 2:
            continue
        knots[j], scores[j] = _standard_scores(present)
        if may_curve[j] and n_distinct > 3:
            curved.append(j)
            mixing.append(_uncorrelated(np.interp(present, knots[j], scores[j])))
    share = np.isnan(x).mean(axis=0, dtype=np.float32)
    gaps = np.flatnonzero((share > 0) & (share < 1))
    mixed = np.array(mixing, np.float32).reshape(-1, 2 + len(HINGES), len(HINGES))
    return Curves(knots, scores, np.array(curved, int), mixed, gaps, share[gaps])


def _standard_scores(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    knots = np.quantile(values, special.ndtr(LEVELS), method="nearest")
    if knots[0] == knots[-1]:  # nearly constant
        knots = np.linspace(values.min(), values.max(), len(LEVELS))
    knots = _coarse(knots)
    spread = np.clip(values, knots[0], knots[-1]).astype(float) - knots[0]
    scores = knots - knots[0]
    if abs(np.mean((spread - spread.mean()) ** 3)) > MAX_SKEW * spread.std() ** 3:
        tie = np.unique(knots, return_inverse=True)[1]
        scores = (np.bincount(tie, LEVELS) / np.bincount(tie))[tie]
    seen = np.interp(values, knots, scores)
    return knots, (scores - seen.mean()) / seen.std()


def _coarse(knots: np.ndarray) -> np.ndarray:
    """With just the digits that keep them apart, as each is some visitor's own value."""
    distinct, tie = np.unique(knots, return_inverse=True)
    steps = np.diff(distinct, prepend=-np.inf, append=np.inf)
    unit = 10 ** np.floor(np.log10(np.minimum(steps[:-1], steps[1:]) / 3))
    return (np.round(distinct / unit) * unit)[tie]


def _bent(score: np.ndarray) -> np.ndarray:
    """[..., 2 + hinges]"""
    score = score[..., None]
    return np.concatenate([np.ones_like(score), score, np.maximum(score - HINGES, 0)], axis=-1)


def _uncorrelated(score: np.ndarray) -> np.ndarray:
    """What turns the hinges into curves that are uncorrelated with the score and each other."""
    line, hinges = np.split(_bent(score), [2], axis=1)
    straight = np.linalg.lstsq(line, hinges)[0]
    variance, axes = np.linalg.eigh(np.cov((hinges - line @ straight).T, bias=True))
    size = np.where(variance > 1e-4, np.maximum(variance, 1e-4) ** -0.5, 0)
    return np.vstack([-straight, np.eye(len(HINGES))]) @ axes * size
