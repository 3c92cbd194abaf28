"""A log as minibatches of one shape, packed once."""

from collections.abc import Iterator

import numpy as np

from dualjax.data.examples import Examples
from dualjax.packing.batch import Batch, to_batch
from dualjax.packing.padding import pad_to, padded_shapes

MAX_MINIBATCH_SCORES = 2**24  # contexts x items in one minibatch


def to_shards(examples: Examples, size: int, linear: bool, seed: int) -> list[Batch]:
    """Deals the events out by context, about `size` to a minibatch.

    Every minibatch divides by the same totals, so its gradient is unbiased however few clicks
    fall in it.
    """
    contexts = np.flatnonzero(np.bincount(examples.context))
    n_shards = min(max(1, round(len(examples) / size)), len(contexts))
    shard = np.zeros(examples.n_contexts, np.int32)
    shard[contexts] = np.random.default_rng(seed).permutation(len(contexts)) % n_shards
    shard = shard[examples.context]
    parts = np.split(np.argsort(shard, kind="stable"), np.cumsum(np.bincount(shard))[:-1])
    batches = [to_batch(examples.select(rows), linear=linear) for rows in parts]
    total = np.sum([batch.total for batch in batches], dtype=np.float32)
    clicks = np.mean([batch.clicked.total for batch in batches if batch.clicked], dtype=np.float32)
    shapes = padded_shapes(batches)
    for number, batch in enumerate(batches):  # in place, to hold the log only once more
        assert batch.clicked is not None
        clicked = batch.clicked._replace(total=clicks, n_events=total)
        batch = batch._replace(total=total / n_shards, n_events=total, clicked=clicked)
        batches[number] = pad_to(batch, shapes)
    return batches


def default_size(examples: Examples, negatives: int, width: int) -> int:
    """A hundred steps an epoch or more, within a bound on the scores that a step holds.

    `width` is how many numbers a step holds for each context, without a sampled softmax.
    """
    events_per_context = len(examples) / examples.n_contexts
    most = MAX_MINIBATCH_SCORES * (1 / negatives if negatives else events_per_context / width)
    return int(max(16, min(np.clip(len(examples) / 100, 256, 32_768), most)))


def proposal(examples: Examples) -> np.ndarray:
    """[items] how a sampled softmax draws its rivals: half by use, half uniformly."""
    used = np.bincount(examples.action, examples.count * (examples.reward != 0), examples.n_items)
    return (used / used.sum() + 1 / examples.n_items) / 2


def shuffled(
    batches: list[Batch], chance: np.ndarray, negatives: int, seed: list[int]
) -> Iterator[Batch]:
    """One epoch, each minibatch with its own sample of rivals if `negatives` asks for them."""
    random, cumulative = np.random.default_rng(seed), np.cumsum(chance)
    for number in random.permutation(len(batches)):
        batch = batches[number]
        if negatives:
            # One draw from each stratum: a popular item cannot be missed by bad luck.
            quantiles = (np.arange(negatives) + random.random(negatives)) / negatives
            items = np.searchsorted(cumulative, quantiles * cumulative[-1]).astype(np.int32)
            sampled = items, -np.log(negatives * chance[items]).astype(np.float32)
            assert batch.clicked is not None
            batch = batch._replace(sampled=sampled, clicked=batch.clicked._replace(sampled=sampled))
        yield batch
