"""A policy's columns, with room for the levels, words, users and items that a new log brings."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from dualjax.data.arrays import HostMatrix
from dualjax.data.catalogue import Described
from dualjax.data.identities import ids_of
from dualjax.data.log import Log
from dualjax.data.schema import Schema
from dualjax.io.cells import lookup


def widened(schema: Schema, given: Schema, room: int, users: Sequence[str] = ()) -> Schema:
    """New names go to the end of their own field, up to `room` of them in all."""

    def extended(known: tuple[str, ...], offered: Sequence[str]) -> tuple[str, ...]:
        nonlocal room
        new = [offered[j] for j in np.flatnonzero(lookup(known, offered) < 0)[: max(room, 0)]]
        room -= len(new)
        return *known, *new

    offered = {name.casefold(): levels for name, levels in given.categorical.items()}
    offered.pop("position", None)
    numeric = extended(schema.numeric, given.numeric if schema.kind == "tokens" else ())
    levels = {
        name: extended(known, users if name == schema.user else offered.get(name.casefold(), ()))
        for name, known in schema.categorical.items()
    }
    grown = replace(schema, numeric=numeric, categorical=levels)
    return grown if grown.width == schema.width else replace(grown, dropped=())


def old_columns_first(old: Schema, new: Schema) -> np.ndarray:
    """[new columns] their places: those of the old columns in order, and then the others."""
    sizes = [[len(s.numeric), *map(len, s.categorical.values())] for s in (old, new)]
    is_old = np.concatenate([np.arange(now) < then for then, now in zip(*sizes, strict=True)])
    return np.argsort(~is_old, kind="stable")


def in_columns(described: Described, schema: Schema) -> HostMatrix:
    """The same features in a schema that `widened` made of theirs."""
    if schema.width == described.schema.width:
        return described.values
    table = sparse.csr_array(described.values)
    column = old_columns_first(described.schema, schema)[table.indices]
    return sparse.csr_array((table.data, column, table.indptr), (table.shape[0], schema.width))


def regular_users(log: Log, schema: Schema, min_events: int) -> list[str]:
    """The ids of the log's users with so many events, if the schema knows users at all."""
    if schema.user is None or log.user is None:
        return []
    n_events = pd.Series(log.user).value_counts()
    return [name for name in ids_of(log, n_events.index[n_events >= min_events].to_numpy()) if name]
