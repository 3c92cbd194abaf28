"""Hashes of a log's events, by which a policy recognises its training rows in another log.

They are stored in policy files, so they must never change.
"""

import hashlib
import unicodedata
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dualjax.data.arrays import HostMatrix
from dualjax.data.log import Log
from dualjax.data.merge import scramble
from dualjax.data.schema import Schema

MAX_SKETCH = 2**19  # events, at 8 bytes each
N_STRETCHES = 16  # of consecutive events, which stand for a longer log
OUTCOME_BITS = 24


class Sketch(NamedTuple):
    hashes: np.ndarray  # [events] in the log's order
    n_events: int  # in the log, which may be more

    @property
    def is_whole(self) -> bool:
        return len(self.hashes) == self.n_events


def sketch(log: Log, schema: Schema) -> Sketch:
    if len(log) <= MAX_SKETCH:
        return Sketch(event_hashes(log, schema), len(log))
    size = MAX_SKETCH // N_STRETCHES
    starts = np.linspace(0, len(log) - size, N_STRETCHES).astype(int)
    rows = (starts[:, None] + np.arange(size)).ravel()
    return Sketch(event_hashes(log.select(rows), schema), len(log))


def event_hashes(log: Log, schema: Schema) -> np.ndarray:
    """[events] 40 bits of the features that `schema` has, by name; 16 of the item, the reward and
    the weight; and 8 of the reward alone."""
    known = {(name.casefold(), level) for name, level in schema.columns if name != schema.user}
    columns = [(name.casefold(), level) for name, level in log.schema.columns]
    factors = np.array([_name_hash(c) if c in known else 0 for c in columns], np.uint64)
    context = scramble(_weighted_bits(log.contexts, factors))[log.context]
    outcome = np.array([_name_hash((str(item), None)) for item in log.items], np.uint64)[log.action]
    reward = scramble(_bits(log.reward))
    count = np.ones(1) if log.declared.weight_kind == "sampling" else log.count
    outcome = scramble(scramble(outcome + reward) + _bits(count))
    return context << OUTCOME_BITS | outcome >> 48 << 8 | reward >> 56


def _weighted_bits(matrix: HostMatrix, factors: np.ndarray) -> np.ndarray:
    """[rows] a linear hash, to which a 0 adds nothing, so that dense and sparse rows agree."""
    if sparse.issparse(matrix):
        entries = _bits(matrix.data) * factors[matrix.indices]
        return np.diff(np.append(np.uint64(0), np.cumsum(entries))[matrix.indptr])
    blocks = np.array_split(matrix, 1 + matrix.size // 2**17)
    return np.concatenate([_bits(block) @ factors for block in blocks])


def _bits(values: np.ndarray) -> np.ndarray:
    """Without the last digits, which saving as text may change, and without the sign of 0."""
    plain = np.where(values == values, values, np.inf).astype(np.float32) + np.float32(0)
    return ((plain.view(np.uint32) + 128) >> 8).astype(np.uint64)


def _name_hash(column: tuple[str, str | None]) -> int:
    text = "\0".join(part for part in column if part is not None)
    spelling = unicodedata.normalize("NFC", text).encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(spelling, digest_size=8).digest(), "little") | 1
