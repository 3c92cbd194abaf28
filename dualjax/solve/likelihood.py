"""Which loss suits a log's rewards, and any such loss to second order along each row's score."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from dualjax.base.aliases import Array, HParams, Scalar
from dualjax.base.backend import brief_jit
from dualjax.losses import Loss, Scores, likelihood, squared_error, term
from dualjax.losses.given_scores import RowScores

CHUNK_ROWS = 8192  # whatever the log, so that a loss is compiled once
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
    def loss(self) -> Loss:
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


@term(rewards=(0, 1))
def capped_likelihood(scores: Scores, hparams: HParams) -> Scalar:
    """The cross-entropy against `ceiling * sigmoid(steepness * z + offset)`.

    No item pleases a user who is not looking, so real click rates level off far below 1.
    """
    inner = hparams["steepness"] * scores.logit + hparams["offset"]
    log_rate = jnp.log(hparams["ceiling"]) + jax.nn.log_sigmoid(inner)
    missed = jnp.log1p(-jnp.exp(log_rate))
    return -scores.mean(scores.reward * log_rate + (1 - scores.reward) * missed)


class Expansion(NamedTuple):
    value: float  # summed over the events
    slope: Array  # [rows]
    curvature: Array  # [rows]


class RowLoss:
    """A loss that reads nothing of the model but the logged item's score, on some rows.

    NumPy rows go through one small program a chunk at a time, and JAX rows all at once.
    """

    def __init__(
        self, loss: Loss, hparams: HParams, reward: Array, count: Array, propensity: Any = None
    ) -> None:
        self.loss, self.hparams, self.n_rows = loss, dict(hparams), len(reward)
        self.n_events, self.xp = float(np.sum(count, dtype=np.float32)), count.__array_namespace__()
        self.size = CHUNK_ROWS if self.xp is np else self.n_rows
        columns = self._chunks(reward), self._chunks(count, "constant"), self._chunks(propensity)
        self.rows = jax.device_put(list(zip(*columns, strict=True)))

    @classmethod
    def of(cls, fit: Likelihood, reward: Array, count: Array) -> "RowLoss":
        """The rewards must be in the likelihood's units."""
        return cls(fit.loss, fit.hparams, reward, count)

    def __call__(self, score: Array, log_seen: Array | None = None, along: int = 0) -> Expansion:
        """The derivatives are along the first argument, or with `along=1` along the second."""
        points = zip(self._chunks(score), self._chunks(log_seen), strict=True)
        found = [
            _expand(self.loss, np.float32(along), self.hparams, point, *rows)
            for point, rows in zip(points, self.rows, strict=True)
        ]
        values, *columns = zip(*found, strict=True)
        slope, curvature = (
            self.xp.concatenate([*map(self.xp.asarray, parts)])[: self.n_rows] for parts in columns
        )
        return Expansion(sum(map(float, values)), slope, curvature)

    def _chunks(self, column: Array | None, padding: Any = "edge") -> list[Any]:
        starts = range(0, self.n_rows, self.size)
        if column is None:
            return [None] * len(starts)
        *full, last = (self.xp.asarray(column[j : j + self.size], "float32") for j in starts)
        return [*full, self.xp.pad(last, (0, self.size - len(last)), padding)]


@partial(brief_jit, n_static=1)
def _expand(
    loss: Loss,
    along: Scalar,
    hparams: HParams,
    point: tuple[Array, Array | None],
    reward: Array,
    count: Array,
    propensity: Array | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    def total(x: Array, reward: Scalar, count: Scalar) -> jax.Array:
        logit, log_seen = point[0] + (1 - along) * x, point[1]
        # Just under 1, where the likelihood still has its slope along the rate.
        seen = None if log_seen is None else 0.9999 * jnp.exp(log_seen + along * x)
        scores = RowScores(logit, seen, reward=reward, count=count, propensity=propensity)
        return loss.of(scores, hparams)

    x = jnp.zeros_like(point[0])
    value, slope = jax.value_and_grad(total)(x, reward, count)
    if loss in (likelihood, capped_likelihood):
        # The expected curvature is never negative. It is minus the product of these two slopes.
        missed, clicked = (jax.grad(total)(x, outcome, 1.0) for outcome in (0.0, 1.0))
        return value, slope, jnp.maximum(-count * missed * clicked, 0)
    curvature = jax.grad(lambda x: jax.grad(total)(x, reward, count).sum())(x)
    return value, slope, jnp.abs(curvature)
