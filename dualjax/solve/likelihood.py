"""Which link and loss suit a log's rewards."""

from typing import Any, NamedTuple

import numpy as np

from dualjax.base.aliases import HParams
from dualjax.base.lazy import special

TINY = 0.1


class Likelihood(NamedTuple):
    """The link and the rewards' scale. The score `level` predicts the mean reward."""

    is_logistic: bool
    level: float
    reward_scale: float = 1.0  # squared error is of the rewards over this
    ceiling: float = 1.0  # the highest reward that a logistic link predicts

    @classmethod
    def of(cls, reward: np.ndarray, count: np.ndarray) -> "Likelihood":
        """Logistic for rewards from 0 to 1, and else squared error.

        Single events whose rewards are all tiny are in a small unit, and are no probabilities.
        """
        is_tiny = 0 < reward.max() < TINY and count.min() <= 1
        if reward.min() < 0 or reward.max() > 1 or is_tiny:
            return cls.linear(reward, count)
        mean, total = np.average(reward, weights=count), count.sum(dtype=float)
        return cls(True, float(special.logit((mean * total + 0.5) / (total + 1))))

    @classmethod
    def linear(cls, reward: np.ndarray, count: np.ndarray) -> "Likelihood":
        mean = np.average(reward, weights=count)
        unit = np.average((reward - mean) ** 2, weights=count) ** 0.5 or 1.0
        return cls(False, float(mean / unit), float(unit))

    @property
    def name(self) -> str:
        return "logistic" if self.is_logistic else "linear"

    @property
    def loss(self) -> Any:
        from dualjax.losses import likelihood, squared_error  # they need JAX, and serving does not
        from dualjax.losses.capped import capped_likelihood

        if not self.is_logistic:
            return squared_error
        return likelihood if self.ceiling == 1 else capped_likelihood

    @property
    def hparams(self) -> HParams:
        """The capped curve touches the plain one at `level`, so that one prior suits both."""
        if self.ceiling == 1:
            return {}
        rate = special.expit(self.level)
        steepness = (1 - rate) / (1 - rate / self.ceiling)
        offset = special.logit(rate / self.ceiling) - steepness * self.level
        shape = {"ceiling": self.ceiling, "steepness": steepness, "offset": offset}
        return {name: np.float32(value) for name, value in shape.items()}

    def reward(self, score: Any) -> np.ndarray:
        """What these scores predict, without a ceiling."""
        return special.expit(score) if self.is_logistic else self.reward_scale * score
