"""From a request and its candidates to the three inputs of a model that scores pairs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from dualjax.base.aliases import Array
from dualjax.base.feature_rows import FeatureRows
from dualjax.data.arrays import HostMatrix
from dualjax.data.catalogue import Catalogue, Described, Keys, no_features
from dualjax.data.log import Log
from dualjax.data.schema import Schema
from dualjax.data.side_encoder import SideEncoder, learn_side

OWN_TERM = "the item itself"
MAX_OWN_TERMS = 200_000  # only the most shown items get one
MAX_MATCHES = 4


class Match(NamedTuple):
    """A pair feature that the two sides imply: whether they name the same level, such as a
    favourite brand and the brand; or the product of two vectors of one length."""

    name: str
    twin: np.ndarray  # [item's columns] the visitor's column that each one meets, or -1

    def __call__(self, visitors: FeatureRows, items: FeatureRows) -> Array:
        if len(own := np.flatnonzero(self.twin[: items.block.shape[-1]] >= 0)):
            ours = replace(visitors, block=visitors.block[..., self.twin[own]]).numbers
            theirs = replace(items, block=items.block[..., own]).numbers
            return (ours * theirs).sum(-1) / np.float32(len(own) ** 0.5)
        (ours, present), (theirs, value) = visitors.entries, items.entries
        is_same = ours[..., :, None] == self.twin[theirs][..., None, :]
        return (is_same * present[..., :, None] * value[..., None, :]).sum((-2, -1))


@dataclass(frozen=True, eq=False)
class PairEncoder:
    """Each item in `ids` also has a 0/1 column, after its raw features, for a term of its own."""

    visitor: SideEncoder
    item: SideEncoder
    pair: SideEncoder
    matches: tuple[Match, ...]
    ids: np.ndarray  # [items that were shown] as strings
    item_schema: Schema
    pair_schema: Schema
    keys: Keys

    decay = 1.0  # as an `Encoder` has

    def check(self, contexts: HostMatrix) -> None:
        """Gaps and negative numbers are all welcome."""

    @property
    def side_schemas(self) -> tuple[Schema, Schema]:
        return self.item_schema, self.pair_schema

    @property
    def widths(self) -> tuple[int, int, int]:
        return self.visitor.width, self.item.width, len(self.matches) + self.pair.width

    @property
    def n_numbers(self) -> tuple[int, int, int]:
        """How many of each side's columns are dense."""
        x, z, p = (side.curves.width for side in (self.visitor, self.item, self.pair))
        return x, z, len(self.matches) + p

    @property
    def pair_fields(self) -> tuple[np.ndarray, tuple[str, ...]]:
        """`field` and `names` of the pair's inputs, in which the matches come first."""
        n_matches, names = len(self.matches), tuple(match.name for match in self.matches)
        return np.append(np.arange(n_matches), n_matches + self.pair.field), names + self.pair.names

    def of_items(self, raw: HostMatrix, ids: np.ndarray) -> FeatureRows:
        own = self._index.get_indexer(ids.astype(str))
        return self.item(_with_own(raw, own, len(self.ids)))

    def of_pairs(
        self, visitors: FeatureRows, items: FeatureRows, raw: HostMatrix, shape: tuple[int, ...]
    ) -> FeatureRows:
        """`raw` has a row for each pair of the other two, which broadcast to `shape`."""
        rows, n_matches = self.pair(raw), len(self.matches)
        block, column, value = (
            part.reshape(*shape, part.shape[-1]) for part in (rows.block, rows.column, rows.value)
        )
        matched = [match(visitors, items)[..., None] for match in self.matches]
        block = np.concatenate([*matched, block], axis=-1, dtype=np.float32)
        return FeatureRows(block, column + n_matches, value, n_matches + rows.width)

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.ids)


class PairSource(NamedTuple):
    """What turns contexts and their candidates into a pair model's inputs."""

    encoder: PairEncoder
    items: FeatureRows  # the whole catalogue
    pairs: HostMatrix  # raw, for `Log.pair` to refer to

    @classmethod
    def of(cls, encoder: PairEncoder, log: Log) -> "PairSource":
        """The log must be in the encoder's own columns."""
        items, pairs = catalogue_of(log)[:2]
        return cls(encoder, encoder.of_items(items.values, log.items), pairs.values)

    def inputs(
        self, contexts: HostMatrix, item: np.ndarray, pair: np.ndarray | None
    ) -> tuple[FeatureRows, FeatureRows, FeatureRows]:
        """For [contexts, candidates] items, and their rows of `pairs`."""
        visitors = self.encoder.visitor(contexts).at(np.arange(len(item))[:, None])
        items = self.items.at(np.maximum(item, 0))
        raw = np.zeros((item.size, 0), np.float32) if pair is None else self.pairs[pair.ravel()]
        return visitors, items, self.encoder.of_pairs(visitors, items, raw, item.shape)


def catalogue_of(log: Log) -> Catalogue:
    return log.catalogue or Catalogue(no_features(log.n_items), no_features(0))


def items_recur(log: Log) -> bool:
    """Where hardly an item is shown twice, as with Vowpal Wabbit's actions, ids tell nothing."""
    return int(np.count_nonzero(np.bincount(log.action))) < 0.8 * len(log)


def calls_for_pairs(log: Log) -> bool:
    """Whether a model of pairs is the default for a loss, and for an estimator's rewards."""
    return log.catalogue is not None and not (log.catalogue.is_implied and items_recur(log))


def learn_pair_encoder(log: Log, *, matches: bool = True) -> PairEncoder:
    """From the shown items alone, so that the cost does not follow the catalogue."""
    (items, pairs, keys, _), count = catalogue_of(log), log.count
    usage = np.bincount(log.action, count, log.n_items)
    shown = np.flatnonzero(usage)
    is_recurring = items_recur(log) or not items.schema.width
    named = np.argsort(-usage[shown], kind="stable")[: MAX_OWN_TERMS * is_recurring]
    own = np.full(len(shown), -1)
    own[named] = np.arange(len(named))
    ids = log.items[shown[named]].astype(str)
    schema = replace(items.schema, categorical=items.schema.categorical | {OWN_TERM: tuple(ids)})
    item = learn_side(
        Described(_with_own(items.values[shown], own, len(ids)), schema), usage[shown]
    )
    contexts = Described(log.contexts, log.schema)
    visitor = learn_side(contexts, np.bincount(log.context, count, log.contexts.shape[0]))
    logged = no_features(len(log))
    if log.pair is not None:
        logged = pairs._replace(values=pairs.values[log.pair[log.context, log.action] - 1])
    found = find_matches(visitor, log.schema, item, schema) if matches else []
    pair = learn_side(logged, count)
    return PairEncoder(visitor, item, pair, tuple(found), ids, items.schema, pairs.schema, keys)


def _with_own(raw: HostMatrix, own: np.ndarray, n_ids: int) -> sparse.csr_array:
    rows = np.flatnonzero(own >= 0)
    flags = sparse.csr_array((np.ones(len(rows), np.float32), (rows, own[rows])), (len(own), n_ids))
    return sparse.hstack([sparse.csr_array(raw), flags], format="csr")


def find_matches(
    visitor: SideEncoder, ours: Schema, item: SideEncoder, theirs: Schema
) -> list[Match]:
    found = []
    for name, left in _labelled(visitor, ours).items():
        for other, right in _labelled(item, theirs).items():
            shared = left.index.intersection(right.index)
            if len(shared) >= max(4, 0.5 * min(len(left), len(right))):
                twin = np.full(item.width, -1, np.int32)
                twin[right[shared]] = left[shared]
                found.append((len(shared), Match(f"{name} matching {other}", twin)))
    return [match for _, match in sorted(found, key=lambda each: -each[0])[:MAX_MATCHES]]


def _labelled(side: SideEncoder, schema: Schema) -> dict[str, pd.Series]:
    """For each category its columns by their levels, and for each vector by place and length."""
    found, start = {}, len(schema.numeric)
    for name, levels in schema.categorical.items():
        columns = pd.Series(side.place[start : start + len(levels)], pd.Index(levels, dtype=str))
        found[name], start = columns[(columns >= 0) & (columns.index != "")], start + len(levels)
    for field, size in zip(
        *np.unique(side.field[: len(side.numeric)], return_counts=True), strict=True
    ):
        labels = [f"\0{place} of {size}" for place in range(size)]
        found[side.names[field]] = pd.Series(np.flatnonzero(side.field == field)[:size], labels)
    return {name: columns for name, columns in found.items() if len(columns) >= 4}
