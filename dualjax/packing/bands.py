"""A batch's contexts dealt into bands, each small enough that its scores fit a CPU's cache."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dualjax.base.aliases import Array
from dualjax.base.backend import add_at, take
from dualjax.data.examples import Examples
from dualjax.packing.tiles import Tiled

BANDS_FROM = 16_384  # contexts; fewer are as fast in one piece
CONTEXTS_PER_BAND = 2048
MOST_BANDS = 64  # each takes time to pack


class Band(NamedTuple):
    contexts: Tiled
    row: Array  # [the batch's rows in this band] the row of `contexts`
    column: Array  # [the same] the logged item


class Bands(NamedTuple):
    """Context c is in band c % number."""

    stacked: Band  # with a leading axis of bands
    place: Array  # [rows] its position in its band * number + its band

    @classmethod
    def of(cls, examples: Examples, number: int) -> "Bands":
        context, band = np.divmod(examples.context.astype(np.int32), number)
        action, place, bands = examples.action.astype(np.int32), np.zeros_like(band), []
        for j in range(number):
            rows = np.flatnonzero(band == j)
            place[rows] = np.arange(len(rows)) * number + j
            bands.append(Band(Tiled.of(examples.inputs[j::number]), context[rows], action[rows]))
        return cls(jax.tree.map(_stack_padded, *bands), place)

    @property
    def number(self) -> int:
        return len(self.stacked.row)

    def map(self, per_row: Callable[[Band], jax.Array]) -> jax.Array:
        """[rows] the results for all bands, in the batch's order."""
        results = jax.lax.map(per_row, self.stacked)
        return take(results.ravel(), self._cell)

    def dealt(self, values: jax.Array) -> jax.Array:
        """[bands, rows of a band] from [rows], of which any padding must be 0."""
        shape = self.stacked.row.shape
        return add_at(jnp.zeros(math.prod(shape), values.dtype), self._cell, values).reshape(shape)

    @property
    def _cell(self) -> jax.Array:
        position, band = jnp.divmod(self.place, self.number)
        return band * self.stacked.row.shape[1] + position


def band_count(context: np.ndarray) -> int:
    """For rows with these contexts: 0, or a power of two, so that similar logs share a program."""
    n_rows = np.bincount(context)
    if (n_contexts := np.count_nonzero(n_rows)) <= BANDS_FROM:
        return 0
    number = min(2 ** math.ceil(math.log2(n_contexts / CONTEXTS_PER_BAND)), MOST_BANDS)
    return number if n_rows.max() <= len(context) / number else 0  # all are padded to the longest


def _stack_padded(*parts: np.ndarray) -> np.ndarray:
    shape = len(parts), max(map(len, parts)), *parts[0].shape[1:]
    whole = np.zeros(shape, np.result_type(*parts))
    for j, part in enumerate(parts):
        whole[j, : len(part)] = part
    return whole
