"""Padding batches to a few shapes, so that they share compiled programs and can be stacked."""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from scipy import sparse

from dualjax.base.aliases import PyTree
from dualjax.base.errors import InputError
from dualjax.data.examples import Examples
from dualjax.packing.batch import Batch, to_batch

# What pads each field. None repeats the last row, whose context is sure to allow its action.
_FILL = {"context": None, "action": None, "propensity": 1} | dict.fromkeys(
    ["reward", "count", "block", "row", "column", "value", "left", "offset"], 0
)
_OPTIONAL = {
    "propensity": "propensities",
    "allowed": "allowed items",
    "logging": "whole logging distributions",
}


def to_batches(many: Sequence[Examples], *, merge: bool = True, linear: bool = True) -> list[Batch]:
    """Unpadded batches that differ in nothing but their lengths."""
    first = many[0]
    for number, other in enumerate(many):
        if (other.n_inputs, other.n_items) != (first.n_inputs, first.n_items):
            raise InputError(
                "logs that go together must have equal numbers of items and of features: log 0 has "
                f"{first.n_items} and {first.n_inputs}, and log {number} has {other.n_items} and "
                f"{other.n_inputs}"
            )
        for name, what in _OPTIONAL.items():
            if (getattr(other, name) is None) != (getattr(first, name) is None):
                raise InputError(
                    "logs that go together must hold the same kinds of columns: of logs 0 and "
                    f"{number}, only one has {what}"
                )
    if len({sparse.issparse(each.inputs) for each in many}) > 1:
        many = [replace(each, inputs=sparse.csr_array(each.inputs)) for each in many]
    return [to_batch(each, merge=merge, linear=linear) for each in many]


def pad_alike(batches: Sequence[Batch], min_lengths: Sequence[int] | None = None) -> list[Batch]:
    """Pads batches to one shape: `min_lengths` where they fit, and else the next padded length."""
    needed = longest(batches)
    floors = [0] * len(needed) if min_lengths is None else min_lengths
    sizes = [low if low >= n else padded_length(n) for n, low in zip(needed, floors, strict=True)]
    return [_pad(batch, sizes) for batch in batches]


def stack(trees: Sequence[PyTree]) -> PyTree:
    """Pytrees of one shape as one, with a leading axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def longest(batches: Sequence[Batch]) -> list[int]:
    """The greatest length, among these batches, of each array that padding extends."""
    lengths = [
        [
            len(leaf) if _field(path) in _FILL else 0
            for path, leaf in jax.tree.leaves_with_path(batch)
        ]
        for batch in batches
    ]
    return np.max(lengths, axis=0).tolist()


def padded_length(length: float) -> int:
    """The next of four sizes per doubling, as a multiple of 32."""
    return 32 * math.ceil(2 ** (math.ceil(4 * math.log2(max(length, 32))) / 4) / 32)


def _field(path: jax.tree_util.KeyPath) -> str:
    return next(key.name for key in reversed(path) if hasattr(key, "name"))


def _pad(batch: Batch, sizes: Sequence[int]) -> Batch:
    leaves, structure = jax.tree.flatten_with_path(batch)
    padded = []
    for (path, leaf), size in zip(leaves, sizes, strict=True):
        if (name := _field(path)) in _FILL:
            fill = leaf[-1] if _FILL[name] is None else _FILL[name]
            extra = np.full((size - len(leaf), *leaf.shape[1:]), fill, leaf.dtype)
            leaf = np.concatenate([leaf, extra])
        padded.append(leaf)
    return jax.tree.unflatten(structure, padded)
