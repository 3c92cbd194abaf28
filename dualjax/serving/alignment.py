"""Features in a policy's own columns, matched by name."""

import numpy as np
from scipy import sparse

from dualjax.base.errors import InputError, warn_of
from dualjax.data.arrays import HostMatrix
from dualjax.data.catalogue import FeatureTable
from dualjax.data.identities import with_user_feature
from dualjax.data.log import Log
from dualjax.data.names import lookup
from dualjax.data.scaling import recent_counts
from dualjax.data.schema import BAGS, IMPLIED, Schema

Columns = list[tuple[str, str | None]]  # as a `Schema` lists them


def aligned_contexts(log: Log, schema: Schema, decay: float = 1.0) -> HostMatrix:
    """[log's contexts, schema's columns]

    If the schema knows users by their ids, no two users may share a context. Implied columns are 0.
    """
    if schema.user and schema.user not in log.schema.categorical:
        log = with_user_feature(log, schema.user, schema.categorical[schema.user])
    return aligned_features(FeatureTable(recent_counts(log, decay), log.schema), schema, "feature")


def aligned_features(given: FeatureTable, schema: Schema, what: str) -> HostMatrix:
    matrix, have, want = given.values, given.schema.columns, schema.columns
    if given.schema.kind != schema.kind:
        raise InputError(
            f"the policy reads {schema.kind} contexts; the log has {given.schema.kind}"
        )
    if have == want:
        return matrix
    absent = _absent(given.schema, schema, what)
    if schema.width > 4 * given.schema.width + 64:
        matrix = sparse.csr_array(matrix)
    if schema.kind == "table":
        if "position" in schema.categorical and "position" not in given.schema.categorical:
            top = np.ones((matrix.shape[0], 1), np.float32)  # every event is in the first slot
            matrix = sparse.hstack([sparse.csr_array(matrix), top], format="csr")
            have.append(("position", schema.categorical["position"][0]))
        have, want = ([(name.casefold(), level) for name, level in cs] for cs in (have, want))
        present = {(name, level is None) for name, level in have}
        optional = {name.casefold() for name in (*schema.forms, *absent)}
        for name, level in want:
            if (name, level is None) not in present and name not in optional:
                kind = "numeric" if level is None else "categorical"
                raise InputError(f"the policy needs the {kind} {what} {name!r}; the log has none")
    place = _places(have, want, schema)
    unseen = [have[j] for j in np.flatnonzero(place < 0)]
    if schema.kind == "table":  # new columns, words and tags are no surprise
        names = {name for name, _ in want} - {name.casefold() for name in schema.forms}
        unseen = [(name, level) for name, level in unseen if name in names]
    if unseen:
        example = "=".join(part for part in unseen[0] if part is not None)
        warn_of([f"{what}s that training never saw are ignored: {len(unseen)}, such as {example}"])
    matrix = matrix @ ones_at(place, len(want))
    if not (gaps := [schema.starts[name] for name in absent if name in schema.numeric]):
        return matrix
    blank = np.zeros((1, len(want)), np.float32)
    blank[0, gaps] = np.nan
    return matrix + sparse.csr_array(blank)[np.zeros(matrix.shape[0], int)]


def _absent(given: Schema, schema: Schema, what: str) -> list[str]:
    """The dates, sets and texts that a log lacks. One that it read in another way is refused."""
    ours, theirs = (
        {n.casefold(): each.forms.get(n, "") for n in (*each.numeric, *each.categorical)}
        for each in (schema, given)
    )
    for name in ours.keys() & theirs.keys():
        forms = ours[name], theirs[name]
        if forms[0] != forms[1] and (forms[0] not in BAGS[:2] or forms[1] not in (*BAGS[:2], "")):
            one, other = (f"as a {form or 'plain value'}" for form in forms)
            raise InputError(
                f"the policy reads the {what} {name!r} {one}, and the log {other}; read the log "
                "with like= the policy"
            )
    absent = [n for n, f in schema.forms.items() if f not in IMPLIED and n.casefold() not in theirs]
    warn_of([f"the log has no {what} {name!r}; it counts as empty" for name in absent[:1]])
    # A key that no row of an object has is a gap, as it is where only some rows lack it.
    objects = {name.partition(".")[0] for name in theirs if "." in name and schema.kind == "table"}
    keys = (n for n in schema.starts if n.casefold().partition(".")[0] in objects)
    return absent + [name for name in keys if name.casefold() not in theirs]


def as_ids(items: np.ndarray) -> list[str]:
    return [*map(str, items.tolist())]  # five times as fast as NumPy's own conversion


def _places(have: Columns, want: Columns, schema: Schema) -> np.ndarray:
    """[have] where `want` has a number of the same name, or that column's level; or else -1."""
    column, wanted = np.full(len(have), -1), _by_field(want)
    # Ids stay apart, and the spellings of a category do not.
    ids = {name.casefold() for name in (*schema.forms, schema.user or "")}
    for field, (places, names) in _by_field(have).items():
        to, known = wanted.get(field, ([], []))
        place = lookup(known, names, apart=field is None or field in ids)
        column[places] = np.array([*to, -1])[place]
    return column


def _by_field(columns: Columns) -> dict[str | None, tuple[list[int], list[str]]]:
    """The places and names of each column's levels, and under None those of the numbers."""
    found: dict[str | None, tuple[list[int], list[str]]] = {}
    for j, (name, level) in enumerate(columns):
        places, names = found.setdefault(None if level is None else name, ([], []))
        places.append(j)
        names.append(name if level is None else level)
    return found


def ones_at(column: np.ndarray, width: int) -> sparse.csr_array:
    """A product with it moves each column to its new place, or drops it if that is -1."""
    rows = np.flatnonzero(column >= 0).astype(np.int32)
    entries = np.ones(len(rows), np.float32), (rows, column[rows].astype(np.int32))
    return sparse.csr_array(entries, shape=(len(column), width))
