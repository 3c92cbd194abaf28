"""The policy under evaluation, as probabilities of the log's items, a block of events at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from dualjax.base.errors import InputError, check_choice, check_fraction
from dualjax.data.arrays import HostMatrix, bad_rows
from dualjax.data.log import Log
from dualjax.serving.policy import Policy, score_blocks
from dualjax.serving.requests import aligned_contexts, as_ids, match_names

TargetSource: TypeAlias = Policy | str | ArrayLike | pd.DataFrame | sparse.sparray


class Target(NamedTuple):
    """A row of `rows` lacks, of 1, the probability of items that are not in the log."""

    probability: np.ndarray  # [events] of the logged item
    rows: Callable[[np.ndarray], HostMatrix]  # events -> [events, items]
    by_context: bool  # whether events of one context have one row


def as_target(log: Log, policy: TargetSource, epsilon: float = 0.0) -> Target:
    check_fraction("epsilon", epsilon)
    if isinstance(policy, Policy):
        return _served(log, *choices(log, policy), epsilon)
    if epsilon:
        raise InputError("epsilon is for a learnt policy; other policies bring their probabilities")
    if isinstance(policy, str):
        check_choice("policy", policy, ["uniform"])
        n_contexts = log.contexts.shape[0]
        n_open = np.full(n_contexts, log.n_items) if log.allowed is None else log.allowed.sum(1)
        return _served(log, np.full(n_contexts, -1), n_open, np.ones(log.n_items, bool), 1.0)
    return _tabled(log, policy)


def choices(log: Log, policy: Policy) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Per context, the best item's index in the log (or -1), and how many items the policy may
    show; and for each of the log's items, whether the policy knows it."""
    matching = match_names(as_ids(log.items), as_ids(policy.items))
    if not matching.nnz:
        raise InputError(
            f"the policy knows none of the log's items: it has {as_ids(policy.items[:3])}, "
            f"and the log {as_ids(log.items[:3])}"
        )
    place = np.full(policy.n_items, -1, np.int32)
    place[matching.tocoo().col] = matching.tocoo().row
    contexts = aligned_contexts(log, policy.schema, policy.encoder.decay)
    best, n_open = np.full(contexts.shape[0], -1), np.full(contexts.shape[0], policy.n_items)
    served: slice | np.ndarray = slice(None)
    allowed = None
    if log.allowed is not None:
        allowed = log.allowed @ matching
        n_open = np.diff(allowed.indptr)
        if not n_open.all():
            served = np.flatnonzero(n_open)
            contexts, allowed = contexts[served], allowed[served]
    best[served] = place[
        np.concatenate([s.argmax(1) for s in score_blocks(policy, contexts, allowed)])
    ]
    return best, n_open, matching.sum(axis=1) > 0


def _served(
    log: Log, best: np.ndarray, n_open: np.ndarray, known: np.ndarray, epsilon: float
) -> Target:
    """The best item or, with probability `epsilon`, any open one."""
    each = epsilon / np.maximum(n_open, 1)

    def rows(events: np.ndarray) -> HostMatrix:
        context = log.context[events]
        has = np.flatnonzero(best[context] >= 0)
        mass, shape = np.full(len(has), 1.0 - epsilon), (len(events), log.n_items)
        greedy = sparse.csr_array((mass, (has, best[context[has]])), shape=shape)
        if not epsilon:
            return greedy
        if log.allowed is not None:
            return greedy + (log.allowed[context] * known[None] * each[context, None]).tocsr()
        block = each[context, None] * known
        block[has, best[context[has]]] += mass
        return block

    is_best = best[log.context] == log.action
    return Target((1 - epsilon) * is_best + each[log.context] * known[log.action], rows, True)


def _tabled(log: Log, table: Any) -> Target:
    if isinstance(table, pd.DataFrame):
        table = _by_item(table, log)
    try:
        table = (
            sparse.csr_array(table, dtype=float) if sparse.issparse(table) else np.asarray(table)
        )
        if table.dtype.kind not in "fiub":
            table = table.astype(float)
    except (TypeError, ValueError):
        raise InputError('policy must be a Policy, "uniform" or a table of probabilities') from None
    shape = (len(log), log.n_items)
    if table.shape == shape[1:]:
        table = np.broadcast_to(table, shape)
    if table.shape[:2] != shape or table.ndim > 3:
        raise InputError(
            f"the table of probabilities has shape {table.shape}, but events x items is {shape}; "
            "n_items= tells the reader of items that were never shown"
        )
    if table.ndim == 3:
        slots = 1 if log.position is None else log.position.max() + 1
        if table.shape[2] < slots or (log.position is None and table.shape[2] > 1):
            raise InputError(f"the table has {table.shape[2]} positions, and the log {slots}")
        table = table[np.arange(len(log)), :, 0 if log.position is None else log.position]
    total = table.sum(axis=1, dtype=float)
    if (bad := bad_rows(table, lambda p: p >= 0) | ~(np.abs(total - 1) <= 0.01)).any():
        raise InputError(
            f"the table of probabilities, row {bad.argmax()}: a value is negative or NaN, "
            f"or the sum ({total[bad.argmax()]:.4g}) is not 1"
        )

    def rows(events: np.ndarray) -> HostMatrix:
        block = table[events] * (1 / total[events, None])  # rounding is not missing support
        return block.tocsr() if sparse.issparse(block) else block

    return Target(table[np.arange(len(log)), log.action].astype(float), rows, False)


def _by_item(frame: pd.DataFrame, log: Log) -> pd.DataFrame:
    """Columns named after the items may come in any order."""
    names, ids = [str(name) for name in frame.columns], as_ids(log.items)
    if sorted(names) == sorted(ids):
        return frame.set_axis(names, axis=1)[ids]
    if isinstance(frame.columns, pd.RangeIndex):
        return frame
    odd = sorted(set(names) ^ set(ids))[:3]
    raise InputError(f"the table needs one column for each of the log's items; it differs in {odd}")
