"""The logged pairs alone, which are all that a likelihood reads."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from dualjax.base.backend import on_cpu
from dualjax.data.encoder import Encoder
from dualjax.data.examples import Examples
from dualjax.data.log import Log
from dualjax.models.additive import Additive, Fixed
from dualjax.models.protocol import Inputs, hidden, predict
from dualjax.models.terms import Slopes
from dualjax.packing.batch import Batch, logged_pairs
from dualjax.packing.matrix import Matrix

CONTEXTS_PER_BLOCK, PAIRS_PER_BLOCK, NUMBERS_PER_BLOCK = 8192, 2**16, 2**22
DEVICE_ROWS = 200_000  # from which passes run on an accelerator; fewer would only wait to compile


class Rows(NamedTuple):
    """A row stands for `count` equal events."""

    inputs: tuple[Any, ...]  # [contexts, inputs]; or the three `FeatureRows`, with a row for each
    context: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    count: np.ndarray  # type: ignore[assignment]
    position: np.ndarray  # a log without positions is of the top slot

    @classmethod
    def of(cls, examples: Examples) -> "Rows":
        context, action, inputs = examples.context, examples.action, (examples.inputs,)
        if (source := examples.source) is not None:
            pair = None if examples.pair is None else examples.pair[context, action] - 1
            inputs = source.inputs(examples.inputs[context], action[:, None], pair)  # type: ignore[assignment]
        position = _or_top(examples.position, action)
        return cls(inputs, context, action, examples.reward, examples.count, position)

    @classmethod
    def of_log(cls, log: Log, encoder: Encoder) -> "Rows":
        """Of a log that is in the encoder's own columns."""
        return cls.of(replace(Examples.encoded(log, encoder), position=log.position))

    @classmethod
    def of_batch(cls, batch: Batch) -> "Rows":
        contexts = batch.contexts
        inputs = (contexts.dense(),) if isinstance(contexts, Matrix) else logged_pairs(batch)
        columns = batch.context, batch.action, batch.reward, batch.count
        return jax.device_get(cls(inputs, *columns, _or_top(batch.position, batch.action)))  # type: ignore[arg-type]

    @property
    def xp(self) -> Any:
        """NumPy or JAX, for the passes over these rows."""
        return np if on_cpu() or len(self.action) < DEVICE_ROWS else jax.numpy

    def scores(self, model: Any) -> np.ndarray:
        """[rows] of the logged items, without scoring the others where that can be avoided."""
        found = np.zeros(len(self.action), np.float32)
        if len(self.inputs) > 1:
            for rows in np.array_split(np.arange(len(found)), 1 + len(found) // PAIRS_PER_BLOCK):
                is_whole = len(rows) == len(found)
                inputs = self.inputs if is_whole else [side.some(rows) for side in self.inputs]
                found[rows] += np.ravel(predict(model, *inputs))
            return found
        if isinstance(model, Additive):
            return np.float32(model.scale) * sum(map(self.scores, model.parts), found)
        if isinstance(model, Fixed):
            own = np.flatnonzero(self.action < model.widths[1])
            inputs = (self.inputs[0][:, : model.widths[0]],)
            known = self._replace(inputs=inputs, context=self.context[own], action=self.action[own])
            found[own] = model.factor * known.scores(model.model)
            return found
        if hasattr(model, "embed") and not np.any(model.head):
            return found + np.broadcast_to(model.bias, model.head.shape[1])[self.action]
        if _reads_as_is(model, self.inputs[0]):
            return _logged(model, self.inputs[0], self.context, self.action).astype(np.float32)
        order = np.argsort(self.context, kind="stable")
        starts = np.arange(0, self.inputs[0].shape[0], CONTEXTS_PER_BLOCK)
        blocks = np.split(order, np.searchsorted(self.context[order], starts[1:]))
        for first, rows in zip(starts, blocks, strict=True):
            if len(rows):
                x = self.inputs[0][first : first + CONTEXTS_PER_BLOCK]
                found[rows] = _logged(model, x, self.context[rows] - first, self.action[rows])
        return found

    def in_units(self, unit: float) -> "Rows":
        return self._replace(reward=(self.reward / unit).astype(np.float32))


def unscaled(model: Additive) -> Additive:
    """The sum of the terms, which is what the likelihood reads."""
    return replace(model, scale=1.0)


def embedded(model: Any, inputs: Inputs) -> np.ndarray:
    """[contexts, hidden], a block at a time."""
    if _reads_as_is(model, inputs):
        return inputs
    found = np.empty((inputs.shape[0], len(model.head)), np.float32)
    for first in range(0, len(found), CONTEXTS_PER_BLOCK):
        rows = slice(first, first + CONTEXTS_PER_BLOCK)
        found[rows] = hidden(model, inputs[rows])
    return found


def _reads_as_is(model: Any, inputs: Inputs) -> bool:
    is_plain = (
        isinstance(model, Slopes) and model.features is None and isinstance(inputs, np.ndarray)
    )
    return is_plain and len(model.head) == inputs.shape[1]


def _or_top(position: Any, action: Any) -> np.ndarray:
    return np.broadcast_to(0, len(action)) if position is None else position


def _logged(model: Any, inputs: Inputs, row: np.ndarray, item: np.ndarray) -> np.ndarray:
    if not hasattr(model, "embed"):
        return np.asarray(predict(model, inputs))[row, item]
    x, head = hidden(model, inputs), np.asarray(model.head)
    bias = np.broadcast_to(model.bias, head.shape[1])[item]
    if sparse.issparse(x):
        entries = x[row].tocoo()
        products = entries.data * head[entries.col, item[entries.row]]
        return np.bincount(entries.row, products, len(row)) + bias
    x, parts = np.asarray(x), 1 + len(row) * len(head) // NUMBERS_PER_BLOCK
    pairs = zip(np.array_split(row, parts), np.array_split(item, parts), strict=True)
    return np.concatenate([np.einsum("eh,eh->e", x[r], head.T[a]) for r, a in pairs]) + bias
