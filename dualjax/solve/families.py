"""Lines, ramps, trees and a kernel, each fitted alone, and then weighed by held-out rows."""

from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, sparse

from dualjax.data.crowds import landmarks_of
from dualjax.models.feature_maps import Kernel
from dualjax.models.shapes import Bumps, Ramps
from dualjax.solve.boosting import boost
from dualjax.solve.ridge import RidgeFit, Targets, ridge_by_folds

N_RAMPS, MAX_LANDMARKS = 6, 400
MAX_VALUES = 6_000_000  # rows x ramps, or rows x landmarks
FEW_ROWS = 5000  # of more, ramps and a kernel are tried only where trees have found something
MIN_GAIN = 3.0  # in held-out log-likelihood
IDLE = 0.01  # of its variance, which leaves an update room to learn a family later


class Mixture(NamedTuple):
    share: float  # of the lines
    curves: tuple[Any, ...]  # each at its share
    held_out: np.ndarray


def fit_lines(
    x: sparse.csr_array, scale: np.ndarray, family: np.ndarray, targets: Targets
) -> RidgeFit:
    """One ridge regression. Its priors' widths follow `scale` within each family of columns, and
    between families what suits each by itself. One that predicts nothing all but drops out."""

    def fitted(width: np.ndarray) -> RidgeFit:
        own = np.flatnonzero(width)
        design = (x[:, own] * width[own].astype(np.float32)).tocsr()
        is_dense = 4 * design.nnz > len(own) * len(targets.value)
        found = ridge_by_folds(design.toarray() if is_dense else design, targets)
        weights = np.bincount(own, found.weights, len(width)) * width
        return RidgeFit(weights, found.held_out, found.variance * width**2)

    alone = [fitted(scale * (family == each)) for each in np.unique(family)]
    if len(alone) == 1:
        return alone[0]
    is_useful = (targets.loss(fit.held_out) < targets.loss() - 1 for fit in alone)
    parts = zip(alone, is_useful, strict=True)
    return fitted(np.sqrt(sum(fit.variance * (1 if useful else IDLE) for fit, useful in parts)))


def mix(lines: np.ndarray, x: np.ndarray, targets: Targets, seed: int) -> Mixture:
    """Adds curves of `x` to the lines' held-out predictions, if they clearly predict more."""
    plain = _weighed(lines, [], targets)
    if not x.size:
        return plain
    random, is_small = np.random.default_rng(seed), len(x) <= FEW_ROWS
    # From nothing, curves are a second opinion, but on many rows that would take too long.
    rest = targets if is_small else targets.less(lines)
    trees, held_out, gains = boost(x, rest, random)
    curves: list[tuple[Any, np.ndarray]] = [(trees, held_out)]
    least = targets.loss(plain.held_out) - MIN_GAIN
    if not (is_small or targets.loss(_weighed(lines, curves, targets).held_out) < least):
        return plain
    if x.size * N_RAMPS <= 2 * MAX_VALUES:
        curves.append(_ramps(x, rest))
    curves.append(_bumps(x, rest, gains, random))
    found = _weighed(lines, curves, targets)
    return found if targets.loss(found.held_out) < least else plain


def _weighed(lines: np.ndarray, curves: list[tuple[Any, np.ndarray]], targets: Targets) -> Mixture:
    columns = [lines] + [held_out for _, held_out in curves]
    table, root = np.array([each - targets.levels(each) for each in columns]), targets.weight**0.5
    # As if one row had said 0 for each, lest a faint prediction be blown up by chance.
    system = np.vstack([(table * root).T, np.eye(len(table))])
    shares = optimize.nnls(system, np.append(targets.residual() * root, 0 * table[:, 0]))[0]
    kept = zip(shares[1:].astype(np.float32), curves, strict=True)
    found = tuple(_times(curve, share) for share, (curve, _) in kept if share > 0.02)
    return Mixture(shares[0], found, shares @ np.array(columns))


def _times(curve: Any, share: np.float32) -> Any:
    if isinstance(curve, Bumps):
        return curve._replace(kernel=_times(curve.kernel, share))
    return curve._replace(weights=share * curve.weights)


def _ramps(x: np.ndarray, targets: Targets) -> tuple[Ramps, np.ndarray]:
    levels = np.linspace(0.01, 0.99, N_RAMPS + 1)
    knots = np.quantile(x[:: 1 + len(x) // 5000], levels, axis=0).T.astype(np.float32, "C")
    ramps = Ramps(knots, np.zeros(0)).embed(x)
    fit = ridge_by_folds(ramps - ramps.mean(axis=0), targets)
    return Ramps(knots, fit.weights), fit.held_out


def _bumps(
    x: np.ndarray, targets: Targets, gains: np.ndarray, random: np.random.Generator
) -> tuple[Bumps, np.ndarray]:
    """Nystroem's approximation, with each input as long as the trees found it useful."""
    share = (gains + 0.1 * gains.mean() + 1e-9) / (1.1 * gains.sum() + 1e-9 * len(gains))
    scale = (np.sqrt(share) / x.std(axis=0).clip(0.3)).astype(np.float32)
    landmarks = landmarks_of(scale * x, min(MAX_LANDMARKS, MAX_VALUES // len(x)), random)
    kernel = Kernel(landmarks.T.copy(), np.zeros(0), np.float32(0))
    size, axes = np.linalg.eigh(kernel.embed(landmarks).astype(float))
    basis = (axes / np.sqrt(size.clip(1e-2))).astype(np.float32)
    features = kernel.embed(scale * x) @ basis
    fit = ridge_by_folds(features - features.mean(axis=0), targets)
    return Bumps(scale, kernel._replace(weights=basis @ fit.weights[:, None])), fit.held_out
