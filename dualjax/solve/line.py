"""The loss as a function of the rows' scores, which every block of a Newton solver shares."""

from typing import Any

import numpy as np

from dualjax.base.aliases import Array
from dualjax.base.backend import take
from dualjax.losses import squared_error
from dualjax.solve.row_loss import RowLoss

MAX_MOVE = 3.0  # of one event's logit in one step, within which Newton's parabola is trusted
NEAR_SPREAD, NEAR_MOST = 0.1, 1.0  # of the scores' moves, within which it even stands for the loss


class Line:
    """`slope` and `curvature` are [rows], of the log-likelihood at `score`."""

    def __init__(
        self, loss: RowLoss, score: Array, log_seen: np.ndarray, position: Array | None
    ) -> None:
        self.loss, self.position, self.is_quadratic = loss, position, loss.loss is squared_error
        self.score: Any = score
        self.slope: Any = None
        self.curvature: Any = None
        self.log_seen = log_seen
        self.expand()

    def move(self, change: Array) -> None:
        self.score = self.score + change
        drift = self.score - self.anchor
        if drift @ drift > NEAR_SPREAD**2 * len(drift) or abs(drift).max() > NEAR_MOST:
            self.expand()
        else:
            self.slope = self.slope - self.curvature * change

    def expand(self) -> None:
        """Finds the exact `value` and derivatives."""
        self.anchor = self.score
        self.value, slope, curvature = self.loss(self.score, self._log_seen_of_rows())
        self.noise = noise_of(self.value, self.loss.n_events) if self.is_quadratic else 1.0
        self.slope, self.curvature = slope * (-1 / self.noise), curvature * (1 / self.noise)

    @property
    def log_likelihood(self) -> float:
        if not self.is_quadratic:
            return -self.value
        return -self.loss.n_events * (np.log(self.noise) + 1) / 2

    def along_slots(self) -> tuple[Array, Array]:
        """[rows] the slope and the curvature along the logarithm of the slot's rate."""
        _, slope, curvature = self.loss(self.score, self._log_seen_of_rows(), along=1)
        return -slope / self.noise, curvature / self.noise

    def step_size(self, change: Any, slope: float, bend: float) -> float:
        """How much of a step pays, from the slope along it and the curvature of all but the loss.

        A step that took its weights to be independent may overshoot.
        """
        bend += float(self.curvature @ change**2) + 1e-30
        most = 2 if self.is_quadratic else MAX_MOVE / (float(abs(change).max()) + 1e-30)
        return float(np.clip(slope / bend, 0, min(most, 2)))

    def _log_seen_of_rows(self) -> Array | None:
        return None if self.position is None else take(self.log_seen, self.position)


def noise_of(value: Any, n_events: Any) -> float:
    """Squared error is a likelihood only over the noise: as if two more events had a noise of 1."""
    return float((2 * value + 2) / (n_events + 2))
