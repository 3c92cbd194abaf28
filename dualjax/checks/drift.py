"""Does the logger change in the course of the log?"""

from collections.abc import Iterator

import numpy as np
from scipy import special

from dualjax.checks.findings import FALSE_ALARMS
from dualjax.checks.sample import Sample
from dualjax.data.columns import column_values
from dualjax.data.log import Log
from dualjax.ope.result import Finding

N_BLOCKS = 40
LATEST = 10  # the latest period is one of so many
MIN_DRIFT_EVENTS = 5 * N_BLOCKS


def is_in_time_order(sample: Sample) -> bool:
    """Without a time, the rows' order stands for it, unless they were sorted by something else."""
    log = sample.log
    if log.time is not None:
        return bool(log.time.min() < log.time.max())
    names = [name for name in log.schema.categorical if name not in log.schema.forms]
    levels = [column_values(log, name).codes for name in names[:20]]  # type: ignore[union-attr]
    is_merged = sample.is_counted and log.count.max() > 1
    return not is_merged and not any(map(_is_sorted, [log.action, sample.rewarded, *levels]))


def in_time_order(log: Log) -> np.ndarray:
    """The rows, earliest first."""
    return np.arange(len(log)) if log.time is None else np.argsort(log.time, kind="stable")


def check_drift(sample: Sample) -> list[Finding]:
    log, rows = sample.log, in_time_order(sample.log)
    if log.user is not None:  # a user's run of events says as little of the time as one event
        rows = rows[np.diff(log.user[rows], prepend=-1) != 0]
    if len(rows) < MIN_DRIFT_EVENTS:
        return []
    tests = []
    for what, values in _logger_statistics(log):
        means = block_means(values[rows], log.count[rows])
        first, last = (part.mean() for part in np.split(means, LATEST)[:: LATEST - 1])
        if abs(last - first) > 0.05 * max(abs(first), abs(last)):
            p_value = 2 * min(decline_p_value(means), decline_p_value(-means))
            tests.append((p_value, what, first, last))
    if not tests or (clearest := min(tests))[0] > FALSE_ALARMS / 10:
        return []
    _, what, first, last = clearest
    column = None if log.time is None else log.declared.time_column
    order = "the rows' order" if column is None else repr(column)
    evidence = f"the logger drifts: by {order}, {what} goes from {first:.3g} to {last:.3g}"
    remedy = "a verdict must also hold in the latest tenth of the log; time= names another order"
    return [Finding("drift", column, evidence, remedy)]


def block_means(values: np.ndarray, count: np.ndarray) -> np.ndarray:
    starts = np.arange(N_BLOCKS) * len(values) // N_BLOCKS
    sizes = np.add.reduceat(count, starts)
    return np.add.reduceat(values * count, starts) / np.maximum(sizes, 1e-300)


def decline_p_value(means: np.ndarray) -> float:
    """The p-value of a fall, steady or at the very end. The blocks' own scatter is the yardstick,
    so events that are alike within a block raise no alarm."""
    if np.ptp(means) <= 1e-9 * np.abs(means).max():
        return 1.0
    steady = np.arange(N_BLOCKS, dtype=float)
    shapes = steady, 1.0 * (steady >= N_BLOCKS - N_BLOCKS // LATEST)
    correlation, shape = min(np.corrcoef(s, means)[0, 1] for s in shapes), N_BLOCKS / 2 - 1
    return 2 * special.betainc(shape, shape, (1 + correlation) / 2)  # Pearson's test, of two shapes


def _logger_statistics(log: Log) -> Iterator[tuple[str, np.ndarray]]:
    """Per-event figures whose means stay put while the logger does."""
    if log.propensity is not None:
        yield "the mean propensity", log.propensity
    shown = np.bincount(log.action)
    for item in np.argsort(-shown)[:8]:
        if shown[item] >= 10 * N_BLOCKS or shown[item] >= len(log) / 10:
            yield f"the share of item {str(log.items[item])!r}", 1.0 * (log.action == item)
    if len(shown) > 8:
        rate = np.bincount(log.action, log.reward) / np.maximum(shown, 1)
        yield "the usual reward of the items that it shows", rate[log.action]


def _is_sorted(codes: np.ndarray) -> bool:
    """Whether equal values stand together far more than in a shuffled log."""
    if len(codes) < 2:
        return False
    shares = np.unique(codes, return_counts=True)[1] / len(codes)
    return bool(np.mean(codes[1:] != codes[:-1]) < 0.05 * (1 - shares @ shares))
