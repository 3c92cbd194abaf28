"""A long log as a weighted sample of its events."""

from dataclasses import replace

import numpy as np

from dualjax.data.arrays import own_random
from dualjax.data.log import Log

MAX_SAMPLED_EVENTS = 1_000_000


def affordable(log: Log, seed: int) -> Log:
    """Rows whose reward is far from the mean are kept first, and weighted to keep sums right."""
    if len(log) <= MAX_SAMPLED_EVENTS:
        return log
    size = log.count * (np.abs(log.reward - log.mean_reward) + 0.1 * log.reward.std() + 1e-12)
    priority = size / (1 - own_random(seed).random(len(log)))
    threshold = np.partition(priority, -MAX_SAMPLED_EVENTS - 1)[-MAX_SAMPLED_EVENTS - 1]
    kept = priority > threshold
    return replace(log.select(kept), weight=log.count[kept] * np.maximum(1, threshold / size[kept]))
