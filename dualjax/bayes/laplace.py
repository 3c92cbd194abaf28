"""A posterior for any model, by a Laplace approximation around its scores."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import linalg, sparse

from dualjax.bayes.designs import principal_axes
from dualjax.bayes.niches import NICHES
from dualjax.data.arrays import dense
from dualjax.data.encoder import Encoder
from dualjax.data.log import Log
from dualjax.data.subsampling import subsample
from dualjax.models.additive import Additive, Fixed
from dualjax.models.feature_maps import Hidden, Projection, mapped
from dualjax.models.protocol import Inputs, has_layers, scores
from dualjax.models.terms import Slopes
from dualjax.models.two_stage import refuse_two_stages
from dualjax.serving.blocks import SCORES_PER_BLOCK
from dualjax.serving.requests import aligned_log
from dualjax.solve import priors
from dualjax.solve.block_newton import BlockNewton
from dualjax.solve.item_block import TYPICAL_EFFECT
from dualjax.solve.likelihood import Likelihood
from dualjax.solve.posterior import SLOTS, ItemGaussian, Posterior, Rest, rest_of
from dualjax.solve.row_loss import RowLoss
from dualjax.solve.rows import Rows, unscaled
from dualjax.solve.stacking import stack

CORRECTION, TABLE = "correction", "table"  # the terms that are added to a model of items' ids
MAX_HESSIAN_VALUES = 2_000_000  # items x factors^2, unless that leaves fewer than `FEW_FACTORS`
FEW_FACTORS, MAX_FEW_VALUES = 16, 20_000_000
MAX_FACTOR_VALUES = 50_000_000  # contexts x factors
MAX_STAND_INS = 20  # events for which one may stand: a short log says little of a long one
FEW_REWARDS = 20  # below which a log cannot tell how well scores predict them


def laplace(
    encoder: Encoder,
    model: Any,
    position_bias: np.ndarray | None,
    log: Log,
    rank: int = 256,
    stands_for: float | None = None,
    fit: Likelihood | None = None,
) -> Posterior:
    """The log is the model's own; or else it stands for so many events, whose rewards had `fit`.

    Where the scores were fitted to predict this log's rewards, the prior is around 0, as theirs
    was. Any other model is an anchor: it stays fixed, and the prior is on what is added to it.
    """
    refuse_two_stages(model, "updated or given a posterior")
    sample = aligned_log(subsample(log, 0), encoder)
    rows, fit = Rows.of_log(sample, encoder), fit or Likelihood.of(sample.reward, sample.count)
    log_seen = np.zeros(0, np.float32) if position_bias is None else np.log(position_bias)
    factor, shift, predicts = _calibration(model, rows.in_units(fit.reward_scale), fit, log_seen)
    is_anchor = not predicts or stands_for is not None
    base = Additive.of(model, encoder.widths)
    if is_anchor or {CORRECTION, TABLE} & set(base.terms):
        base = Additive({"fixed": Fixed(model, encoder.widths)})
    terms, size = base.terms, factor * base.scale
    terms = terms if np.isclose(size, 1) else {name: t.times(size) for name, t in terms.items()}
    if encoder.reads_items:
        terms = priors.pair_terms(encoder, shift) | terms
        start = priors.of_terms(terms, fit, encoder.fields, log_seen)
    else:
        # The niches' term was not fitted to rewards, so the prior must not pull it back to 0.
        fitted = Additive({n: t for n, t in terms.items() if n != NICHES})
        slopes, gaussian = _correction(fitted, rows, fit, rank, shift, is_anchor)
        start = priors.of_terms({}, fit, (), log_seen).with_terms(**terms, **{CORRECTION: slopes})
        start = start.with_gaussians({CORRECTION: gaussian})
    solver = BlockNewton(replace(start, model=replace(start.model, scale=1 / factor)), rows)
    if is_anchor and CORRECTION in solver.blocks:
        solver.blocks[CORRECTION].spread = TYPICAL_EFFECT
    found = solver.measure()
    if stands_for is not None:
        found = _pooled(found).times(min(stands_for / len(log), MAX_STAND_INS))
    # Only a dense block's slope over the whole log says where its mode is. That of a sample is
    # mostly noise, and independent weights would each answer for the same residual.
    trusted = () if is_anchor or len(sample) < len(log) else (CORRECTION,)
    weights = found.weights | {SLOTS: log_seen}
    gaussians = {n: g.at(weights[n]) for n, g in found.gaussians.items() if n not in trusted}
    return found.with_gaussians(gaussians)


def _calibration(
    model: Any, rows: Rows, fit: Likelihood, log_seen: np.ndarray
) -> tuple[float, float, bool]:
    """The factor and the shift that turn its scores into the likelihood's, and whether they predict
    rewards as they are. Those of a policy loss only rank the items."""
    score, loss = rows.scores(model), RowLoss.of(fit, rows.reward, rows.count)
    seen = log_seen[rows.position.clip(max=len(log_seen) - 1)] if len(log_seen) else None
    given, level = score / fit.reward_scale, 0 * score + fit.level
    if np.count_nonzero(rows.reward) < FEW_REWARDS:  # then only their size can tell
        distance = float(np.sqrt(np.mean((given - level) ** 2)))
        if distance < 3:
            return 1 / fit.reward_scale, 0.0, True
        return 1 / (distance * fit.reward_scale), fit.level - float(given.mean()) / distance, False
    if loss(given, seen).value <= 1.02 * loss(level).value:
        return 1 / fit.reward_scale, 0.0, True
    spread = float(score.std(dtype=float)) or 1.0
    [factor], shift, _ = stack(loss, score[:, None] / spread, fit.level, 1.0)
    # A log too short to bear the ranking out is no reason to forget it.
    raised = max(factor, TYPICAL_EFFECT)
    return raised / spread, shift - (raised - factor) * score.mean(dtype=float) / spread, False


def _correction(
    base: Additive, rows: Rows, fit: Likelihood, rank: int, shift: float, is_anchor: bool
) -> tuple[Slopes, ItemGaussian]:
    """Slopes of 0 along the leading components of what the model's last layers read."""
    sources, stop = _sources(base)
    inputs, n_rows = rows.inputs[0], len(rows.action)
    sample = inputs[rows.context[:: 1 + n_rows // 4000]]
    n_items = np.shape(scores(base, sample[:1]))[1]
    most = max(MAX_HESSIAN_VALUES, min(MAX_FEW_VALUES, n_items * (FEW_FACTORS + 1) ** 2))
    rank = min(rank, int((most / n_items) ** 0.5) - 1, MAX_FACTOR_VALUES // inputs.shape[0])
    features, group, rest = _projection(sources, sample[:, :stop], rank)
    zeros, bias = np.zeros((len(group), n_items), np.float32), np.full(n_items, shift, np.float32)
    slopes, offset = Slopes(zeros, bias, features, 0, stop), zeros.T
    if not is_anchor:
        x, size = np.asarray(slopes.embed(sample), float), 1 + SCORES_PER_BLOCK // n_items
        blocks = (slice(first, first + size) for first in range(0, len(x), size))
        pull = sum(x[b].T @ (scores(unscaled(base), sample[b]) - fit.level) for b in blocks)
        offset = linalg.solve(x.T @ x + 1e-6 * np.eye(len(group)), pull).T
    return slopes, replace(ItemGaussian.of(group, np.zeros((*offset.shape, 0)), offset), rest=rest)


def _sources(base: Additive) -> tuple[tuple[Any, ...], int]:
    """The maps, and how many of the inputs they read. The ids of returning users are left out."""
    if fixed := [term for term in base.parts if isinstance(term, Fixed)]:
        model = fixed[0].model
        reads_any = has_layers(model) and len(model.head)
        return (Hidden(model) if reads_any else None,), fixed[0].widths[0]
    leading = [term for term in base.parts if term.first == 0]
    return (None, *(t.features for t in leading if t.features is not None)), leading[0].stop


def _projection(
    sources: tuple, inputs: Inputs, rank: int
) -> tuple[Projection, np.ndarray, tuple[Rest, ...]]:
    """Each source's principal components, and groups that let the prior follow their order."""
    bases, centres, groups, left = [], [], [np.zeros(1, int)], rank
    rest: tuple[Rest, ...] = ()
    for number, source in enumerate(sources):
        x = mapped(source, inputs)
        x = x if sparse.issparse(x) else np.asarray(x)
        most = left // (len(sources) - number)
        basis, mean = _components(x, most), np.asarray(x.mean(axis=0))
        bases.append(basis)
        centres.append(mean @ basis)
        if basis.shape[1] == most:  # else nothing varies along the others
            rest += rest_of(source, mean, basis, 1 + rank - left)
        groups.append(1 + 4 * number + np.digitize(np.arange(basis.shape[1]), [4, 16, 64]))
        left -= basis.shape[1]
    found = Projection.with_constant(sources, linalg.block_diag(*bases), np.concatenate(centres))
    return found, np.concatenate(groups), rest


def _components(x: Inputs, rank: int) -> np.ndarray:
    """[columns, at most rank] without those along which nothing varies."""
    if not min(rank, x.shape[1]):
        return np.zeros((x.shape[1], 0))
    if x.shape[1] > 4 * rank:
        axes = principal_axes(x, rank)
    else:
        axes = np.linalg.eigh(np.atleast_2d(np.cov(dense(x).T, bias=True)))[1][:, ::-1][:, :rank]
    variance = np.var(x @ axes.astype(float), axis=0)
    return axes[:, variance > max(1e-6 * variance.max(), 1e-12)]


def _pooled(found: Posterior) -> Posterior:
    """As if all items had been shown alike: a later log may show few of them."""
    blocks = {name: g for name, g in found.gaussians.items() if isinstance(g, ItemGaussian)}
    even = {n: replace(g, hessian=0 * g.hessian + g.hessian.mean(0)) for n, g in blocks.items()}
    return found.with_gaussians(dict(even))
