"""Examples as merged arrays: what every loss reads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from dualjax.base.aliases import Array
from dualjax.base.backend import on_cpu, take
from dualjax.base.errors import InputError
from dualjax.base.feature_rows import FeatureRows
from dualjax.data.arrays import HostMatrix, dense
from dualjax.data.catalogue import places_of
from dualjax.data.examples import Examples, Predicted
from dualjax.data.merge import merge_events
from dualjax.data.side import NO_SIDE, SideData
from dualjax.packing.bands import Bands, band_count
from dualjax.packing.by_section import by_section
from dualjax.packing.matrix import DENSE_UP_TO, Matrix, to_pairs
from dualjax.packing.offers import Candidates, to_offers
from dualjax.packing.tiles import Tiled, compact

MAX_LINEAR_WEIGHTS = 25_000_000
NARROW_UP_TO = 128  # features, and items
STRIP = 16  # rows


class Batch(NamedTuple):
    """Rows of a log. A row stands for `count` equal events; padding has count 0."""

    contexts: Matrix | FeatureRows  # [contexts, inputs]
    context: Array  # [rows] row of `contexts`
    action: Array  # [rows]
    reward: Array  # [rows]
    propensity: Array | None  # [rows]
    count: Array  # type: ignore[assignment]  # [rows]
    total: (
        Array | np.floating
    )  # what a mean divides by: the sum of counts, or its average over minibatches
    n_events: Array | np.floating  # in the whole log
    allowed: Matrix | None  # [contexts, items]
    logging: Matrix | None  # [contexts, items]
    predicted: Predicted | None
    pairs: Tiled | None = None
    clicked: "Batch | None" = None  # the rows with a reward: all that most policy terms need
    sampled: tuple[Array, Array] | None = None  # a sampled softmax's items and their log weights
    offset: Array | None = None  # [rows] added to the logged item's score, by an earlier model
    offers: Candidates | None = None
    position: Array | None = None  # [rows] the slot, for a model with position bias
    listed: Array | None = None  # [rows, slots] the columns of its page that count, else -1
    is_joint: Array | np.bool_ | None = None  # as in `Examples`
    bands: Bands | None = None  # the contexts and rows again, for a linear model's softmax
    section_starts: Array | None = None  # [sections] the first context of each; see `sections.py`
    side: SideData = NO_SIDE  # with a column for each candidate, if `offers` lists them

    @property
    def n_sections(self) -> int:
        return 1 if self.section_starts is None else self.section_starts.shape[-1]

    @property
    def local_context(self) -> Array:
        """[rows] `context`, counted from the start of the row's own section."""
        if self.section_starts is None:
            return self.context
        return by_section(self.n_sections, jnp.subtract, self.context, self.section_starts)

    def of_rows(self, table: Array, column: Array | None = None) -> jax.Array:
        """`table[context]`, or `table[context, column]`, where a table's rows are contexts."""

        def look_up(table: Array, context: Array, column: Array | None) -> jax.Array:
            if column is None:
                return take(table, context)
            cells = table.reshape(len(table) * table.shape[1], *table.shape[2:])
            return take(cells, context * table.shape[1] + column)

        return by_section(self.n_sections, look_up, table, self.local_context, column)


class Layout(NamedTuple):
    """How a linear model's contexts are stored. Batches that are stacked must share one."""

    lanes: int = 1  # of the pairs
    tiled: bool = False
    bands: int = 0
    clicked_bands: int = 0

    @classmethod
    def of(cls, many: Sequence[Examples]) -> "Layout":
        """Rows of counts of a few features share many columns, and go faster in strips."""
        if not on_cpu() or not all(map(_has_narrow_counts, many)):
            return cls()
        tables = [each.inputs for each in many]
        if not all(x.nnz < x.shape[0] * x.shape[1] / 5 for x in tables):
            return cls(STRIP)
        if tables[0].shape[1] <= DENSE_UP_TO or any(each.allowed is not None for each in many):
            return cls(STRIP, True)
        bands = min(band_count(each.context) for each in many)
        clicked_bands = min(band_count(each.context[each.reward != 0]) for each in many)
        return cls(STRIP, True, bands, clicked_bands)


def _has_narrow_counts(examples: Examples) -> bool:
    x = examples.inputs
    is_narrow = sparse.issparse(x) and max(x.shape[1], examples.n_items) <= NARROW_UP_TO
    return is_narrow and compact(x.data).dtype != np.float32


def to_batch(
    examples: Examples, *, merge: bool = True, linear: bool = True, layout: Layout | None = None
) -> Batch:
    """The unpadded batch, on the host. `linear` adds the layout that only a linear model uses."""
    lanes, tiled, bands, clicked_bands = layout or Layout()
    if merge:
        examples = merge_events(examples)
    n_events = np.float32(examples.count.sum())
    clicks = rows_or_blank(examples, np.flatnonzero(examples.reward))
    clicked = to_rows(clicks, n_events, tiled, clicked_bands)
    pairs = None
    if linear and _pairs_are_faster(examples, lanes):
        examples = examples.select(_alike_together(examples, lanes))
        rows = examples.context, examples.action
        pairs = to_pairs(examples.inputs, *rows, examples.n_items, lanes)
    return to_rows(examples, n_events, tiled, bands)._replace(clicked=clicked, pairs=pairs)


def rows_or_blank(examples: Examples, rows: np.ndarray) -> Examples:
    """Without any rows, one of count 0 keeps every shape valid."""
    if len(rows):
        return examples.select(rows)
    return replace(examples.select(np.zeros(1, int)), count=np.zeros(1), reward=np.zeros(1))


def to_rows(
    examples: Examples, n_events: np.floating, tiled: bool = False, bands: int = 0
) -> Batch:
    propensity, allowed, logging = examples.propensity, examples.allowed, examples.logging
    offers, listed, source, side = None, examples.listed, examples.source, examples.side
    if examples.by_candidates:
        (offers, item), allowed, logging = to_offers(examples), None, None
        listed = None if listed is None else places_of(item, examples.context[:, None], listed)
        if offers.item is not None:
            tables = side.at(np.arange(len(item))[:, None], np.maximum(item, 0))
            side = side.having(per_pair=tables)
    inputs = examples.inputs
    return Batch(
        contexts=Matrix.of(inputs, tiled) if source is None else source.encoder.visitor(inputs),
        context=examples.context.astype(np.int32),
        action=examples.action.astype(np.int32),
        reward=examples.reward.astype(np.float32),
        propensity=None if propensity is None else propensity.astype(np.float32),
        count=examples.count.astype(np.float32),
        total=np.float32(examples.count.sum()),
        n_events=n_events,
        allowed=None if allowed is None else Matrix.of(allowed),
        logging=None if logging is None else Matrix.of(logging),
        predicted=examples.predicted,
        offers=offers,
        position=examples.position,
        listed=listed,
        is_joint=None if listed is None else np.bool_(examples.is_joint),
        bands=Bands.of(examples, bands) if bands else None,
        side=jax.tree.map(_in_32_bits, side),
    )


def _in_32_bits(array: HostMatrix) -> np.ndarray:
    return dense(array).astype({"b": bool, "f": np.float32}.get(array.dtype.kind, np.int32))


def _alike_together(examples: Examples, lanes: int) -> np.ndarray:
    """An order of the rows: by item, whose weights then stay in the cache.

    A strip costs as much as its rows have columns between them. So within an item, rows are sorted
    by the rarest feature that they have, then by the next rarest, and so on.
    """
    if lanes == 1:
        return np.argsort(examples.action, kind="stable")
    has = examples.inputs > 0
    rarity = np.argsort(np.argsort(-has.sum(axis=0), kind="stable"))
    return np.lexsort(((has @ 2.0**rarity)[examples.context], examples.action))


def _pairs_are_faster(examples: Examples, lanes: int) -> bool:
    """Whether scoring every item would be slower. An accelerator is good at dense products."""
    return (
        sparse.issparse(examples.inputs)
        and (lanes > 1 or examples.n_items > (DENSE_UP_TO if on_cpu() else 256))
        and examples.n_inputs * examples.n_items <= MAX_LINEAR_WEIGHTS
    )


def offered_pairs(batch: Batch) -> tuple[FeatureRows, FeatureRows, FeatureRows]:
    """A pair model's inputs, which broadcast to [contexts, candidates]."""
    visitors, offers, items, pairs = _pair_parts(batch)
    item = jnp.arange(len(items.block))[None] if offers.item is None else offers.item
    return jax.tree.map(lambda part: part[:, None], visitors), replace(items, row=item), pairs


def logged_pairs(batch: Batch) -> tuple[FeatureRows, FeatureRows, FeatureRows]:
    """A pair model's inputs for the [rows] logged items."""
    visitors, offers, items, pairs = _pair_parts(batch)
    column = offers.place * (offers.item is not None)
    item = offers.place if offers.item is None else batch.of_rows(offers.item, column)
    if batch.n_sections > 1:  # `at` may leave the look-up to the model, which knows of no sections
        pairs = jax.tree.map(lambda part: batch.of_rows(part, column), pairs)
        return jax.tree.map(batch.of_rows, visitors), items.at(item), pairs
    n_contexts, n_columns = pairs.block.shape[:2]
    flat = jax.tree.map(lambda part: part.reshape(n_contexts * n_columns, part.shape[2]), pairs)
    return visitors.at(batch.context), items.at(item), flat.at(batch.context * n_columns + column)


def _pair_parts(batch: Batch) -> tuple[FeatureRows, Candidates, FeatureRows, FeatureRows]:
    offers = batch.offers
    if offers is None or offers.items is None or offers.pairs is None:
        raise InputError("a model of pairs needs a batch that was packed like= a policy of one")
    return batch.contexts, offers, offers.items, offers.pairs  # type: ignore[return-value]
