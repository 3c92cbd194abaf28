"""A long log as a weighted sample of its events."""

from dataclasses import replace

import numpy as np

from dualjax.data.arrays import own_random
from dualjax.data.log import Log

MAX_SAMPLED_EVENTS = 1_000_000


def is_sample(log: Log) -> bool:
    """Whether it has more events on disk than in memory."""
    return log.parts is not None and log.parts.is_sampled


def subsample(log: Log, seed: int) -> Log:
    if len(log) <= MAX_SAMPLED_EVENTS:
        return log
    kept, count = sampled_rows(log.reward, log.count, seed)
    return replace(log.select(kept), weight=count)


def at_its_worth(sample: Log) -> Log:
    """With weights that add up to as many events as would be equally noisy.

    A fit that took a sampling weight for so many events would take their noise for effects. Only
    a log too large for memory has an `origin`; any other stays as it is.
    """
    if sample.origin is None or sample.declared.weight_kind != "sampling":
        return sample
    squares = sample.count * (sample.reward - sample.mean_reward) ** 2 + 1e-30
    return replace(sample, weight=sample.count / max(np.average(sample.count, 0, squares), 1))


def sampled_rows(
    reward: np.ndarray, count: np.ndarray, seed: int, most: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """A mask of the rows, and counts for those that keep sums right.

    Rows whose reward is far from the mean are kept first.
    """
    if len(reward) <= (most := most or MAX_SAMPLED_EVENTS):
        return np.ones(len(reward), bool), count
    size = count * (np.abs(reward - np.average(reward, weights=count)) + 0.1 * reward.std() + 1e-12)
    priority = size / (1 - own_random(seed).random(len(reward)))
    threshold = np.partition(priority, -most - 1)[-most - 1]
    kept = priority > threshold
    return kept, count[kept] * np.maximum(1, threshold / size[kept])
