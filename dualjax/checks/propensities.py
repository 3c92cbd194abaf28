"""Can the propensities be right?

Among any events that are picked out before the recommendation, an item's events, each divided by
its propensity, add up to the number of events on average; or to less, where the logger could not
always show it. More is impossible. The same test finds features that come after the choice.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from dualjax.checks.findings import FALSE_ALARMS
from dualjax.checks.sample import Sample
from dualjax.data.log import Log
from dualjax.ope.feedback import Values
from dualjax.ope.result import Finding
from dualjax.ope.support import Side
from dualjax.ope.verdict import MIN_ESS

ROUNDING = 1.05  # an excess up to this does no harm, and may come from rounded propensities
_MEND = (
    "log the probability with which the shown item was really drawn, name the right column with "
    "propensity=, or use estimate_propensity=True"
)


class Excess(NamedTuple):
    """How much more often something is shown than its propensities allow, beyond chance."""

    ratio: np.ndarray  # [subsets] 0 where there is none
    item: np.ndarray  # [subsets] the item, or -1 for all of them together


def check_propensities(sample: Sample) -> list[Finding]:
    log = sample.log
    if log.propensity is None:
        return []
    (ratio,), (item,) = excess(sample, sparse.csr_array(np.ones((len(log), 1))), ROUNDING)
    if ratio and item < 0:
        evidence = f"the uniform policy's mean weight is {ratio:.3g}, and cannot be above 1"
    elif ratio:
        evidence = f"item {str(log.items[item])!r} is shown {ratio:.3g} times as often as they say"
    elif (share := _share_unlike_distributions(log)) > 0.01:
        evidence = f"{share:.0%} of them differ from the logger's whole distributions"
    else:
        return _too_large(log)
    evidence = f"the propensities cannot be right: {evidence}"
    return [Finding("propensities", "propensity", evidence, _MEND, blocks=True)]


def check_mean_weight(side: Side) -> list[Finding]:
    """A policy's weights average at most 1, unless it knew what was going to be shown."""
    if side.found.mean_weight <= ROUNDING:
        return []
    mean = side.events.draws.estimate(Values(side.feedback.weight), 1 - FALSE_ALARMS)
    if not mean.low > 1 or side.found.ess < MIN_ESS:
        return []
    evidence = (
        f"the policy's mean weight is {mean.value:.3g}, and cannot be above 1: the propensities "
        "cannot be right, or the policy knows something that followed from the shown item"
    )
    return [Finding("propensities", "propensity", evidence, _MEND, blocks=True)]


def excess(sample: Sample, subsets: sparse.csr_array, tolerance: float) -> Excess:
    """`subsets` is [rows, subsets], 1 where a row belongs."""
    log, n_subsets = sample.log, subsets.shape[1]
    assert log.propensity is not None
    count, inverse = log.count, 1 / log.propensity
    noise = count if sample.is_counted else count**2  # how a row's variance counts
    # [subsets, items] sums, which share one pattern of entries since no term is 0.
    trials, mass, linear, square = (
        _sums(sample, subsets, values + 1e-200)
        for values in (sample.trials, count * inverse, noise * inverse, noise * inverse**2)
    )
    size, size_noise = subsets.T @ count, subsets.T @ noise
    subset, item = np.repeat(np.arange(n_subsets), np.diff(mass.indptr)), mass.indices
    # All items together. One that was shown only once is there by chance, and is not added up.
    n_shown, repeats = np.maximum(np.diff(mass.indptr), 1), trials.data > 1.5
    together = [
        np.bincount(subset, table.data * repeats, n_subsets) / n_shown**power
        for table, power in ((mass, 1), (linear, 1), (square, 2))
    ]
    sums = [np.append(a, b.data) for a, b in zip(together, (mass, linear, square), strict=True)]
    subset, item = np.append(np.arange(n_subsets), subset), np.append(np.full(n_subsets, -1), item)
    squares = sums[2] - 2 * sums[1] + size_noise[subset]
    squares[:n_subsets] += size_noise  # an item may be missing from a subset by chance
    z = (sums[0] - size[subset]) / np.sqrt(np.maximum(squares, 1e-12))
    ratio = sums[0] / np.maximum(size[subset], 1e-12)
    limit = np.where(item < 0, tolerance, 2 * tolerance - 1)
    critical = -special.ndtri(FALSE_ALARMS / max(len(z), 1))
    if len(failed := np.flatnonzero((z > critical) & (ratio > limit))):
        failed = failed[z[failed] > critical * _design_effect(sample) ** 0.5]
    found = Excess(np.zeros(n_subsets), np.full(n_subsets, -1))
    for cell in failed[np.argsort(z[failed])][-10_000:]:  # the clearest is written last
        found.ratio[subset[cell]], found.item[subset[cell]] = ratio[cell], item[cell]
    return found


def depends_on_item_alone(log: Log) -> bool:
    """Whether each item has one propensity, whatever the context."""
    assert log.propensity is not None
    return np.allclose(_per_item(log)[log.action], log.propensity, rtol=1e-3, atol=0)


def _sums(sample: Sample, subsets: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
    table = sparse.csr_array(subsets.T @ sample.by_item(values))
    table.sort_indices()
    return table


def _design_effect(sample: Sample) -> float:
    """How much the test's variance grows where a user is shown the same item again and again."""
    log = sample.log
    if log.user is None or log.propensity is None:
        return 1.0
    user, rows = np.unique(log.user, return_inverse=True)[1], np.arange(len(log))
    weights, size = sample.by_item(1 / log.propensity), np.bincount(user)
    by_user, mean = sparse.csr_array((np.ones(len(log)), (user, rows))) @ weights, weights.mean(0)
    users = by_user.power(2).sum() - 2 * size @ (by_user @ mean) + (size @ size) * (mean @ mean)
    events = weights.power(2).sum() - len(log) * (mean @ mean)
    return max(1.0, float(users / events)) if events > 1e-9 else 1.0


def _share_unlike_distributions(log: Log) -> float:
    if log.logging is None or log.propensity is None:
        return 0.0
    stated = log.logging[log.context, log.action]
    return float(np.mean(~np.isclose(stated, log.propensity, rtol=ROUNDING - 1, atol=1e-3)))


def _too_large(log: Log) -> list[Finding]:
    """Missing support explains this too, and the verdict allows for that already."""
    if log.allowed is not None or log.logging is not None or not depends_on_item_alone(log):
        return []
    each = _per_item(log)
    if log.position is not None and log.propensity is not None and log.propensity.min() < 1:
        each = each[each < 1]  # a pinned item has a slot to itself
    if (total := each.sum()) <= 2 * ROUNDING - 1:
        return []
    evidence = (
        f"the items' propensities add up to {total:.3g}: they cannot be right, unless the logger "
        "chose among only some of the items each time"
    )
    return [Finding("propensities", "propensity", evidence, "list those in allowed=, or mend them")]


def _per_item(log: Log) -> np.ndarray:
    table = np.zeros(log.n_items)
    table[log.action] = log.propensity
    return table
