"""Any loss of the logged item's score, to second order along each row's."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dualjax.base.aliases import Array, HParams, Scalar
from dualjax.base.backend import brief_jit
from dualjax.losses import Loss, likelihood
from dualjax.losses.capped import capped_likelihood
from dualjax.losses.given_scores import RowScores
from dualjax.solve.likelihood import Likelihood

CHUNK_ROWS = 8192  # whatever the log, so that a loss is compiled once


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
