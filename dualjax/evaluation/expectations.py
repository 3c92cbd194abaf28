"""Sums over the target's items, for each event, without an events x items array."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from dualjax.bayes.reward_model import RewardModel
from dualjax.data.arrays import HostMatrix
from dualjax.data.encoder import items_recur
from dualjax.data.log import Log
from dualjax.data.names import lookup
from dualjax.evaluation.forbidden import never_repeated, with_forbidden
from dualjax.evaluation.targets import Target
from dualjax.serving.blocks import SCORES_PER_BLOCK

FEW_OFFERS = 5  # an item that is a candidate less often is unlikely to be shown by any logger


def expected_reward(log: Log, target: Target, model: RewardModel) -> np.ndarray:
    """[events] the model's value of the target. Items that the log lacks get the mean reward."""
    mean = log.mean_reward

    def block(events: np.ndarray) -> np.ndarray:
        rows = target.rows(events)
        return _predicted_value(log, model, events, rows) + _mass_outside(rows) * mean

    return _by_blocks(log, target, model.fold, block) * _is_filled(target)


def remainders(log: Log, target: Target, model: RewardModel, clips: Sequence[float]) -> np.ndarray:
    """[events, clips] what `cab` takes."""
    logging, mean = log.logging, log.mean_reward
    assert logging is not None

    def block(events: np.ndarray) -> np.ndarray:
        rows, logged = sparse.csr_array(target.rows(events)), logging[log.context[events]]
        cut = [
            _predicted_value(log, model, events, (rows - clip * logged).maximum(0))
            for clip in clips
        ]
        return np.column_stack(cut) + _mass_outside(rows)[:, None] * mean

    return _by_blocks(log, target, model.fold, block) * _is_filled(target)[:, None]


def unseen_mass(log: Log, target: Target, elsewhere: np.ndarray | None = None) -> np.ndarray:
    """[events] the target's probability of items that the logger could not show there.

    Without whole logging distributions, those are the items not allowed or never shown at all,
    and what the logger's rules seem to forbid. Other parts of the log show the ids `elsewhere`.
    """
    shown = (np.bincount(log.action, log.count, log.n_items) > 0).astype(float)
    if elsewhere is not None:
        shown[lookup(elsewhere, log.items.astype(str)) >= 0] = 1
    if log.allowed is not None and not items_recur(log):  # then the mean weight has to tell
        shown = np.maximum(shown, np.bincount(log.allowed.indices, None, log.n_items) < FEW_OFFERS)
    seen = never_repeated(log)

    def block(events: np.ndarray) -> np.ndarray:
        rows, context = target.rows(events), log.context[events]
        if log.logging is not None:
            return 1 - (log.logging[context] > 0).multiply(rows).sum(axis=1)
        rows = rows if log.allowed is None else log.allowed[context].multiply(rows)
        return 1 - rows @ shown + (0 if seen is None else seen[context].multiply(rows) @ shown)

    mass = _by_blocks(log, target, np.zeros(len(log), np.int32), block)
    mass = with_forbidden(log, target, mass * _is_filled(target)) * _is_filled(target)
    return np.where(mass > 1e-9, mass, 0)


def _is_filled(target: Target) -> np.ndarray:
    """[events or 1] An empty slot surely earns nothing."""
    return np.ones(1, bool) if target.is_empty is None else ~target.is_empty


def _mass_outside(rows: HostMatrix) -> np.ndarray:
    return np.maximum(1 - rows.sum(axis=1), 0)


def _predicted_value(
    log: Log, model: RewardModel, events: np.ndarray, rows: HostMatrix
) -> np.ndarray:
    """The sum of `rows` times predicted rewards, for events of one fold."""
    context, fold = log.context[events], model.fold[events]
    if log.pair is not None:  # only candidates have the features that the model reads
        rows = sparse.csr_array(log.allowed[context].multiply(rows))  # type: ignore[index]
    if not sparse.issparse(rows):
        return np.einsum("ij,ij->i", rows, model.predict(fold[0], context))
    pairs = rows.tocoo()
    predicted = model.of_pairs(fold[pairs.row], context[pairs.row], pairs.col)
    return np.bincount(pairs.row, pairs.data * predicted, len(events))


def _by_blocks(
    log: Log, target: Target, fold: np.ndarray, block: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """`block` on a few events of one fold at a time, once for all events that must agree."""
    case = log.context if target.by_context else np.arange(len(log))
    key = fold.astype(np.int64) * (int(case.max()) + 1) + case
    _, events, inverse = np.unique(key, return_index=True, return_inverse=True)
    is_narrow = target.is_sparse and log.allowed is not None
    most = np.diff(log.allowed.indptr).max() if is_narrow else log.n_items  # type: ignore[union-attr]
    size = max(1, SCORES_PER_BLOCK // most)
    cuts = np.union1d(np.arange(size, len(events), size), np.flatnonzero(np.diff(fold[events])) + 1)
    return np.concatenate([block(part) for part in np.split(events, cuts)])[inverse]
