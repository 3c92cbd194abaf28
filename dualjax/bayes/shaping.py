"""What a regression of pairs misses: how far features carry to new things, and how they curve."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from dualjax.bayes.things import Things, recurring
from dualjax.data.arrays import HostMatrix
from dualjax.data.encoder import OWN_TERM, Encoder
from dualjax.data.log import Log, deal_users
from dualjax.data.merge import row_hashes
from dualjax.data.subsampling import sampled_rows
from dualjax.models.additive import Fixed
from dualjax.models.shapes import Shapes
from dualjax.solve.block_newton import line_of
from dualjax.solve.families import fit_lines, mix
from dualjax.solve.line import Line
from dualjax.solve.posterior import Gaussian, Posterior
from dualjax.solve.ridge import N_FOLDS, Targets, ridge
from dualjax.solve.rows import Rows

SIDES = ("item", "pair")
WIDE = 100  # columns, from which a field gets a prior of its own, and no curves
MAX_LEVELS = 24  # of a side, which curves may read beside its numbers
MAX_EVENTS, MAX_VALUES = 40_000, 4_000_000  # that trees of all three sides learn from
MIN_EVENTS = 1000


def with_shapes(
    posterior: Posterior, encoder: Encoder, log: Log, rows: Rows, seed: int
) -> Posterior:
    """Of a regression's posterior, and the log and rows that it was fitted to."""
    found = recurring(encoder, log, rows)
    for side, things in found.items():
        posterior = _of_things(posterior, encoder, rows, side, things, seed)
    shapes = _inputs(encoder, [np.arange(width) for width in encoder.widths])
    tried = (posterior.model.terms[f"{side} shapes"].model.width for side in found)
    if len(log) < MIN_EVENTS or shapes.width in (0, *tried):
        return posterior
    cluster = found["pair"].code if "pair" in found else log.cluster
    if cluster is None:
        cluster = pd.factorize(row_hashes(log.contexts))[0][log.context]
        cluster = cluster if cluster.max() > MIN_EVENTS / 10 else np.arange(len(log))
    return _of_events(posterior, encoder, rows, shapes, deal_users(cluster, N_FOLDS, seed), seed)


def _of_things(
    posterior: Posterior, encoder: Encoder, rows: Rows, side: str, things: Things, seed: int
) -> Posterior:
    """Their features' weights anew, with curves; and each item's id for the rest."""
    weights, (_, _, prior) = _stacked(posterior)
    value, precision = _measured(things, weights, line_of(posterior, rows))
    fold = deal_users(things.group if things.group.any() else np.arange(len(value)), N_FOLDS, seed)
    targets = Targets(value, precision, things.group, fold)
    families, x = _families(encoder, things, prior), things.inputs
    designs = [_compact(x[:, columns].multiply(scale).tocsr()) for columns, scale in families]
    lines = fit_lines(designs, _noisy(targets))
    noisy = _noisy(targets, sum(fit.held_out for fit in lines))
    n_item = encoder.widths[1]
    own = things.columns[things.columns < n_item], things.columns[things.columns >= n_item] - n_item
    shapes = _inputs(encoder, [own[0][:0], *own])
    table = _table(shapes, rows, things.first) if shapes.width else np.zeros((len(value), 0))
    lines, curves, held_out = mix(lines, table, noisy, seed)

    hessian, weights[things.columns], prior[things.columns] = _stacked(posterior)[1][0], 0, 0
    for (columns, scale), fit in zip(families, lines, strict=True):
        weights[columns], prior[columns] = scale * fit.weights, scale**2 * fit.variance
    hessian[things.columns] = _noisy(targets, held_out).weight @ (x * x)[:, things.columns]
    fitted = x[:, things.columns] @ weights[things.columns] + sum(c.scores(table) for c in curves)
    level = np.average(value - fitted, weights=noisy.weight)
    if things.own is not None:
        # What the features say of an item is judged without it, or its clicks would count twice.
        rest, noise = targets.less(held_out), _noise(targets, held_out)
        base = noisy.levels(rest.value)
        total = held_out + base + (rest.value - base) * noise * precision / (1 + noise * precision)
        weights[things.own], hessian[things.own] = total - fitted - level, precision
        prior[things.own] = noise + base.var()
    term = Fixed(shapes._replace(curves=curves), encoder.widths)
    changed = np.append(things.columns, [] if things.own is None else things.own).astype(int)
    found = _restacked(posterior, changed, weights, hessian, prior)
    return found.moved({"bias": np.float32(level)}).with_terms(**{f"{side} shapes": term})


def with_new_things(
    old: Posterior, new: Posterior, encoder: Encoder, log: Log, rows: Rows
) -> Posterior:
    """After an update from `old` to `new`, in which each event spoke of its features by itself.

    Here they learn once from each new thing, and a known item's events go to its id.
    """
    sides = [side for side in SIDES if f"{side} shapes" in old.model.terms]
    for side, things in recurring(encoder, log, rows).items() if sides else ():
        if side not in sides:
            continue
        (before, (known, _, prior)), (weights, (hessian, _, chosen)) = _stacked(old), _stacked(new)
        field = np.append(encoder.fields[1], encoder.fields[2] + encoder.fields[1].max() + 1)
        prior = np.where(prior > 0, prior, pd.Series(prior).groupby(field).transform("max"))
        things = things._replace(columns=things.columns[prior[things.columns] > 0])
        value, precision = _measured(things, weights, line_of(new, rows))
        columns, own, x = things.columns, things.own, things.inputs[:, things.columns]
        is_new = np.ones(len(value), bool) if own is None else known[own] == 0
        value = value - x @ before[columns] - (0 if own is None else before[own])
        targets = Targets(value, precision * is_new + 1e-9, things.group, 0 * things.group)
        targets, certainty = _noisy(targets), known[columns] + 1 / prior[columns]
        step = ridge(x, targets, certainty[:, None].astype("f"), is_new[:, None])[:, 0]
        weights[columns], chosen[columns] = before[columns] + step, prior[columns]
        hessian[columns] = known[columns] + targets.weight @ (x * x)
        level = np.average(rest := value - x @ step, weights=precision)
        if own is not None:
            chosen[own] = np.maximum(chosen[own], prior[own]).max()
            share = precision / (precision + known[own] + 1 / chosen[own])
            weights[own] = before[own] + share * (rest - level)
            columns = np.append(columns, own)
        new = _restacked(new, columns, weights, hessian, chosen).moved({"bias": np.float32(level)})
    return new


def _of_events(
    posterior: Posterior, encoder: Encoder, rows: Rows, shapes: Shapes, fold: np.ndarray, seed: int
) -> Posterior:
    """One Newton step with curves of all three sides, on what every other term has left."""
    width, line = shapes.width, line_of(posterior, rows)
    kept, count = sampled_rows(rows.reward, rows.count, seed, min(MAX_EVENTS, MAX_VALUES // width))
    events = np.flatnonzero(kept & (rows.count > 0))
    slope, curvature = (np.asarray(each)[events] for each in (line.slope, line.curvature + 1e-9))
    weight = curvature * (share := count[count > 0] / rows.count[events])
    # A sample's slopes are noisier than its curvature says.
    weight *= weight.sum() / max(np.sum((slope * share) ** 2), weight.sum())
    targets = Targets(slope / curvature, weight, 0 * events, fold[events])
    table = _table(shapes, rows, events)
    if not (curves := mix([], table, targets, seed).curves):
        return posterior
    level = np.average(targets.value - sum(c.scores(table) for c in curves), weights=weight)
    term = Fixed(shapes._replace(curves=curves), encoder.widths)
    return posterior.moved({"bias": np.float32(level)}).with_terms(shapes=term)


def _measured(things: Things, weights: np.ndarray, line: Line) -> tuple[np.ndarray, np.ndarray]:
    """[things] the main effect that its events alone would give each, and the precision of that."""
    slope, precision = (np.bincount(things.code, each) for each in (line.slope, line.curvature))
    present = things.inputs[:, things.columns] @ weights[things.columns]
    present = present if things.own is None else present + weights[things.own]
    return present + slope / (precision + 1e-9), precision + 1e-9


def _noise(targets: Targets, predicted: np.ndarray | float = 0.0) -> float:
    """The variance of what is a thing's own, beyond the prediction and the noise of its events."""
    noise, spare = 0.1, 1 - 1 / np.bincount(targets.group)[targets.group]
    for _ in range(5):  # Fisher scoring, in which well-measured things count for most
        weighed = replace(targets, weight=1 / (noise + 1 / targets.weight))
        excess = weighed.residual(predicted) ** 2 - spare / targets.weight
        noise = max(weighed.weight**2 @ excess / (weighed.weight**2 @ spare + 1e-30), 1e-3)
    return noise


def _noisy(targets: Targets, predicted: np.ndarray | float = 0.0) -> Targets:
    return replace(targets, weight=1 / (_noise(targets, predicted) + 1 / targets.weight))


def _families(
    encoder: Encoder, things: Things, prior: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The columns of each linear fit, and their priors' relative widths."""
    field = np.append(encoder.fields[1], encoder.fields[2] + encoder.fields[1].max() + 1)
    field, x = field[things.columns], things.inputs[:, things.columns]
    power = np.bincount(field, (x * x).mean(axis=0))[field] + 1e-9
    is_wide, spread = np.bincount(field)[field] > WIDE, prior[things.columns] * power
    # The regression's own widths are overconfident, but tell which fields matter most.
    scale = np.sqrt(
        (spread + 0.1 * spread[~is_wide].sum() / max((~is_wide).sum(), 1) + 1e-6) / power
    )
    groups = [~is_wide] + [field == each for each in np.unique(field[is_wide])]
    return [(things.columns[own], scale[own].astype(np.float32)) for own in groups if own.any()]


def _compact(x: sparse.csr_array) -> HostMatrix:
    return x.toarray() if 4 * x.nnz > x.shape[0] * x.shape[1] else x


def _inputs(encoder: Encoder, columns: list[np.ndarray]) -> Shapes:
    """Of these columns of each side, the numbers and the commonest levels."""
    numbers, levels = [], []
    for own, field, names, n_numbers, schema in zip(
        columns,
        encoder.fields,
        encoder.field_names,
        encoder.n_numbers,
        encoder.schemas,
        strict=True,
    ):
        idle = OWN_TERM, schema.user or OWN_TERM, *schema.named("text", "history", "profile")
        is_plain = [not (n.startswith("curves of ") or n.endswith(" as a category")) for n in names]
        own = own[np.array(is_plain, bool)[field[own]]]
        is_narrow = np.bincount(field)[field[own]] <= 2 * WIDE
        is_level = ~np.isin(np.array(names, object), idle)[field[own]]
        numbers.append(own[(own < n_numbers) & is_narrow].astype(np.int32))
        levels.append(own[(own >= n_numbers) & is_level][:MAX_LEVELS].astype(np.int32))
    return Shapes(tuple(numbers), tuple(levels))


def _table(shapes: Shapes, rows: Rows, events: np.ndarray) -> np.ndarray:
    table = shapes.table(*(side.some(events) for side in rows.inputs))
    return np.reshape(table, (len(events), -1))


def _stacked(posterior: Posterior) -> tuple[np.ndarray, list[np.ndarray]]:
    """Copies of the item's and then the pair's main effects, and of their Gaussians' arrays."""
    arrays = zip(*(posterior.gaussians[side].arrays for side in SIDES), strict=True)
    return np.concatenate([posterior.weights[s] for s in SIDES]), [*map(np.concatenate, arrays)]


def _restacked(
    posterior: Posterior,
    changed: np.ndarray,
    weights: np.ndarray,
    hessian: np.ndarray,
    prior: np.ndarray,
) -> Posterior:
    """With the information under which the changed weights are the mode."""
    information, cut = _stacked(posterior)[1][1], [len(posterior.weights["item"])]
    information[changed] = (weights * (hessian + 1 / np.maximum(prior, 1e-12)))[changed]
    parts = [np.split(each.astype("f"), cut) for each in (weights, hessian, information, prior)]
    model = posterior.model.with_weights(dict(zip(SIDES, parts[0], strict=True)))
    gaussians = {side: Gaussian(*(part[j] for part in parts[1:])) for j, side in enumerate(SIDES)}
    return replace(posterior, model=model).with_gaussians(gaussians)
