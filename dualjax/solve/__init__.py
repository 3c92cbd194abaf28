"""Minimisers. They know nothing about bandits."""

from typing import Any, NamedTuple

STATUSES = ("running", "converged", "max_iterations", "stalled", "failed", "early_stopped")
RUNNING, CONVERGED, MAX_ITERATIONS, STALLED, FAILED, EARLY_STOPPED = range(len(STATUSES))


class Solution(NamedTuple):
    params: Any
    loss: Any
    status: Any  # an index into STATUSES
    iterations: Any
    evaluations: Any  # of the loss and its gradient
