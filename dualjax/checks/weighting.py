"""Is a row's weight a count of events, a sampling weight, or a feature such as kilograms?"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from dualjax.checks.propensities import check_propensities
from dualjax.checks.sample import Sample
from dualjax.data.log import Log
from dualjax.data.merge import equal_rows, row_hashes
from dualjax.ope.result import Finding

SMALL_COUNT = 5  # the mean weight of an event, up to which named whole weights pass for counts
_SETTLE = "weight_kind='count' or weight_kind='sampling' settles it"


class Weighting(NamedTuple):
    kind: str  # count, sampling or feature
    rival: str | None = None  # another reading, under which a verdict must hold too
    evidence: str = ""  # where the user should hear of it


def read_weights(log: Log, sample: Sample) -> Weighting:
    weight, told = log.weight, log.declared
    if told.weight_kind is not None or weight is None or np.isin(weight, (0, 1)).all():
        return Weighting(told.weight_kind or "count")
    is_named, is_whole = told.weight_column not in told.guessed, not (weight % 1).any()
    if is_whole and _holds_rates(log):
        return Weighting("sampling", None, "counts events whose rewards were averaged")
    if is_whole and _rows_are_cells(log):
        return Weighting("count")
    if (usual := _by_outcome(sample)) and (usual[0] != usual[1] or not is_named):
        told_by = f"it is {usual[0]:g} without a reward and {usual[1]:g} with one"
        return Weighting("sampling", None, f"is a sampling weight: {told_by}")
    if is_named and is_whole and weight @ weight <= SMALL_COUNT * weight.sum():
        return Weighting("count", "sampling")
    no_count = "its rows are not the cells of a table" if is_whole else "it is not whole"
    if is_named or "sampl" in told.weight_column.lower():
        return Weighting("sampling", None, f"is no count of events, as {no_count}")
    if check_propensities(sample) and not check_propensities(sample.with_log(weight=None)):
        return Weighting("feature", None, "is no weight: the propensities fit only without it")
    caveat = "it may be a sampling weight, or a feature such as kilograms"
    return Weighting("sampling", "feature", f"is no count of events, as {no_count}; {caveat}")


def weight_findings(log: Log, found: Weighting) -> list[Finding]:
    if not found.evidence:
        return []
    done = "it is not used" if found.kind == "feature" else "each row is taken as one draw"
    done += ", and a verdict must also hold without the weights" * (found.rival == "feature")
    name, other = log.declared.weight_column, "or ignore= or features= if it is no weight"
    return [Finding("weight", name, f"{name!r} {found.evidence}", f"{done}; {_SETTLE}, {other}")]


def _holds_rates(log: Log) -> bool:
    """Whether rewards are clicks divided by the weights, which hides the clicks' variance."""
    is_part = (log.reward > 0) & (log.reward < 1)
    clicks = (log.reward * log.count)[is_part]
    slack = 0.01 + 5e-5 * log.count[is_part]  # rates are often rounded to 4 places
    return bool(is_part.mean() > 0.1 and (np.abs(clicks - clicks.round()) <= slack).all())


def _by_outcome(sample: Sample) -> tuple[float, float] | None:
    """The one weight of the rows without a reward and that of those with one, if there are such."""
    parts = [sample.log.count[sample.rewarded == has] for has in (False, True)]
    if len(sample.log) < 20 or not all(len(part) and not np.ptp(part) for part in parts):
        return None
    return parts[0][0], parts[1][0]


def _rows_are_cells(log: Log) -> bool:
    """Counting leaves no two rows equal, and spreads a context's events over items as the logger
    does. Other weights pile them on the one item that their row has."""
    time = None if log.time is None else pd.factorize(log.time)[0]
    keys = [row_hashes(log.contexts)[log.context], log.user, time, log.position]
    keys += [ids.codes for ids in log.ids.values()]
    context, count = equal_rows([key for key in keys if key is not None])[0], log.count
    p = log.propensity
    if p is None:
        p = np.maximum(np.bincount(log.action, count) / count.sum(), 1e-12)[log.action]
    cell = equal_rows([context, log.action])[0]
    if len(equal_rows([cell, log.reward, p])[1]) < 0.9 * len(log):
        return False
    # Pairs of events in one context that have the same item, beyond what the propensities explain.
    in_cell, in_context = np.bincount(cell, count), np.bincount(context, count)
    piled = (in_cell - 1) @ np.bincount(cell, count / p) - in_context @ (in_context - 1)
    return bool(piled <= 0.5 * (count * (count - 1)) @ (1 / p - 1))
