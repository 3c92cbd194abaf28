"""Examples as merged arrays: what every loss reads."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dualjax.base.aliases import Array
from dualjax.base.backend import on_cpu
from dualjax.data.examples import Examples, Predicted
from dualjax.data.merge import merge_events
from dualjax.packing.matrix import DENSE_UP_TO, Matrix, Pairs

MAX_LINEAR_WEIGHTS = 25_000_000


class Batch(NamedTuple):
    """Rows of a log. A row stands for `count` equal events; padding has count 0."""

    contexts: Matrix  # [contexts, inputs]
    context: Array  # [rows] row of `contexts`
    action: Array  # [rows]
    reward: Array  # [rows]
    propensity: Array | None  # [rows]
    count: Array  # type: ignore[assignment]  # [rows]
    total: (
        Array | np.floating
    )  # what a mean divides by: the sum of counts, or its average over minibatches
    n_events: Array | np.floating  # in the whole log
    allowed: Matrix | None  # [contexts, items]
    logging: Matrix | None  # [contexts, items]
    predicted: Predicted | None
    pairs: Pairs | None = None
    clicked: "Batch | None" = None  # the rows with a reward: all that most policy terms need
    sampled: tuple[Array, Array] | None = None  # a sampled softmax's items and their log weights
    offset: Array | None = None  # [rows] added to the logged item's score, by an earlier model


def to_batch(examples: Examples, *, merge: bool = True, linear: bool = True) -> Batch:
    """The unpadded batch, on the host. `linear` adds the layout that only a linear model uses."""
    if merge:
        examples = merge_events(examples)
    rewarded = np.flatnonzero(examples.reward)
    n_events = np.float32(examples.count.sum())
    # Without a click, one row of count 0 keeps every shape valid.
    clicks = examples.select(rewarded if len(rewarded) else np.zeros(1, int))
    clicked = to_rows(replace(clicks, count=clicks.count * (clicks.reward != 0)), n_events)
    pairs = None
    if linear and _pairs_are_faster(examples):
        # One item's rows side by side stay in the cache while its gradient is gathered.
        examples = examples.select(np.argsort(examples.action, kind="stable"))
        pairs = Pairs.of(examples.inputs[examples.context], examples.action, examples.n_items)
    return to_rows(examples, n_events)._replace(clicked=clicked, pairs=pairs)


def to_rows(examples: Examples, n_events: np.floating) -> Batch:
    propensity, allowed, logging = examples.propensity, examples.allowed, examples.logging
    return Batch(
        contexts=Matrix.of(examples.inputs),
        context=examples.context.astype(np.int32),
        action=examples.action.astype(np.int32),
        reward=examples.reward.astype(np.float32),
        propensity=None if propensity is None else propensity.astype(np.float32),
        count=examples.count.astype(np.float32),
        total=np.float32(examples.count.sum()),
        n_events=n_events,
        allowed=None if allowed is None else Matrix.of(allowed),
        logging=None if logging is None else Matrix.of(logging),
        predicted=examples.predicted,
    )


def _pairs_are_faster(examples: Examples) -> bool:
    """Whether scoring every item would be slower. An accelerator is good at dense products."""
    return (
        sparse.issparse(examples.inputs)
        and examples.n_items > (DENSE_UP_TO if on_cpu() else 256)
        and examples.n_inputs * examples.n_items <= MAX_LINEAR_WEIGHTS
    )
