"""A `FoldedLog` as one batch, which every fold shares with counts of its own."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from dualjax.auto.folds import FoldedLog
from dualjax.data.arrays import dense
from dualjax.data.examples import Examples
from dualjax.packing.batch import Batch, to_rows
from dualjax.packing.matrix import Matrix, to_pairs
from dualjax.packing.padding import longest, pad_alike

MAX_GENEROUS_ROWS = 2**19


class Fold(NamedTuple):
    """What one fit of the grid sees, with a rough curvature of its loss for preconditioning."""

    count: np.ndarray  # type: ignore[assignment]  # [padded rows]
    click_count: np.ndarray | None  # [padded clicks]
    slopes: np.ndarray  # [inputs, items]
    intercepts: np.ndarray  # [items]


def pack_folds(
    folded: FoldedLog, examples: Examples, gain: np.ndarray | None, policy_weight: float
) -> tuple[Batch, list[Fold]]:
    """One batch, whose counts each fold replaces with its own."""
    policy_mass = np.zeros(len(examples))
    batch = summing_batch(replace(examples, allowed=None, logging=None, propensity=None))
    if sparse.issparse(examples.inputs):
        pairs = to_pairs(examples.inputs, examples.context, examples.action, examples.n_items)
        batch = batch._replace(pairs=pairs)
        if gain is None:  # the pairs are then all it reads, and other shapes call for more programs
            batch = batch._replace(contexts=Matrix(np.zeros((1, 0), np.float32), examples.n_inputs))
    if gain is not None and examples.propensity is not None:
        clicked = np.flatnonzero(gain)
        policy_mass = examples.count * gain / examples.propensity
        shrink = examples.count[clicked].sum() / policy_mass.sum()  # a click weighs 1 on average
        policy_mass *= shrink
        clicks = replace(examples, reward=gain * shrink, logging=None).rows(clicked)
        batch = batch._replace(clicked=summing_batch(clicks)._replace(contexts=None))  # type: ignore[arg-type]
    batch = _pad_generously(batch._replace(offset=folded.offset), len(folded.log))
    rate = examples.mean_reward
    curvature = (rate * (1 - rate) + examples.reward) / 2 if folded.likelihood.is_logistic else 1.0
    curvature = examples.count * curvature + policy_weight * policy_mass / 2
    squares = examples.inputs * examples.inputs
    folds = []
    for held in range(folded.n_folds + 1):
        seen, click_count = folded.fold != held, None
        if batch.clicked is not None:
            click_count = _padded((examples.count * seen)[clicked], len(batch.clicked.count))
        entries = (curvature * seen).astype(np.float32), (examples.action, examples.context)
        table = sparse.csr_array(entries, (examples.n_items, examples.n_contexts))
        count = _padded(examples.count * seen, len(batch.count))
        folds.append(Fold(count, click_count, dense(table @ squares).T, table.sum(axis=1)))
    return jax.device_put(batch), folds


def summing_batch(examples: Examples) -> Batch:
    """Its total is 1, so that a loss's means are sums."""
    return to_rows(examples, np.float32(1))._replace(total=np.float32(1))


def _pad_generously(batch: Batch, n_events: int) -> Batch:
    """Pads generously where that is cheap, so that most logs of one kind share a program."""
    wanted = {}
    for (name, length), leaf in zip(longest([batch]).items(), jax.tree.leaves(batch), strict=True):
        if np.ndim(leaf) and np.shape(leaf)[1:] in ((), (1,)):
            # As if nothing had merged, and every event were a click.
            length = max(length * n_events // len(batch.action), n_events)
            wanted[name] = min(2 ** max(11, (length - 1).bit_length()), MAX_GENEROUS_ROWS)
        else:
            wanted[name] = 1024
    return pad_alike([batch], wanted)[0]


def _padded(values: np.ndarray, length: int) -> np.ndarray:
    return np.pad(values.astype(np.float32), (0, length - len(values)))
