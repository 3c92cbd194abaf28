"""A log as merged, padded arrays: what every loss reads."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from dualjax.base.backend import on_cpu
from dualjax.data.log import Log
from dualjax.data.merge import merge_events
from dualjax.packing.matrix import DENSE_UP_TO, Matrix, Pairs

MAX_LINEAR_WEIGHTS = 25_000_000


class Predicted(NamedTuple):
    """A reward model's prediction for every context and item, in factors: link(left @ right)."""

    left: Any  # [contexts, k]
    right: Any  # [k, items]
    logistic: Any  # whether the link is the logistic function, or none

    def select(self, contexts: np.ndarray) -> "Predicted":
        return self._replace(left=self.left[contexts])


class Batch(NamedTuple):
    """Rows of a log. A row stands for `count` equal events; padding has count 0."""

    contexts: Matrix  # [contexts, features]
    context: Any  # [rows] row of `contexts`
    action: Any  # [rows]
    reward: Any  # [rows]
    propensity: Any  # [rows], or None
    count: Any  # type: ignore[assignment]  # [rows]
    total: Any  # what a mean divides by: the sum of counts, or its average over minibatches
    n_events: Any  # in the whole log
    allowed: Matrix | None  # [contexts, items]
    logging: Matrix | None  # [contexts, items]
    predicted: Predicted | None
    pairs: Pairs | None
    clicked: "Batch | None"  # the rows with a reward, which are all that most policy terms need
    sampled: Any = None  # [samples] items and [samples] their log weights, for a sampled softmax


def to_batch(
    log: Log, *, merge: bool = True, linear: bool = True, predicted: Predicted | None = None
) -> Batch:
    """The unpadded batch, on the host. `linear` adds the layout that only a linear model uses."""
    if merge:
        log, kept = merge_events(log, *([] if predicted is None else [predicted.left]))
        predicted = predicted and predicted.select(kept)
    rewarded = np.flatnonzero(log.reward)
    n_events = np.float32(log.count.sum())
    # Without a click, one row of count 0 keeps every shape valid.
    rows = rewarded if len(rewarded) else np.zeros(1, int)
    clicks = replace(log, views=None).select(rows)
    clicks = replace(clicks, weight=clicks.count * (clicks.reward != 0))
    clicked = _rows(clicks, n_events, predicted and predicted.select(np.unique(log.context[rows])))
    pairs = None
    if linear and _pairs_are_faster(log):
        # One item's rows side by side stay in the cache while its gradient is gathered.
        log = replace(log, views=None).select(np.argsort(log.action, kind="stable"))
        pairs = Pairs.of(log.contexts[log.context], log.action, log.n_items)
    return _rows(log, n_events, predicted)._replace(clicked=clicked, pairs=pairs)


def pad_alike(batches: Sequence[Batch], min_lengths: Sequence[int] | None = None) -> list[Batch]:
    """Pads batches to one shape: `min_lengths`, or else the next of four sizes per doubling."""
    needed = np.max([lengths(batch) for batch in batches], axis=0)
    floors = np.zeros_like(needed) if min_lengths is None else min_lengths
    sizes = [
        floor if floor >= n else padded_length(n) for n, floor in zip(needed, floors, strict=True)
    ]
    return [_pad(batch, sizes) for batch in batches]


def lengths(batch: Batch) -> list[int]:
    """The length of each array that padding extends."""
    leaves = jax.tree.leaves_with_path(batch)
    return [len(leaf) if _field(path) in _FILL else 0 for path, leaf in leaves]


def padded_length(length: float) -> int:
    return 32 * math.ceil(2 ** (math.ceil(4 * math.log2(max(length, 32))) / 4) / 32)


# None repeats the last row, which is sure to be a context with an action that it allows.
_FILL = {"context": None, "action": None, "propensity": 1} | dict.fromkeys(
    ["reward", "count", "block", "row", "column", "value", "left"], 0
)


def _field(path: tuple[Any, ...]) -> str:
    return next(key.name for key in reversed(path) if hasattr(key, "name"))


def _pad(batch: Batch, sizes: Sequence[int]) -> Batch:
    leaves, structure = jax.tree.flatten_with_path(batch)
    padded = []
    for (path, leaf), size in zip(leaves, sizes, strict=True):
        if (name := _field(path)) in _FILL:
            fill = leaf[-1] if _FILL[name] is None else _FILL[name]
            extra = np.full((size - len(leaf), *leaf.shape[1:]), fill, leaf.dtype)
            leaf = np.concatenate([leaf, extra])
        padded.append(leaf)
    return jax.tree.unflatten(structure, padded)


def _rows(log: Log, n_events: np.floating, predicted: Predicted | None) -> Batch:
    return Batch(
        contexts=Matrix.of(log.contexts),
        context=log.context.astype(np.int32),
        action=log.action.astype(np.int32),
        reward=log.reward.astype(np.float32),
        propensity=None if log.propensity is None else log.propensity.astype(np.float32),
        count=log.count.astype(np.float32),
        total=np.float32(log.count.sum()),
        n_events=n_events,
        allowed=None if log.allowed is None else Matrix.of(log.allowed),
        logging=None if log.logging is None else Matrix.of(log.logging),
        predicted=predicted,
        pairs=None,
        clicked=None,
    )


def _pairs_are_faster(log: Log) -> bool:
    """Whether scoring every item would be slower. An accelerator is good at dense products."""
    return (
        sparse.issparse(log.contexts)
        and log.n_items > (DENSE_UP_TO if on_cpu() else 256)
        and log.n_features * log.n_items <= MAX_LINEAR_WEIGHTS
    )
