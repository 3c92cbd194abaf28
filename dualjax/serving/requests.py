"""Whatever a caller gives a policy, as checked contexts in that policy's own columns."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from dualjax import io
from dualjax.base.aliases import FilePath
from dualjax.base.errors import DualjaxWarning, InputError
from dualjax.data.arrays import HostMatrix, as_matrix, bad_rows, not_infinite
from dualjax.data.encoder import recent_counts
from dualjax.data.identities import one_user_per_context, with_user_feature
from dualjax.data.log import Log
from dualjax.data.schema import Schema
from dualjax.io.cells import lookup
from dualjax.io.containers.opening import is_frame

ContextSource: TypeAlias = (
    ArrayLike | sparse.sparray | pd.DataFrame | FilePath | Mapping[str, Any] | Log | io.Contexts
)
Mask: TypeAlias = ArrayLike | sparse.sparray | None


def as_contexts(
    source: ContextSource, allowed: Mask, schema: Schema, items: np.ndarray, decay: float
) -> tuple[HostMatrix, HostMatrix | None]:
    """[rows, features], and the allowed items as a sparse [rows or 1, items] mask or None."""
    own = None
    if isinstance(source, Log):
        source = one_user_per_context(source) if schema.user else source
        matrix = aligned_contexts(source, schema, decay)[source.context]
        if source.allowed is not None:
            own = source.allowed[source.context] @ match_names(as_ids(source.items), as_ids(items))
    elif (read := _read(source, schema, items)) is not None:
        matrix, own, views = read
        if views is not None and decay != 1:
            matrix = views.counts(schema.width, decay)
    else:
        matrix = _rows(source, "contexts")
        n_given = matrix.shape[1]
        if schema.dropped and n_given == schema.width - schema.n_users + len(schema.dropped):
            matrix = matrix[:, np.delete(np.arange(n_given), schema.dropped)]
        if schema.user and matrix.shape[1] == schema.width - schema.n_users:  # nobody is known
            matrix = sparse.csr_array(matrix, copy=True)
            matrix.resize(matrix.shape[0], schema.width)
    if matrix.shape[1] != schema.width:
        width = schema.width - schema.n_users
        raise InputError(f"contexts have {matrix.shape[1]} columns; the policy reads {width}")
    if (bad := bad_rows(matrix, not_infinite)).any():
        raise InputError(f"contexts, row {bad.argmax()}: a value is infinite")
    if (allowed := own if allowed is None else allowed) is None:
        return matrix, None
    mask = sparse.csr_array(_rows(allowed, "allowed"), dtype=bool)
    if mask.shape not in ((1, len(items)), (matrix.shape[0], len(items))):
        raise InputError(f"allowed has shape {mask.shape}, not {(matrix.shape[0], len(items))}")
    if (empty := mask.sum(axis=1) == 0).any():
        raise InputError(f"row {empty.argmax()} allows none of the policy's items")
    return matrix, mask


def _read(source: Any, schema: Schema, items: np.ndarray) -> io.Contexts | None:
    """None for a bare matrix, whose columns are the policy's own."""
    if isinstance(source, io.Contexts):
        return source
    first = source[0] if isinstance(source, list | tuple) and source else source
    if isinstance(first, str | os.PathLike) or is_frame(first) or isinstance(source, Mapping):
        return io.read_contexts(source, schema, items)
    # Open Bandit Pipeline's context lacks the position, and holds its categories as numbers.
    if set(schema.categorical) - {schema.user} and not sparse.issparse(source):
        rows, names = _rows(source, "contexts"), schema.unnamed
        if names and rows.shape[1] == len(names) != schema.width:
            return io.read_contexts(pd.DataFrame(rows, columns=names), schema, items)
    return None


def aligned_contexts(log: Log, schema: Schema, decay: float = 1.0) -> HostMatrix:
    """[log's contexts, schema's columns], matched by name.

    If the schema knows users by their ids, no two users may share a context.
    """
    if schema.user and schema.user not in log.schema.categorical:
        log = with_user_feature(log, schema.user, schema.categorical[schema.user])
    matrix = recent_counts(log, decay)
    have, want = log.schema.columns, schema.columns
    if log.schema.kind != schema.kind:
        raise InputError(f"the policy reads {schema.kind} contexts; the log has {log.schema.kind}")
    if have == want:
        return matrix
    if schema.kind == "table":
        if "position" in schema.categorical and "position" not in log.schema.categorical:
            top = np.ones((matrix.shape[0], 1), np.float32)  # every event is in the first slot
            matrix = sparse.hstack([sparse.csr_array(matrix), top], format="csr")
            have.append(("position", schema.categorical["position"][0]))
        have, want = ([(name.casefold(), level) for name, level in cs] for cs in (have, want))
        present = {(name, level is None) for name, level in have}
        for name, level in want:
            if (name, level is None) not in present:
                kind = "numeric" if level is None else "categorical"
                raise InputError(f"the policy needs the {kind} feature {name!r}; the log has none")
    spelt = (
        [name if level is None else f"{name}\0{level}" for name, level in cs] for cs in (have, want)
    )
    matching, names = match_names(*spelt), {name for name, _ in want}
    unseen = [have[j] for j in np.flatnonzero(matching.sum(axis=1) == 0)]
    if unseen := [column for column in unseen if schema.kind != "table" or column[0] in names]:
        example = "=".join(part for part in unseen[0] if part is not None)
        message = f"features that training never saw are ignored: {len(unseen)}, such as {example}"
        warnings.warn(message, DualjaxWarning, stacklevel=2)
    return matrix @ matching


def aligned_log(log: Log, schema: Schema, items: np.ndarray, decay: float) -> Log:
    """The log in a policy's own columns and items, both matched by name."""
    if log.schema == schema and np.array_equal(log.items, items):
        return log
    log = one_user_per_context(log) if schema.user else log
    place = lookup(as_ids(items), as_ids(log.items))
    if (unknown := place[log.action] < 0).any():
        item = log.items[log.action[unknown.argmax()]]
        raise InputError(f"the log shows the item {str(item)!r}, which the policy does not know")
    matching = match_names(as_ids(log.items), as_ids(items))
    return replace(
        log,
        contexts=aligned_contexts(log, schema, decay),
        action=place[log.action].astype(np.int32),
        allowed=None if log.allowed is None else (log.allowed @ matching).astype(bool),
        logging=None if log.logging is None else log.logging @ matching,
        items=items,
        schema=schema,
        views=None,  # the contexts above have their decay already
    )


def _rows(values: Any, name: str) -> HostMatrix:
    """A lone vector counts as one row."""
    is_vector = getattr(values, "ndim", None) == 1 or (
        isinstance(values, list | tuple) and len(values) > 0 and np.isscalar(values[0])
    )
    return as_matrix(np.reshape(values, (1, -1)) if is_vector else values, name)


def as_ids(items: np.ndarray) -> list[str]:
    return items.astype(str).tolist()


def match_names(have: Sequence[str], want: Sequence[str]) -> sparse.csr_array:
    """[have, want] 1 where the names are equal."""
    column = lookup(want, have).astype(np.int32)
    rows = np.flatnonzero(column >= 0).astype(np.int32)
    ones = np.ones(len(rows), np.float32)
    return sparse.csr_array((ones, (rows, column[rows])), shape=(len(have), len(want)))
