"""A log as minibatches of one shape, packed once."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dualjax.data.log import Log
from dualjax.packing.batch import Batch, Predicted, lengths, pad_alike, padded_length, to_batch

MAX_MINIBATCH_SCORES = 2**24  # contexts x items in one minibatch


def to_shards(
    log: Log, events: np.ndarray, size: int, linear: bool, predicted: Predicted | None, seed: int
) -> list[Batch]:
    """Deals these events out by context, about `size` to a minibatch.

    Every minibatch divides by the same totals, so its gradient is unbiased however few clicks
    fall in it.
    """
    contexts = np.flatnonzero(np.bincount(log.context[events]))
    n_shards = min(max(1, round(len(events) / size)), len(contexts))
    shard = np.zeros(log.contexts.shape[0], np.int32)
    shard[contexts] = np.random.default_rng(seed).permutation(len(contexts)) % n_shards
    shard = shard[log.context[events]]
    bare, batches = replace(log, views=None), []
    for rows in np.split(
        events[np.argsort(shard, kind="stable")], np.cumsum(np.bincount(shard))[:-1]
    ):
        part = None if predicted is None else predicted.select(np.unique(log.context[rows]))
        batches.append(to_batch(bare.select(rows), linear=linear, predicted=part))
    total = np.sum([batch.total for batch in batches], dtype=np.float32)
    clicks = np.mean([batch.clicked.total for batch in batches if batch.clicked], dtype=np.float32)
    sizes = [padded_length(n) for n in np.max([lengths(batch) for batch in batches], axis=0)]
    for number, batch in enumerate(batches):  # in place, to hold the log only once more
        assert batch.clicked is not None
        clicked = batch.clicked._replace(total=clicks, n_events=total)
        batch = batch._replace(total=total / n_shards, n_events=total, clicked=clicked)
        batches[number] = pad_alike([batch], sizes)[0]
    return batches


def default_size(log: Log, negatives: int) -> int:
    """A hundred steps an epoch or more, within a bound on the scores that a step holds."""
    events_per_context = len(log) / log.contexts.shape[0]
    fitting = (
        MAX_MINIBATCH_SCORES / (negatives or log.n_items) * (1 if negatives else events_per_context)
    )
    return int(max(16, min(np.clip(len(log) / 100, 256, 32_768), fitting)))


def proposal(log: Log) -> np.ndarray:
    """[items] how a sampled softmax draws its rivals: half by use, half uniformly."""
    used = np.bincount(log.action, log.count * (log.reward != 0), log.n_items)
    return (used / used.sum() + 1 / log.n_items) / 2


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
