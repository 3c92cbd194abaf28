"""Which loss suits a log's rewards, and that loss to second order in each item's coefficients."""

import itertools
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from dualjax.base.aliases import HParams, Scalar
from dualjax.data.arrays import pick
from dualjax.data.examples import Examples
from dualjax.losses import Loss, Scores, likelihood, squared_error, term
from dualjax.packing.batch import Batch

EVENTS_PER_SORT = 500_000
CHUNK_ROWS = 32_768
BLOCK_ROWS = (32, 256, 2048)  # few sizes, so that few programs are compiled


class Likelihood(NamedTuple):
    """A loss, for rewards in units of `unit`. The score `level` predicts the mean reward."""

    loss: Loss
    hparams: HParams
    level: float
    unit: float = 1.0

    @property
    def is_logistic(self) -> bool:
        return self.loss.rewards == (0, 1)


def likelihood_of(examples: Examples, ceiling: float = 1.0, plain: bool = False) -> Likelihood:
    """Logistic, up to `ceiling`, for rewards from 0 to 1. Else, or if `plain`, squared error."""
    mean = examples.mean_reward
    if plain or examples.reward.min() < 0 or examples.reward.max() > 1:
        unit = np.average((examples.reward - mean) ** 2, weights=examples.count) ** 0.5 or 1.0
        return Likelihood(squared_error, {}, mean / unit, unit)
    level = float(special.logit(rate := smoothed_rate(examples)))
    if ceiling == 1:
        return Likelihood(likelihood, {}, level)
    # The capped curve touches the plain one at `level`, so that one prior suits both.
    steepness = (1 - rate) / (1 - rate / ceiling)
    offset = special.logit(rate / ceiling) - steepness * level
    shape = {"ceiling": ceiling, "steepness": steepness, "offset": offset}
    return Likelihood(capped_likelihood, {n: np.float32(v) for n, v in shape.items()}, level)


def likelihood_in(unit: float, level: float) -> Likelihood:
    """The one that a posterior names: logistic if its unit is 0."""
    return Likelihood(squared_error, {}, level, unit) if unit else Likelihood(likelihood, {}, level)


def smoothed_rate(examples: Examples) -> float:
    """The mean reward, kept off 0 and 1."""
    total = examples.count.sum()
    return (examples.mean_reward * total + 0.5) / (total + 1)


@term(rewards=(0, 1))
def capped_likelihood(scores: Scores, hparams: HParams) -> Scalar:
    """The cross-entropy against `ceiling * sigmoid(steepness * z + offset)`.

    No item pleases a user who is not looking, so real click rates level off far below 1.
    """
    inner = hparams["steepness"] * scores.logit + hparams["offset"]
    log_rate = jnp.log(hparams["ceiling"]) + jax.nn.log_sigmoid(inner)
    missed = jnp.log1p(-jnp.exp(log_rate))
    return -scores.mean(scores.reward * log_rate + (1 - scores.reward) * missed)


class Blocks(NamedTuple):
    """One row for each context and item, in blocks of one item each. Padding has count 0."""

    item: np.ndarray  # [blocks], ascending
    context: np.ndarray  # [blocks, rows]
    reward: np.ndarray  # [blocks, rows] the mean over the row's events
    count: np.ndarray  # type: ignore[assignment]  # [blocks, rows]
    offset: np.ndarray  # [blocks, rows] added to the score
    scatter: float  # the sum of squares around those means


def to_blocks(examples: Examples, unit: float, offset: np.ndarray | None = None) -> Blocks:
    """An `offset` for each event must depend on its context and item alone."""
    wanted = max(len(examples) / examples.n_items / 8, examples.n_inputs / 2)
    size = min(BLOCK_ROWS, key=lambda rows: abs(np.log(rows / (1 + wanted))))
    # A few items at a time: sorting all events at once would take several times the log's memory.
    piece = np.cumsum(np.bincount(examples.action)) // EVENTS_PER_SORT
    starts = np.flatnonzero(np.diff(piece, prepend=-1))
    masks = (
        (examples.action >= low) & (examples.action < high)
        for low, high in itertools.pairwise([*starts, len(piece)])
    )
    parts = [
        _blocks(examples.rows(mask), unit, size, pick(offset, mask)) for mask in masks if mask.any()
    ]
    *columns, scatter = zip(*parts, strict=True)
    spare = -sum(map(len, columns[0])) % _blocks_per_chunk(size, examples.n_inputs)
    item = np.pad(np.concatenate(columns[0]), (0, spare), mode="edge")
    rest = (np.concatenate([*c, np.zeros((spare, c[0].shape[1]), c[0].dtype)]) for c in columns[1:])
    return Blocks._make([item, *rest, sum(scatter)])


def _blocks(examples: Examples, unit: float, size: int, offset: np.ndarray | None) -> Blocks:
    pair = examples.action.astype(np.int64) * examples.n_contexts + examples.context
    keys, row = np.unique(pair, return_inverse=True)
    count, total, squares = (
        np.bincount(row, examples.count * (examples.reward / unit) ** j) for j in range(3)
    )
    mean = total / np.maximum(count, 1e-300)
    item, context = np.divmod(keys, examples.n_contexts)
    n_rows = np.bincount(item)
    n_blocks = -(-n_rows // size)
    slack = n_blocks * size - n_rows
    place = np.arange(len(keys)) + np.repeat(np.cumsum(slack) - slack, n_rows)

    def spread(values: np.ndarray, dtype: type) -> np.ndarray:
        blocks: np.ndarray = np.zeros(n_blocks.sum() * size, dtype)
        blocks[place] = values
        return blocks.reshape(-1, size)

    owner = np.repeat(np.arange(len(n_rows)), n_blocks)
    columns = spread(context, np.int32), spread(mean, np.float32), spread(count, np.float32)
    shift = np.zeros((len(owner), 1 if offset is None else size), np.float32)
    if offset is not None:
        shift.ravel()[place[row]] = offset
    return Blocks(owner, *columns, shift, float(squares.sum() - total @ mean))


def expand(
    fit: Likelihood, inputs: np.ndarray, blocks: Blocks, theta: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Each item's negative Hessian and gradient of the log-likelihood, and its value.

    A row's score is `level + offset + (1, inputs) . theta[item]`. Chunks of one shape go to the
    device in turn, and their sums are kept in float64, so that no log is too long.
    """
    hessian, gradient = np.zeros((*theta.shape, theta.shape[1])), np.zeros(theta.shape)
    value, step = 0.0, _blocks_per_chunk(blocks.count.shape[1], inputs.shape[1])
    moved = (theta + fit.level * np.eye(1, theta.shape[1])).astype(np.float32)
    for first in range(0, len(blocks.item), step):
        item, context, *rows = (column[first : first + step] for column in blocks[:5])  # type: ignore[index]
        found = _expand(fit.loss, fit.hparams, inputs.take(context, 0), moved[item], *rows)
        starts = np.flatnonzero(np.diff(item, prepend=-1))
        hessian[item[starts]] += np.add.reduceat(np.asarray(found[0]), starts)
        gradient[item[starts]] -= np.add.reduceat(np.asarray(found[1]), starts)
        value -= float(found[2])
    if fit.is_logistic:
        return hessian, gradient, value
    n_events = blocks.count.sum(dtype=float)
    noise = (blocks.scatter - 2 * value + 2) / (n_events + 2)  # as if two more had a variance of 1
    return hessian / noise, gradient / noise, -n_events * (np.log(noise) + 1) / 2


def total_loss(
    loss: Loss, hparams: HParams, logit: jax.Array, reward: Scalar, count: Scalar
) -> jax.Array:
    """The sum over events of a loss that reads nothing of the model but the logged item's score."""
    rows = dict.fromkeys(Batch._fields) | {"reward": reward, "count": count, "total": 1.0}
    scores = Scores(None, Batch(**rows))  # type: ignore[arg-type]
    vars(scores)["logit"] = logit
    return loss.of(scores, hparams)


@partial(jax.jit, static_argnums=0)
def _expand(
    loss: Loss,
    hparams: HParams,
    x: jax.Array,
    theta: jax.Array,
    reward: jax.Array,
    count: jax.Array,
    offset: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    x = jnp.pad(x, ((0, 0), (0, 0), (1, 0)), constant_values=1)
    logit, total = (x * theta[:, None]).sum(2) + offset, partial(total_loss, loss, hparams)
    value, slope = jax.value_and_grad(total)(logit, reward, count)
    if loss.rewards == (0, 1):
        # The expected curvature is never negative. It is minus the product of these two slopes.
        missed, clicked = (jax.grad(total)(logit, outcome, 1.0) for outcome in (0.0, 1.0))
        curvature = -count * missed * clicked
    else:
        curvature = jax.grad(lambda z: jax.grad(total)(z, reward, count).sum())(logit)
    with jax.default_matmul_precision("highest"):
        hessian = jnp.einsum("bri,brj->bij", x * curvature[..., None], x)
        return hessian, jnp.einsum("br,bri->bi", slope, x), value


def _blocks_per_chunk(size: int, n_inputs: int) -> int:
    return max(1, CHUNK_ROWS // size // (1 + n_inputs // 64))
