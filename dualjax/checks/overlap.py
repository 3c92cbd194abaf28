"""Which of a log's rows did a policy learn from?

Equal rows prove nothing where rows take few values. What does is more matches than a random
logger would give, a long run of equal rows, or counts that agree better than chance allows.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from dualjax.checks.findings import FALSE_ALARMS
from dualjax.data.hours import known_rows
from dualjax.data.log import Log
from dualjax.data.schema import Schema
from dualjax.data.sketch import (
    OUTCOME,
    OUTCOME_BITS,
    RUN_DOUBLINGS,
    Sketch,
    digest,
    event_hashes,
    run_hashes,
)
from dualjax.ope.result import Finding


class Overlap(NamedTuple):
    shared: np.ndarray  # [events] whether the row is known to be one of the training log's
    is_complete: bool  # whether the others are known not to be


def overlap_with(log: Log, seen: Sketch | None, schema: Schema, trained_on: str) -> Overlap | None:
    """The rows that a policy with these fields was learnt from."""
    if "overlap" in log.declared.trusted:
        return None
    if seen is None:  # a version-1 file knows only the whole log
        is_same = trained_on == log.fingerprint
        return Overlap(np.ones(len(log), bool), True) if is_same else None
    shared, is_later = known_rows(log, seen, schema)
    if not shared.any():
        return _by_hashes(log, seen, schema)
    unsure = np.flatnonzero(~shared & ~is_later)
    if not len(unsure) or (rest := _by_hashes(log.select(unsure), seen, schema)) is None:
        return Overlap(shared, True)
    shared[unsure] = rest.shared
    return Overlap(shared, rest.is_complete)


def _by_hashes(log: Log, seen: Sketch, schema: Schema) -> Overlap | None:
    hashes = event_hashes(log, schema)
    if digest(hashes) in seen.digests:
        return Overlap(np.ones(len(log), bool), True)
    if len(seen.runs) and (rows := _shared_runs(hashes, seen.runs)).any():
        return Overlap(rows, False)  # its file's key was missing, so the rows' hashes are too
    recent, earlier = find_overlap(log, hashes, seen), Sketch(seen.earlier, seen.n_earlier)
    old = find_overlap(log, hashes, earlier) if len(seen.earlier) else None
    if recent is None or old is None:
        return recent or old
    return Overlap(recent.shared | old.shared, recent.is_complete and old.is_complete)


def find_overlap(log: Log, hashes: np.ndarray, seen: Sketch) -> Overlap | None:
    """`hashes` are the log's. None if there is no sign of an overlap."""
    matched = _matched(hashes, seen.hashes)
    n_known = _known_outcomes(hashes, pd.unique(seen.hashes))
    is_unlikely = _matches_too_often(log, pd.Index(hashes).isin(seen.hashes), n_known)
    is_nested = matched.sum() >= 0.99 * min(len(log), len(seen.hashes))
    if (matched.all() and len(log) == seen.n_events) or (is_unlikely and is_nested):
        return Overlap(matched, seen.is_whole)
    outcomes, their_outcomes = hashes & OUTCOME, seen.hashes & OUTCOME
    if (runs := _shared_runs(hashes, run_hashes(seen.hashes)[1])).any():
        is_unique = matched.sum() >= 0.95 * np.count_nonzero(n_known)
        return Overlap(runs | (matched & is_unique), seen.is_whole)
    if is_nested and seen.is_whole and _too_alike(log, hashes, seen.hashes):
        return Overlap(matched, True)
    if is_unlikely:  # if the matches are scattered, other rows may differ only in their last digits
        is_one_block = np.ptp(np.flatnonzero(matched)) < 1.01 * matched.sum()
        return Overlap(matched, bool(seen.is_whole and is_one_block))
    is_as_long = seen.is_whole and 0.8 < len(log) / seen.n_events < 1.25
    is_copy = is_as_long and _too_alike(log, outcomes, their_outcomes)
    return Overlap(matched, False) if is_copy else None


def overlap_finding(found: Overlap, is_left_out: bool) -> Finding:
    n_shared, n_rows = int(found.shared.sum()), len(found.shared)
    amount = f"{n_shared:,} of its {n_rows:,} rows are in the training log"
    if is_left_out:
        evidence = f"the policy was trained on a part of this log: {amount}"
        return Finding("overlap", None, evidence, "they are left out")
    if not found.is_complete:
        amount = "some of its rows are in the training log, and not all of those can be told apart"
    evidence = f"the policy was trained on this log, so its estimates are too high: {amount}"
    return Finding("overlap", None, evidence, "evaluate on another log, or use tune", blocks=True)


def _matched(hashes: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """[events] each training row accounts for one equal row at most."""
    trained = pd.Series(seen).value_counts()
    cell = trained.index.get_indexer(hashes)
    rows, matched = np.flatnonzero(cell >= 0), np.zeros(len(hashes), bool)
    turn = pd.Series(cell[rows]).groupby(cell[rows]).cumcount().to_numpy()
    matched[rows[turn < trained.to_numpy()[cell[rows]]]] = True
    return matched


def _known_outcomes(hashes: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """[events] how many different rows the training log has with this context."""
    per_context = pd.Series(trained >> OUTCOME_BITS).value_counts()
    return np.append(per_context, 0)[per_context.index.get_indexer(hashes >> OUTCOME_BITS)]


def _matches_too_often(log: Log, is_found: np.ndarray, n_known: np.ndarray) -> bool:
    """In a new log, a match divided by its propensity averages at most `n_known`."""
    rows = np.flatnonzero((n_known > 0) & (n_known <= 4))
    if log.propensity is None:
        p = (np.bincount(log.action) / len(log))[log.action[rows]]
    else:
        p = log.propensity[rows]
    surplus = is_found[rows] / p / n_known[rows] - 1
    # One match at a tiny propensity must not drown the others; capping it only lowers the mean.
    surplus = np.minimum(surplus, 4 * np.median(1 / p)) if len(rows) else surplus
    z = surplus.sum() / (np.linalg.norm(surplus) + 1e-12)
    return bool(z > -special.ndtri(FALSE_ALARMS))


def _shared_runs(hashes: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """[events] whether the row is in a long run that both logs have, and each only once."""
    starts, ours = run_hashes(hashes)
    once = pd.Series(theirs).drop_duplicates(keep=False)
    found = pd.Series(ours)[lambda run: run.isin(once)].drop_duplicates(keep=False).index.to_numpy()
    edges = np.zeros(len(hashes) + 1, np.int32)
    edges[starts[found]] += 1
    edges[starts[found + 2**RUN_DOUBLINGS]] -= 1
    return np.cumsum(edges[:-1]) > 0


def _too_alike(log: Log, hashes: np.ndarray, seen: np.ndarray) -> bool:
    """Whether the rarer rewards' counts are closer to the training log's than new ones would be."""
    tested = pd.Series(hashes[log.reward != np.median(log.reward)]).value_counts()
    theirs = pd.Series(seen).value_counts().reindex(tested.index, fill_value=0).to_numpy()
    both = tested.to_numpy() + theirs
    if len(both) < 3 or not theirs.any() or both.mean() < 4:
        return False
    share = theirs.sum() / both.sum()
    # Whole counts can be equal by chance, so each is taken to be off by a quarter at least.
    distance = np.sum(((theirs - share * both) ** 2 + 1 / 16) / (both * share * (1 - share)))
    return bool(special.chdtr(len(both) - 1, distance) < FALSE_ALARMS)
