"""What a policy's parameters were learnt for, so that a fit which starts from them can go on.

`fit(log, loss, model=policy.params)` passes a bare pytree, which cannot say how its inputs were
scaled. So a policy notes that beside its largest array, for as long as that array lives.
"""

import weakref
from typing import NamedTuple

import jax
import numpy as np

from dualjax.base.aliases import PyTree
from dualjax.data.arrays import HostMatrix
from dualjax.data.encoder import Encoder
from dualjax.data.pair_encoder import PairEncoder
from dualjax.data.schema import Schema


class Origin(NamedTuple):
    encoder: Encoder | PairEncoder
    schema: Schema
    items: np.ndarray
    item_features: HostMatrix | None = None  # [items, ...] raw, with a `PairEncoder`


_origins: dict[int, Origin] = {}  # by the array's id


def remember(params: PyTree, origin: Origin) -> None:
    if (array := _largest(params)) is not None:
        if id(array) not in _origins:
            weakref.finalize(array, _origins.pop, id(array), None)
        _origins[id(array)] = origin


def recall(params: PyTree) -> Origin | None:
    return _origins.get(id(_largest(params)))


def _largest(params: PyTree) -> np.ndarray | None:
    arrays = [leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, np.ndarray)]
    return max((array for array in arrays if array.dtype.kind == "f"), key=np.size, default=None)
