"""What an update checks before it learns: is this a day that the policy could have expected?"""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse, special

from dualjax.base.errors import InputError, check_choice
from dualjax.checks.drift import in_time_order
from dualjax.data.catalogue import FeatureTable
from dualjax.data.encoder import Encoder, catalogue_of
from dualjax.data.field_map import FieldMap
from dualjax.data.hours import has_clock
from dualjax.data.log import Log
from dualjax.data.pages import page_times
from dualjax.data.ranges import Ranges, learn_ranges, sampled, tamed
from dualjax.data.sketch import Sketch
from dualjax.data.times import as_text
from dualjax.models.terms import Slopes
from dualjax.solve.likelihood import Likelihood
from dualjax.solve.posterior import ItemGaussian, Posterior
from dualjax.solve.rows import Rows, unscaled

LEVEL, GAP = "level", "gap"
FACTOR, Z = 2.0, 3.0  # a day is refused if its rate is surely off by more than this factor
OWN_CHANGE, COMMON_CHANGE = 0.3, 0.5  # of an item's score and of all, from one log to the next
N_STRETCHES = 20
LEAST_LOSS = 30  # rewards that were due, from which a stretch or a group without any is broken
_ACCEPT = "; mend the log, or if the change is real, pass accept='{}'"


def with_checked_columns(encoder: Encoder, log: Log, accept: Collection[str]) -> Encoder:
    """With ranges that also hold this log's numbers."""
    numbers = [name for schema in encoder.schemas for name in schema.numeric]
    for name in accept:
        check_choice("accept=", name, [LEVEL, GAP, *numbers])
    tables, found = (FeatureTable(log.contexts, log.schema), *catalogue_of(log)[:2]), []
    for ranges, table in zip(encoder.ranges or _implied_ranges(encoder), tables, strict=False):
        columns = ranges.of_table(table)
        is_checked = ~np.isin(ranges.names, [*accept]) & (columns >= 0)
        if len(x := sampled(table.values, columns)):
            is_empty = (np.isnan(x).mean(axis=0) > ranges.gaps + 0.5) & (len(x) >= 50)
            is_broken = ranges.has_moved(x) | ranges.has_shrunk(x) | is_empty
            for j in np.flatnonzero(is_broken & is_checked):
                now = "empty" if is_empty[j] else f"about {np.nanmedian(x[:, j]):.6g}"
                raise InputError(
                    f"{ranges.names[j]!r} was mostly from {ranges.usual[0, j]:.6g} to "
                    f"{ranges.usual[1, j]:.6g}, and in the log it is {now}, as after a change of "
                    f"unit or a failed join{_ACCEPT.format(ranges.names[j])}"
                )
            ranges = ranges.reaching(x)
        # An accepted column loses its name here, so that none of its values count as wild.
        held = ranges._replace(names=tuple("" if n in accept else n for n in ranges.names))
        found.append(ranges.joined(learn_ranges(table._replace(values=tamed(table, held)[0]))))
    return replace(encoder, ranges=tuple(found))


def _implied_ranges(encoder: Encoder) -> Iterator[Ranges]:
    """Files before version 4 hold no ranges, but knots, or means and deviations."""
    sides = encoder.visitor, encoder.item, encoder.pair
    for side, schema in zip(sides, encoder.schemas, strict=True):
        if isinstance(side, FieldMap):
            columns, gaps = side.numeric, side.numeric[side.curves.gaps]
            values = side.curves.knots.T
        elif side is not None and side.shift is not None and schema.kind == "table":
            columns, gaps = np.flatnonzero(side.factor[: len(schema.numeric)]), side.gaps
            values = side.shift[columns] + np.linspace(-3, 3, 25)[:, None] / side.factor[columns]
        else:
            return
        names = tuple(schema.numeric[j] for j in columns)
        found = learn_ranges(FeatureTable(values, replace(schema, numeric=names, categorical={})))
        with_gaps = [] if gaps is None else [schema.columns[j][0] for j in gaps]
        yield found._replace(gaps=np.float32(0.5) * np.isin(found.names, with_gaps))


def check_gap(seen: Sketch | None, log: Log, accept: Collection[str]) -> None:
    """A policy cannot keep the events that were too young, so the next log must bring them."""
    if seen is None or not seen.awaited or GAP in accept or not has_clock(log):
        return
    if (start := page_times(log).min()) > seen.awaited + 1:
        raise InputError(
            f"the events from {as_text(seen.awaited)} on were too young last time, and the log "
            f"starts at {as_text(start)}; give those impressions and their outcomes again with the "
            f"new ones, or to go on without them, pass accept='{GAP}'"
        )


def levelled(
    encoder: Encoder, old: Posterior, log: Log, rows: Rows, accept: Collection[str]
) -> Posterior:
    """At the log's own level of rewards, where that differs clearly. Otherwise the items that were
    shown would answer for a good or a bad day, and the others would not."""
    fit, score, count = old.likelihood, rows.scores(unscaled(old.model)).astype(float), log.count
    seen = 1.0 if old.position_bias is None else old.position_bias.take(rows.position, mode="clip")
    expected = fit.reward(score) * seen
    if LEVEL not in accept:
        check_level(log, expected, fit, *_evidence(encoder, old, log))
    # An item may also change by itself, so the most shown one must not speak for all.
    curvature = count * (expected * (1 - expected) if fit.is_logistic else 1.0) / _share(log)
    trust = 1 / (1 + OWN_CHANGE**2 * np.bincount(log.action, curvature))[log.action]
    weight, precision = count * trust / _share(log), curvature @ trust
    slope = (log.reward - expected) @ weight / fit.reward_scale
    if abs(slope) <= Z * precision**0.5:
        return old
    shift = slope / precision
    if fit.is_logistic:
        shift, mean = 0.0, (log.reward @ weight + 0.5) / (weight.sum() + 1)
        for _ in range(8):
            rate = np.average(special.expit(score + shift) * seen, weights=weight)
            shift += np.diff(special.logit(np.clip([rate, mean], 1e-9, 1 - 1e-9)))[0]
    return _shifted(old, shift * precision / (precision + COMMON_CHANGE**-2))


def check_level(
    log: Log,
    expected: np.ndarray,
    fit: Likelihood,
    n_known: float,
    of_items: np.ndarray | float = np.inf,
    may_rise: bool = False,
) -> None:
    """Refuses a log whose rewards are far from those `expected` of each event, by a model that
    has seen about `n_known` rewards, and so many `of_items`."""
    count, unit = log.count, fit.reward_scale
    total, seen, n = expected @ count, log.reward @ count, count.sum()
    is_rate = fit.is_logistic or (fit.level > 0 and total > 0 and log.reward.min() >= 0)
    size = _share(log) * (1 if fit.is_logistic else unit / max(fit.level, 1e-9))  # of one reward
    of_items = np.broadcast_to(1 + of_items, log.n_items)  # the prior is worth about one
    if is_rate:
        # A day may show little but a few items, and then it is their rewards that count.
        share = np.bincount(log.action, expected * count, log.n_items) / total
        factor = FACTOR * np.exp(Z * max(1 / max(n_known, 1), share**2 @ (1 / of_items)) ** 0.5)
        low, high = total / factor, total * factor
        low, high = low - Z * np.sqrt(size * low), high + Z * np.sqrt(size * high)
    else:
        low, high = total + np.array([-1, 1]) * unit * (n + Z * np.sqrt(n * _share(log)))
    is_blank = not log.reward.any() and n > 100 and not is_rate
    is_off = seen < low or (seen > high and not may_rise) or is_blank
    parts = [("", np.ones(len(log), bool))] if is_off else []
    if is_rate and 0 < seen < total - Z / 2 * np.sqrt(size * total + total**2 / max(n_known, 1)):
        parts += _empty_parts(log, expected * count / size, seen / total, of_items)
    for where, rows in parts[:1]:
        real, due = (np.average(each[rows], weights=count[rows]) for each in (log.reward, expected))
        raise InputError(
            f"the log's mean reward is {real:.3g}{where}, where the policy expects {due:.3g}, as "
            f"after a failed join{_ACCEPT.format(LEVEL)}"
        )


def _empty_parts(
    log: Log, due: np.ndarray, ratio: float, of_items: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """A stretch of time, an item or a kind of visitor that lacks the rewards that were `due`."""
    won, order = log.reward != 0, in_time_order(log)
    stretch = np.empty(len(log), int)
    stretch[order] = np.arange(len(log)) * N_STRETCHES // len(log)
    n_won, n_due = (np.bincount(stretch, each, N_STRETCHES) for each in (won, due))
    is_empty = n_won <= 0.02 * n_due
    run = np.where(is_empty, np.cumsum(~is_empty) + 1, 0)[stretch]
    longest = np.bincount(run, due * (run > 0)).argmax()
    # Rows that are sorted by their reward leave the rest with far more than its due.
    is_sorted = ratio * due.sum() >= 1.5 * due[run == 0].sum()
    if longest and due[run == longest].sum() > LEAST_LOSS and not is_sorted:
        yield f" in {np.mean(run == longest):.0%} of its length", run == longest
    schema, least = log.schema, LEAST_LOSS * max(1, due.sum() / len(log) * 10)
    items = sparse.csr_array((np.ones(len(log)), (np.arange(len(log)), log.action)))
    levels = sparse.csr_array(log.contexts[:, len(schema.numeric) :])[log.context] != 0
    columns = schema.columns[len(schema.numeric) :]
    due = due / np.exp(Z / np.sqrt(of_items))[log.action]  # a little-known item may be a dud
    for members, names in ((items, [("item", item) for item in log.items]), (levels, columns)):
        for j in np.flatnonzero((1.0 * won @ members == 0) & (due @ members > 2 * least))[:1]:
            yield " for {} = {}".format(*names[j]), members[:, [j]].toarray()[:, 0] > 0


def _share(log: Log) -> float:
    """How many events a row's noise counts for. Only a weight that counts them adds none."""
    return 1.0 if log.declared.weight_kind == "count" else log.count @ log.count / log.count.sum()


def _evidence(encoder: Encoder, posterior: Posterior, log: Log) -> tuple[float, np.ndarray | float]:
    """About how many rewards stand behind its level, and behind that of each of the log's items."""
    gaussians = posterior.gaussians
    for gaussian in gaussians.values():
        if isinstance(gaussian, ItemGaussian):
            return float(gaussian.hessian[:, 0, 0].sum()), gaussian.hessian[:, 0, 0]
    n_known = float(gaussians["bias"].hessian) if "bias" in gaussians else np.inf
    if "item" not in gaussians:
        return n_known, np.inf
    columns = np.append(encoder.item.place[encoder.item_schema.width :], -1)  # -1 is for no id
    own = pd.Index(encoder.ids).get_indexer(log.items.astype(str))
    return n_known, np.append(gaussians["item"].hessian, 0)[columns[own]]


def _shifted(old: Posterior, shift: float) -> Posterior:
    if "bias" in old.gaussians:
        return old.moved({"bias": np.float32(shift)})
    name = next(name for name in old.weights if isinstance(old.model.terms[name], Slopes))
    term = old.model.terms[name]
    return old.with_terms(**{name: replace(term, bias=term.bias + np.float32(shift))})
