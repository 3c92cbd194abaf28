"""Whatever a caller gives a policy, as checked requests in that policy's own columns."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from dualjax import io
from dualjax.base.aliases import FilePath
from dualjax.base.errors import InputError, listing, warn_of
from dualjax.data.arrays import HostMatrix, as_matrix, bad_rows, not_infinite
from dualjax.data.catalogue import Catalogue, FeatureTable, Offered, no_features
from dualjax.data.encoder import Encoder
from dualjax.data.identities import one_user_per_context
from dualjax.data.log import Log
from dualjax.data.names import lookup
from dualjax.data.schema import IMPLIED, Schema
from dualjax.io.containers.opening import is_frame
from dualjax.io.contexts import read_sides, unnamed_requests
from dualjax.serving.alignment import as_ids, ones_at
from dualjax.serving.assortment import Assortment, Requests, assorted, offered_in, unscorable
from dualjax.serving.completion import completed, contexts_of, histories_of

ContextSource: TypeAlias = (
    ArrayLike | sparse.sparray | pd.DataFrame | FilePath | Mapping[str, Any] | Log | io.Contexts
)
Mask: TypeAlias = ArrayLike | sparse.sparray | None


def as_requests(
    encoder: Encoder,
    source: ContextSource,
    allowed: Mask = None,
    items: Any = None,
    candidates: Any = None,
) -> Requests:
    """`allowed` overrules the allowed items that a source lists, and narrows its candidates."""
    if isinstance(source, Log):
        if items is not None or candidates is not None:
            raise InputError("a Log brings its own items and candidates; give them to read_log")
        source = one_user_per_context(source) if encoder.schema.user else source
        matrix, assortment = requests_of(source, encoder).select(source.context)
        has_table = source.catalogue is not None
    else:
        read = read_requests(source, encoder, (items, candidates))
        assortment = Assortment(encoder.items, encoder.item_features, read.allowed)
        if read.offered is not None:
            assortment = _narrowed(assorted(assortment, read.offered, encoder), read.allowed)
            _check_scorable(assortment, read.offered, encoder)
        histories = read.histories or histories_of(read.matrix, encoder.schema)
        matrix = completed(read.matrix, encoder.schemas, assortment, read.time, histories)
        if (bad := bad_rows(matrix, not_infinite)).any():
            raise InputError(f"contexts, row {bad.argmax()}: a value is infinite")
        matrix = encoder.tamed(0, matrix)
        has_table = read.offered is not None and read.offered.features is not None
    encoder.visitor.check(matrix)
    _check_pairs(assortment, encoder)
    if allowed is not None:
        mask = sparse.csr_array(_rows(allowed, "allowed"), dtype=bool)
        n_rows, n_items = shape = matrix.shape[0], len(assortment.items)
        if mask.shape[0] not in (1, n_rows) or mask.shape[1] not in (n_items, len(encoder.items)):
            raise InputError(f"allowed has shape {mask.shape}, not {shape}")
        is_plain = assortment.pair is None and items is None and candidates is None
        assortment = _narrowed(assortment._replace(allowed=None) if is_plain else assortment, mask)
    if not has_table:
        assortment = _listed(assortment, encoder)
    if assortment.allowed is not None and matrix.shape[0] and not assortment.allowed.sum():
        raise InputError("row 0 allows none of the policy's items")
    return Requests(matrix, assortment)


def requests_of(log: Log, encoder: Encoder) -> Requests:
    """A row for each of the log's contexts. Some may allow none of the policy's items."""
    contexts, assortment = _as_logged(log, encoder)
    if not (listed := log.listed).all():
        place = lookup(as_ids(log.items), as_ids(assortment.items))
        assortment = _narrowed(assortment, np.append(listed, False)[None, place])
    return Requests(contexts, assortment if log.catalogue else _listed(assortment, encoder))


def _listed(assortment: Assortment, encoder: Encoder) -> Assortment:
    if (listed := encoder.listed) is None:
        return assortment
    n_new = len(assortment.items) - len(listed)
    return _narrowed(assortment, np.pad(listed, (0, n_new), constant_values=True)[None])


def _as_logged(log: Log, encoder: Encoder) -> Requests:
    known = Assortment(encoder.items, encoder.item_features)
    assortment = assorted(known, offered_in(log), encoder)
    if log.allowed is None and log.catalogue is None:  # its items are only those that were shown
        assortment = assortment._replace(allowed=None)
    _check_pairs(assortment, encoder)
    if assortment.changes is not None and encoder.schema.clock is None:
        raise InputError(
            "the log's items change with time, which the policy has never read; fit anew"
        )
    contexts = contexts_of(log, encoder.schemas, assortment, encoder.visitor.decay)
    return Requests(encoder.tamed(0, contexts), assortment)


def aligned_log(log: Log, encoder: Encoder) -> Log:
    """The log in a policy's own columns and items, both matched by name. A policy that scores
    pairs gains the log's new items."""
    schema = encoder.schema
    is_same = log.schema == schema and np.array_equal(log.items, encoder.items)
    if is_same and not encoder.reads_items:
        contexts = encoder.tamed(0, log.contexts)
        return log if contexts is log.contexts else replace(log, contexts=contexts)
    log = one_user_per_context(log) if schema.user else log
    contexts, (items, features, allowed, pair, pairs, changes) = _as_logged(log, encoder)
    place = lookup(as_ids(items), as_ids(log.items))
    if (unknown := place[log.action] < 0).any():
        item = log.items[log.action[unknown.argmax()]]
        raise InputError(f"the log shows the item {str(item)!r}, which the policy does not know")
    catalogue = log.catalogue and Catalogue(no_features(len(items)), no_features(0))
    if encoder.reads_items:
        described = no_features(0) if pairs is None else FeatureTable(pairs, encoder.pair_schema)
        of_items = FeatureTable(features, encoder.item_schema)
        catalogue = Catalogue(of_items, described, encoder.keys, changes=changes)
    return replace(
        log,
        contexts=contexts,
        action=place[log.action].astype(np.int32),
        allowed=None if log.allowed is None else allowed,
        logging=None if log.logging is None else log.logging @ ones_at(place, len(items)),
        items=items,
        schema=schema,
        views=None,  # the contexts above have their decay already
        catalogue=catalogue,
        pair=pair,
        side=log.side.of_items(lookup(as_ids(log.items), as_ids(items))),
    )


def read_requests(source: Any, encoder: Encoder, sides: tuple[Any, Any]) -> io.Contexts:
    """From anything but a log. What has been read already is not read again."""
    schema = encoder.schema
    if not isinstance(source, io.Contexts):
        source = _named(source, schema)
        if _has_names(source):
            source = io.read_contexts(source, encoder, sides=sides)
    if isinstance(source, io.Contexts):
        views, decay = source.views, encoder.visitor.decay
        matrix = source.matrix if views is None or decay == 1 else views.counts(schema.width, decay)
        return source._replace(matrix=matrix)
    matrix = _in_place(_rows(source, "contexts"), schema)
    if sides[0] is None and sides[1] is None:
        return io.Contexts(matrix, None, None)
    offered = read_sides(unnamed_requests(matrix.shape[0]), *sides, encoder)
    return io.Contexts(matrix, None, None, offered)


def _in_place(matrix: HostMatrix, schema: Schema) -> HostMatrix:
    """A bare matrix has the log's own columns, and perhaps those of the users' ids."""
    implied = schema.named(*IMPLIED)
    if not implied and matrix.shape[1] == schema.width:
        return matrix
    own = np.flatnonzero([name not in implied for name, _ in schema.columns])
    if matrix.shape[1] not in (len(own), len(own) - schema.n_users):
        raise InputError(
            f"contexts have {matrix.shape[1]} columns; the policy reads {len(own) - schema.n_users}"
            f", which are {listing([name for name in schema.starts if name not in implied])}"
        )
    given = sparse.csr_array(matrix)
    parts = given.data, own[given.indices], given.indptr
    return sparse.csr_array(parts, (matrix.shape[0], schema.width))


def _has_names(source: Any) -> bool:
    """A bare matrix has the policy's own columns."""
    first = source[0] if isinstance(source, list | tuple) and source else source
    return isinstance(first, str | os.PathLike) or is_frame(first) or isinstance(source, Mapping)


def _named(source: Any, schema: Schema) -> Any:
    """Open Bandit Pipeline's context lacks the position, and holds its categories as numbers."""
    is_plain = not set(schema.categorical) - {schema.user, *schema.forms}
    if _has_names(source) or sparse.issparse(source) or is_plain:
        return source
    rows, names = _rows(source, "contexts"), schema.unnamed
    is_bare = names and rows.shape[1] == len(names) != schema.width
    return pd.DataFrame(rows, columns=names) if is_bare else source


def _narrowed(assortment: Assortment, mask: HostMatrix | None) -> Assortment:
    """To what the [rows or 1, first items] mask allows too."""
    if mask is None:
        return assortment
    mask = sparse.csr_array(mask, copy=True)
    mask.resize(mask.shape[0], len(assortment.items))
    if assortment.allowed is None:
        return assortment._replace(allowed=mask)

    def masked(table: HostMatrix) -> HostMatrix:
        kept = sparse.csr_array(table.multiply(mask))
        kept.eliminate_zeros()
        return kept

    pair = None if assortment.pair is None else masked(assortment.pair)
    return assortment._replace(allowed=masked(assortment.allowed), pair=pair)


def _check_pairs(assortment: Assortment, encoder: Encoder) -> None:
    if encoder.pair_schema.width and assortment.pair is None:
        name = encoder.pair_schema.columns[0][0]
        raise InputError(
            f"the policy reads {name!r} of each candidate, so it needs candidates= with the "
            "requests, or in read_log"
        )


def _check_scorable(assortment: Assortment, offered: Offered, encoder: Encoder) -> None:
    if not (lost := unscorable(assortment, offered)):
        return
    if encoder.reads_items and offered.features is None:
        raise InputError(f"the candidate {lost[0]!r} is new, so it needs a row in items=")
    warn_of([f"passed over items that the policy has no features to score: {listing(lost, 3)}"])


def _rows(values: Any, name: str) -> HostMatrix:
    """A lone vector counts as one row."""
    is_vector = getattr(values, "ndim", None) == 1 or (
        isinstance(values, list | tuple) and len(values) > 0 and np.isscalar(values[0])
    )
    return as_matrix(np.reshape(values, (1, -1)) if is_vector else values, name)
