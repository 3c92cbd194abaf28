"""Features that were not known before the recommendation: outcomes, and facts about the item."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, special

from dualjax.checks.findings import FALSE_ALARMS
from dualjax.checks.propensities import excess
from dualjax.checks.sample import Sample
from dualjax.ope.result import Finding

NEARLY_ALL = 0.98
EXPLAINED = 0.9  # of a column's variance, from which it counts as a fact about the item
IMBALANCE = 1.1  # the least excess among a feature's events that counts
_NOT_USED = "it is not used; ignore= says so, or trust= if it is known before the item is chosen"
_ASKED_FOR = "leave it out of the features, or name it in trust= if it is known beforehand"
_UNCLEAR = "comes after the item was chosen, or the propensities leave out that the logger read it"
_EITHER_REMEDY = "use ignore= in the first case, and estimate_propensity=True in the second"


class Subsets(NamedTuple):
    """Sets of rows that one feature picks out."""

    rows: sparse.csr_array  # [rows, subsets] 1 where a row belongs
    feature: np.ndarray  # [subsets] its name
    is_value: np.ndarray  # [subsets] whether it is one value, and not a range


class Suspects(NamedTuple):
    """Features by name, each with the evidence."""

    outcomes: dict[str, str]  # they give the reward away, whatever the item
    facts: dict[str, str]  # the shown item all but fixes them
    subsets: Subsets | None


def suspects(sample: Sample) -> Suspects:
    if sample.log.schema.kind == "views":  # the reader itself counted only the earlier ones
        return Suspects({}, {}, None)
    subsets = _feature_subsets(sample)
    outcomes = {}
    if 0 < sample.rewarded.mean() < 1:
        outcomes = _outcomes(sample, subsets) | _pair_outcomes(sample) | _late_histories(sample)
    facts = _item_facts(sample)
    if sample.log.position is not None:  # a slot is chosen first, even if one item always fills it
        facts.pop("position", None)
    return Suspects(outcomes, facts, subsets)


def leak_findings(sample: Sample, found: Suspects, has_propensities: bool) -> list[Finding]:
    """Sound propensities confirm the facts about items, and show subtler ones."""
    outcomes, facts, subsets = found
    findings = []
    if has_propensities and subsets is not None:
        unbalanced = _imbalances(sample, subsets)
        # A page's category also fixes what is shown on it, but then the propensities agree.
        facts = {name: evidence for name, evidence in facts.items() if name in unbalanced}
        for name in [name for name in unbalanced if name not in outcomes | facts][:3]:
            evidence = f"{name!r} {_UNCLEAR}: {unbalanced[name]}"
            findings.append(Finding("item feature", name, evidence, _EITHER_REMEDY, blocks=True))
    kinds = (
        ("outcome", "is an outcome", outcomes),
        ("item feature", "follows from the shown item", facts),
    )
    for check, what, named in kinds:
        for name, evidence in named.items():
            remedy = _NOT_USED if name in sample.log.declared.guessed else _ASKED_FOR
            findings.append(Finding(check, name, f"{name!r} {what}: {evidence}", remedy))
    return findings


def _outcomes(sample: Sample, subsets: Subsets) -> dict[str, str]:
    return _separating(sample) | _telling_values(sample, subsets)


def _pair_outcomes(sample: Sample) -> dict[str, str]:
    """Among the candidates' features, as when a later outcome was joined onto the shown ones."""
    log = sample.log
    if log.pair is None or log.catalogue is None:
        return {}
    values, schema = log.catalogue.pairs
    shown = values[log.pair[log.context, log.action] - 1]
    sample = sample.with_log(contexts=shown, context=np.arange(len(log)), schema=schema)
    return _outcomes(sample, _feature_subsets(sample))


def _late_histories(sample: Sample) -> dict[str, str]:
    """One that was taken after the event holds the item that was clicked in it."""
    log, rewarded, found = sample.log, sample.rewarded, {}
    for name in log.schema.named("history"):
        levels = pd.Index(log.schema.categorical[name])
        level = levels.get_indexer(log.items.astype(str))[log.action]
        holds = (log.contexts[log.context, log.schema.starts[name] + level] != 0) & (level >= 0)
        share = holds[rewarded].mean()
        if rewarded.sum() >= 10 and share >= 0.9 and holds[~rewarded].mean() < 0.5:
            found[name] = f"it holds the shown item in {share:.0%} of the events with a reward"
    return found


def _feature_subsets(sample: Sample) -> Subsets:
    """Each level or word; and of a number its usual value, its gaps and its four quarters."""
    log, (n_rows, n_numbers) = sample.log, sample.numbers.shape
    names = np.array([name for name, _ in log.schema.columns], object)
    bins = np.empty((n_rows, n_numbers), np.int32)
    for j, values in enumerate(sample.numbers.T):
        bins[:, j] = 6 * j + _bins(values, sample.rewarded)
    bounds = np.arange(n_rows + 1) * n_numbers
    binned = sparse.csr_array((np.ones(bins.size), bins.ravel(), bounds), (n_rows, 6 * n_numbers))
    levels = sparse.csr_array(log.contexts[:, n_numbers:][log.context] != 0)
    return Subsets(
        sparse.hstack([binned, levels], format="csr", dtype=float),
        np.append(names[:n_numbers].repeat(6), names[n_numbers:]),
        np.append(np.tile(np.arange(6) >= 4, n_numbers), np.ones(levels.shape[1], bool)),
    )


def _item_facts(sample: Sample) -> dict[str, str]:
    """The features whose value the shown item all but fixes, each with the evidence."""
    log = sample.log
    shown = np.bincount(log.action, minlength=log.n_items)
    if (spare := len(log) - np.count_nonzero(shown)) < 10:
        return {}
    x = log.contexts[log.context].astype(float)
    if sparse.issparse(x):
        x.data = np.nan_to_num(x.data)
    else:
        x = np.nan_to_num(x, copy=False)
    by_item, squares = sample.by_item(np.ones(len(log))).T @ x, (x * x).sum(axis=0)
    within = squares - (by_item * by_item).T @ (1 / np.maximum(shown, 1))
    total = squares - x.sum(axis=0) ** 2 / len(log)
    names = [name for name, _ in log.schema.columns]
    sums = pd.DataFrame({"within": within, "total": total, "all": squares}).groupby(names).sum()
    sums = sums[sums["total"] > 1e-10 * sums["all"]]
    explained = 1 - (sums["within"] / spare) / (sums["total"] / (len(log) - 1))
    return {
        str(name): f"the item explains {min(share, 1):.0%} of its variance"
        for name, share in explained[explained >= EXPLAINED].items()
    }


def _imbalances(sample: Sample, subsets: Subsets) -> dict[str, str]:
    """The features that tell more of the shown item than the propensities allow."""
    ratio, item = excess(sample, subsets.rows, IMBALANCE)
    found = {}
    for j in np.flatnonzero(ratio)[np.argsort(ratio[ratio > 0])]:
        what = "its items are" if item[j] < 0 else f"item {str(sample.log.items[item[j]])!r} is"
        found[subsets.feature[j]] = (
            f"at some of its values {what} shown {ratio[j]:.2g} times as often as the "
            "propensities say"
        )
    return found


def _bins(values: np.ndarray, rewarded: np.ndarray) -> np.ndarray:
    """0 to 3 by size, 4 for the most common value where nothing happened, and 5 for a gap."""
    plain = values[~rewarded] if not rewarded.all() else values
    distinct, counts = np.unique(plain[:: 1 + len(plain) // 2000], return_counts=True)
    is_usual, is_gap = values == distinct[counts.argmax()], np.isnan(values)
    rest = values[~(is_usual | is_gap)]
    ordered = np.sort(rest[:: 1 + len(rest) // 2000])
    edges = ordered[np.arange(1, 4) * len(ordered) // 4] if len(rest) else ordered
    return np.select([is_gap, is_usual], [5, 4], sum(values >= edge for edge in edges))


def _telling_values(sample: Sample, subsets: Subsets) -> dict[str, str]:
    """A value, or all values but one, that nearly always comes with a reward; or a rare one that
    every reward comes with."""
    rewarded, rows, count = sample.rewarded, subsets.rows, sample.log.count
    columns = np.column_stack([count * rewarded, count, sample.trials * rewarded])
    totals, inside = columns.sum(axis=0), rows.T @ columns
    rate, found = totals[2] / sample.trials.sum(), {}
    for is_inside, sums in ((False, totals - inside), (True, inside)):
        hits, size, n_hits = sums.T
        is_sure = (hits >= NEARLY_ALL * size) & (totals[0] - hits < 0.8 * (totals[1] - size))
        is_needed = (hits >= 0.999 * totals[0]) & (size <= totals[1] / 3)
        for j in np.flatnonzero(subsets.is_value & (n_hits >= 3) & (is_sure | is_needed))[:1000]:
            members = (rows[:, [j]].toarray()[:, 0] > 0) == is_inside
            chance = rate if is_sure[j] else size[j] / totals[1]
            n_misses = sample.trials @ (members & ~rewarded if is_sure[j] else ~members & rewarded)
            n_sure = _beyond_one_item(sample, members & rewarded)
            p_value = special.bdtrc(n_sure - 1, n_sure + int(n_misses), chance)
            if p_value < FALSE_ALARMS / len(size):
                found[subsets.feature[j]] = (
                    f"it picks out {size[j] / totals[1]:.2%} of the events; "
                    f"{hits[j] / size[j]:.0%} of those have a reward, and they hold "
                    f"{hits[j] / totals[0]:.0%} of all rewards"
                )
    return found


def _separating(sample: Sample) -> dict[str, str]:
    """A number that lies, for most rewards, beyond nearly all of its values without one."""
    rewarded, found = sample.rewarded, {}
    plain = sample.numbers[np.flatnonzero(~rewarded)[:: 1 + len(rewarded) // 10_000]]
    if len(plain) < 100 or _beyond_one_item(sample, rewarded) < 10:
        return {}
    low, high = np.quantile(np.nan_to_num(plain), [1 - NEARLY_ALL, NEARLY_ALL], axis=0)
    others = sample.numbers[rewarded]
    share = np.maximum((others < low).mean(axis=0), (others > high).mean(axis=0))
    for j in np.flatnonzero(share >= 0.85):
        found[sample.log.schema.numeric[j]] = (
            f"for {share[j]:.0%} of the rewards it lies beyond {NEARLY_ALL:.0%} of its other values"
        )
    return found


def _beyond_one_item(sample: Sample, rows: np.ndarray) -> int:
    """The separate events among the rows, without the commonest item's: a feature that promises
    a click on one item is only a good feature."""
    log = sample.log
    by_item = np.bincount(log.action[rows], sample.trials[rows], log.n_items)
    others = rows & (log.action != by_item.argmax())
    return int(sample.trials @ others if log.user is None else len(np.unique(log.user[others])))
