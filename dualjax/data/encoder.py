"""From requests and their candidates to a model's inputs, in training and in serving alike."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dualjax.base.errors import warn_of
from dualjax.base.feature_rows import FeatureRows, is_grid
from dualjax.base.lazy import pd
from dualjax.data.ages import Ages, learn_ages
from dualjax.data.arrays import HostMatrix, column_ends, dense, pick, with_flags
from dualjax.data.catalogue import Catalogue, FeatureTable, Keys, no_features
from dualjax.data.field_map import learn_fields
from dualjax.data.implied import moments
from dualjax.data.log import Log
from dualjax.data.matches import Match, find_matches
from dualjax.data.names import lookup
from dualjax.data.ranges import Ranges, learn_ranges, tamed
from dualjax.data.scaling import Scaling
from dualjax.data.schema import Schema
from dualjax.data.versions import Versions

OWN_TERM = "the item itself"
MAX_OWN_TERMS = 200_000  # only the most shown items get one


@dataclass(frozen=True, eq=False)
class Encoder:
    """The columns and items that a model was learnt for, and a fixed map for each side.

    An item is known by its id alone, as a column of the scores, unless there is a map `item`. Each
    item in `ids` then has a 0/1 column after its raw features, so that its id is one more field.
    """

    schema: Schema
    items: np.ndarray  # the ids
    visitor: Any  # a `Scaling`, or a `FieldMap` if the other two are
    item: Any = None
    pair: Any = None
    matches: tuple[Match, ...] = ()
    ids: np.ndarray = field(default_factory=lambda: np.zeros(0, str))
    item_features: HostMatrix | None = None  # [items, ...] raw
    item_schema: Schema = field(default_factory=lambda: Schema("table"))
    pair_schema: Schema = field(default_factory=lambda: Schema("table"))
    keys: Keys = Keys()  # noqa: RUF009 (it is immutable)
    # For each side [raw columns] the value of one that has never varied, and else NaN.
    constants: tuple[np.ndarray, ...] = ()
    ages: Ages | None = None
    ranges: tuple[Ranges, ...] = ()  # for each side whose numbers are scaled
    delisted: np.ndarray | None = None  # the items that today's catalogue lacks

    @classmethod
    def of(cls, log: Log, visitor: Scaling | None = None) -> Encoder:
        """For a model of items' ids. By default it leaves the contexts as they are."""
        constants = (constants_of(log.contexts),) if log.schema.kind == "table" else ()
        is_scaled = visitor is not None and visitor.scale == "standard" and constants
        ranges = (learn_ranges(FeatureTable(log.contexts, log.schema)),) if is_scaled else ()
        found = cls(log.schema, log.items, visitor or Scaling(), constants=constants, ranges=ranges)
        return found.offering(log.listed)

    @property
    def reads_items(self) -> bool:
        return self.item is not None

    @property
    def schemas(self) -> tuple[Schema, Schema, Schema]:
        return self.schema, self.item_schema, self.pair_schema

    @property
    def side_schemas(self) -> tuple[Schema, Schema]:
        return self.item_schema, self.pair_schema

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the inputs of a visitor, of an item and of a pair."""
        if not self.reads_items:
            return self.visitor.width(self.schema.width), len(self.items), 0
        return self.visitor.width, self.item.width, len(self.implied_names) + self.pair.width

    @property
    def n_numbers(self) -> tuple[int, int, int]:
        """How many of each side's columns are dense."""
        x, z, p = (side.curves.width for side in (self.visitor, self.item, self.pair))
        return x, z, len(self.implied_names) + p

    @cached_property
    def implied_names(self) -> list[str]:
        """The field of each of a pair's first inputs, which its two sides and the time imply."""
        return [match.name for match in self.matches] + (self.ages.names if self.ages else [])

    @property
    def fields(self) -> tuple[np.ndarray, ...]:
        """For each side that has fields, [inputs] the field of each."""
        if not self.reads_items:
            return ()
        codes, names = pd.factorize(np.array(self.implied_names, object))
        of_pair = np.append(codes, len(names) + self.pair.field)
        return self.visitor.field, self.item.field, of_pair

    @property
    def field_names(self) -> tuple[tuple[str, ...], ...]:
        of_pair = *dict.fromkeys(self.implied_names), *self.pair.names
        return self.visitor.names, self.item.names, of_pair

    def tamed(self, side: int, raw: HostMatrix) -> HostMatrix:
        """With gaps in place of numbers that are unlike any in training."""
        if side >= len(self.ranges):
            return raw
        values, notes = tamed(FeatureTable(raw, self.schemas[side]), self.ranges[side])
        warn_of(notes)
        return values

    @property
    def listed(self) -> np.ndarray | None:
        """[items] whether each may be served; None for all."""
        if self.delisted is None:
            return None
        return ~np.isin(np.arange(len(self.items)), self.delisted)

    def listing(self, today: np.ndarray, add: bool) -> Encoder:
        """With these items on offer; and with `add`, those that were already."""
        is_listed = lookup(today.astype(str), self.items.astype(str)) >= 0
        if add:
            is_listed |= True if self.listed is None else self.listed
        return self.offering(is_listed)

    def offering(self, is_listed: np.ndarray) -> Encoder:
        return replace(self, delisted=None if is_listed.all() else np.flatnonzero(~is_listed))

    def of_items(self, raw: HostMatrix, ids: np.ndarray) -> FeatureRows:
        own = np.array([self._index.get(name, -1) for name in ids.astype(str).tolist()], int)
        return self.item(with_flags(raw, own, len(self.ids)))

    @cached_property
    def versions(self) -> Versions:
        """Of the items that it has stored."""
        values = self.item_features if self.reads_items else no_features(len(self.items)).values
        return Versions.of(self.items, values)

    @cached_property
    def _index(self) -> dict[str, int]:
        return {name: j for j, name in enumerate(self.ids.tolist())}


class PairSource(NamedTuple):
    """What turns contexts and their candidates into a pair model's inputs."""

    encoder: Encoder
    versions: Versions
    items: FeatureRows  # for each row of `versions`
    dates: np.ndarray  # [those rows, dates]
    pairs: HostMatrix  # raw, for `Log.pair` to refer to

    @classmethod
    def of(cls, encoder: Encoder, versions: Versions, pairs: HostMatrix = None) -> PairSource:
        """Both must be in the encoder's own columns."""
        items = encoder.of_items(versions.values, versions.ids[versions.item])
        return cls(encoder, versions, items, _dates(versions.values, encoder.item_schema), pairs)

    def rows(self, contexts: HostMatrix, item: np.ndarray) -> np.ndarray:
        """[contexts, candidates] each item's row of `items`, as of its request."""
        time = moments(contexts, self.encoder.schema) if len(self.versions.since) else None
        return self.versions.rows(np.maximum(item, 0), None if time is None else time[:, None])

    def inputs(
        self, contexts: HostMatrix, item: np.ndarray, pair: np.ndarray | None
    ) -> tuple[FeatureRows, FeatureRows, FeatureRows]:
        """For [contexts or 1, candidates] items, and their rows of `pairs`."""
        return next(self.tiles(contexts, item, pair, max(item.shape[1], 1)))

    def tiles(
        self, contexts: HostMatrix, item: np.ndarray, pair: np.ndarray | None, width: int
    ) -> Iterator[tuple[FeatureRows, FeatureRows, FeatureRows]]:
        """`inputs`, of so many candidates at a time. The visitors are encoded once."""
        visitors = self.encoder.visitor(contexts).at(np.arange(contexts.shape[0])[:, None])
        time = None if self.encoder.ages is None else moments(contexts, self.encoder.schema)
        pair = None if pair is None else pair.reshape(item.shape)
        for first in range(0, max(item.shape[1], 1), width):
            some: Any = np.s_[:, first : first + width]
            items = self.items.at(row := self.rows(contexts, item[some]))
            of_pairs = self._of_pairs(visitors, items, row, pick(pair, some), time)
            yield visitors, items, of_pairs

    def _of_pairs(
        self, visitors: FeatureRows, items: FeatureRows, row: np.ndarray, pair: Any, time: Any
    ) -> FeatureRows:
        encoder, shape = self.encoder, (len(visitors.block), row.shape[1])
        raw = np.zeros((math.prod(shape), 0), np.float32)
        if pair is not None:
            raw = self.pairs[np.broadcast_to(pair, shape).ravel()]
        own = encoder.pair(raw) if encoder.pair.width else _no_inputs(len(raw))
        first = len(encoder.implied_names)
        numbers = [_matching(match, visitors, items).reshape(-1, 1) for match in encoder.matches]
        if encoder.ages is not None:
            of_items = self.dates[np.broadcast_to(row, shape).ravel()]
            days = np.hstack([of_items, _dates(raw, encoder.pair_schema)])
            numbers.append(encoder.ages(days, np.repeat(time, shape[1])))
        parts = np.hstack([*numbers, own.block], dtype=np.float32), own.column + first, own.value
        block, column, value = (part.reshape(*shape, part.shape[-1]) for part in parts)
        return FeatureRows(block, column, value, first + own.width)


def _no_inputs(n_rows: int) -> FeatureRows:
    nothing = np.zeros((n_rows, 0), np.float32)
    return FeatureRows(nothing, nothing.astype(np.int32), nothing, 0)


def _matching(match: Match, visitors: FeatureRows, items: FeatureRows) -> np.ndarray:
    """A match is linear in the item's inputs. So where all visitors meet the same items, it is
    enough to match each of those inputs alone, and to multiply."""
    if items.row is not None or not is_grid(visitors.block, items.block):
        return np.asarray(match(visitors, items))
    n_numbers, value = items.block.shape[-1], items.value * (match.twin[items.column] >= 0)
    levels = np.unique(items.column[value != 0])
    column = np.append(np.zeros(n_numbers, int), levels)[None, :, None]
    block = np.eye(column.size, n_numbers, dtype=np.float32)[None]
    alone = FeatureRows(block, column, np.float32(1) - block.sum(-1, keepdims=True), items.width)
    used = np.flatnonzero(value.any(axis=(0, 1)))
    place = n_numbers + np.searchsorted(levels, items.column[..., used])
    items = replace(items, column=place, value=value[..., used])
    return np.asarray(items @ match(visitors, alone).T)[0].T


def _dates(raw: HostMatrix, schema: Schema) -> np.ndarray:
    columns = [schema.starts[name] for name in schema.named("date")]
    return dense(raw[:, columns]) if columns else np.zeros((raw.shape[0], 0), np.float32)


def versions_of(log: Log) -> Versions:
    catalogue = catalogue_of(log)
    return Versions.of(log.items, catalogue.items.values, catalogue.changes)


def catalogue_of(log: Log) -> Catalogue:
    return log.catalogue or Catalogue(no_features(log.n_items), no_features(0))


def lists_items(log: Log) -> bool:
    """Whether it came with a table of all items."""
    catalogue = log.catalogue
    if catalogue is None or catalogue.is_implied:
        return False
    return bool(catalogue.items.schema.width) or log.allowed is None


def in_catalogue_of(log: Log, encoder: Encoder) -> Encoder:
    """With the items of a log that is in its columns, which may be more than it had."""
    features = None if encoder.item_features is None else catalogue_of(log).items.values
    return replace(encoder, items=log.items, item_features=features)


def items_recur(log: Log) -> bool:
    """Where hardly an item is shown twice, as with Vowpal Wabbit's actions, ids tell nothing."""
    return int(np.count_nonzero(np.bincount(log.action))) < 0.8 * len(log)


def calls_for_pairs(log: Log) -> bool:
    """Whether a model of pairs is the default for a loss, and for an estimator's rewards."""
    return log.catalogue is not None and not (log.catalogue.is_implied and items_recur(log))


def learn_pair_encoder(log: Log, *, matches: bool = True) -> Encoder:
    """From the shown items alone, so that the cost does not follow the catalogue."""
    items, pairs, keys = catalogue_of(log)[:3]
    count = log.count
    usage, versions = np.bincount(log.action, count, log.n_items), versions_of(log)
    shown = np.flatnonzero(usage)
    is_recurring = items_recur(log) or not items.schema.width
    named = np.argsort(-usage[shown], kind="stable")[: MAX_OWN_TERMS if is_recurring else 0]
    own = np.full(log.n_items, -1)
    own[shown[named]] = np.arange(len(named))
    ids = log.items[shown[named]].astype(str)
    schema = with_own_field(items.schema, ids)
    time = pick(moments(log.contexts, log.schema), log.context)
    row = versions.rows(log.action, time)
    used = np.flatnonzero(row_usage := np.bincount(row, count))
    raw = with_flags(versions.values[used], own[versions.item[used]], len(ids))
    item = learn_fields(FeatureTable(raw, schema), row_usage[used])
    contexts = FeatureTable(log.contexts, log.schema)
    visitor = learn_fields(contexts, np.bincount(log.context, count, log.contexts.shape[0]))
    logged = no_features(len(log))
    if log.pair is not None:
        logged = pairs._replace(values=pairs.values[log.pair[log.context, log.action] - 1])
    found = tuple(find_matches(visitor, log.schema, item, schema)) if matches else ()
    constants = tuple(map(constants_of, (log.contexts, versions.values[used], logged.values)))
    ranges = tuple(map(learn_ranges, (contexts, items._replace(values=versions.values), pairs)))
    ages, dates = None, (*items.schema.named("date"), *pairs.schema.named("date"))
    if dates and time is not None:
        days = _dates(versions.values, items.schema)[row], _dates(logged.values, pairs.schema)
        ages = learn_ages(dates, np.hstack(days), time)
    encoder = Encoder(
        log.schema,
        log.items,
        visitor,
        item,
        pair=learn_fields(logged, count),
        matches=found,
        ids=ids,
        item_features=items.values,
        item_schema=items.schema,
        pair_schema=pairs.schema,
        keys=keys,
        constants=constants,
        ages=ages,
        ranges=ranges,
    )
    return encoder.offering(log.listed)


def with_own_field(of_items: Schema, ids: np.ndarray) -> Schema:
    return replace(of_items, categorical=of_items.categorical | {OWN_TERM: tuple(ids)})


def constants_of(raw: HostMatrix) -> np.ndarray:
    """[columns] the value of each that does not vary in a sample, and else NaN."""
    sample = raw[:: 1 + raw.shape[0] // 50_000]
    if not min(sample.shape):
        return np.full(raw.shape[1], np.nan, np.float32)
    low, high = np.nan_to_num(column_ends(sample))
    return np.where(low == high, low, np.nan).astype(np.float32)
