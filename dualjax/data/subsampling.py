"""A long log as a weighted sample of its events."""

from dataclasses import replace

import numpy as np

from dualjax.data.arrays import own_random
from dualjax.data.log import Log

MAX_SAMPLED_EVENTS = 1_000_000


def subsample(log: Log, seed: int) -> Log:
    if len(log) <= MAX_SAMPLED_EVENTS:
        return log
    kept, count = sampled_rows(log.reward, log.count, seed)
    return replace(log.select(kept), weight=count)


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
