"""Padding batches to a few shapes, so that they share compiled programs and can be stacked."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import jax
import numpy as np
from scipy import sparse

from dualjax.base.aliases import PyTree
from dualjax.base.errors import InputError
from dualjax.data.examples import Examples
from dualjax.data.merge import merge_events
from dualjax.packing.batch import Batch, Layout, to_batch
from dualjax.packing.sections import cut

# What pads each field. None repeats the last row, whose context is sure to allow its action, and
# whose side data a loss can take.
_FILL = (
    {"context": None, "action": None, "place": None, "propensity": 1, "listed": -1}
    | dict.fromkeys(["reward", "count", "block", "row", "column", "value", "left", "offset"], 0)
    | dict.fromkeys(["item", "is_open", "chance", "position"], 0)
    | dict.fromkeys(["per_event", "per_context", "per_pair"])
)
_OPTIONAL = {
    "propensity": "propensities",
    "allowed": "allowed items",
    "logging": "whole logging distributions",
    "listed": "pages",
}


def to_batches(
    many: Sequence[Examples],
    *,
    merge: bool = True,
    linear: bool = True,
    unread: Collection[str] = (),
    n_sections: int = 1,
) -> list[Batch]:
    """Unpadded batches that differ in nothing but their lengths: `n_sections` for each log.

    `unread` may name `pairs` and `bands`, which are then left out. That can only cost time.
    """
    first = many[0]
    for number, other in enumerate(many):
        if (other.n_inputs, other.n_items) != (first.n_inputs, first.n_items):
            raise InputError(
                "logs that go together must have equal numbers of items and of features: log 0 has "
                f"{first.n_items} and {first.n_inputs}, and log {number} has {other.n_items} and "
                f"{other.n_inputs}; pack them like= a policy"
            )
        for name, what in _OPTIONAL.items():
            if (getattr(other, name) is None) != (getattr(first, name) is None):
                raise InputError(
                    "logs that go together must hold the same kinds of columns: of logs 0 and "
                    f"{number}, only one has {what}"
                )
        if _side_shapes(other) != _side_shapes(first):
            raise InputError(
                f"logs that go together must hold the same side data: log 0 has "
                f"{_side_shapes(first)}, and log {number} has {_side_shapes(other)}"
            )
    if len({sparse.issparse(each.inputs) for each in many}) > 1:
        many = [replace(each, inputs=sparse.csr_array(each.inputs)) for each in many]
    if merge:
        many = [merge_events(each) for each in many]
    many = [section for each in many for section in cut(each, n_sections)]
    # Strips reorder the rows, which is harmless only once they are merged.
    layout = Layout.of(many) if merge and linear else Layout()
    layout = layout._replace(bands=0) if "bands" in unread else layout
    linear = linear and "pairs" not in unread
    return [to_batch(each, merge=False, linear=linear, layout=layout) for each in many]


def _side_shapes(examples: Examples) -> dict[str, tuple[object, ...]]:
    kinds = examples.side._asdict().items()
    return {name: (kind, *a.shape[1:]) for kind, arrays in kinds for name, a in arrays.items()}


def pad_alike(
    batches: Sequence[Batch], min_lengths: Mapping[str, int] | None = None
) -> list[Batch]:
    """Pads batches to one shape: `min_lengths` where they fit, and else the next padded length."""
    shapes = padded_shapes(batches, min_lengths)
    return [pad_to(batch, shapes) for batch in batches]


def padded_shapes(
    batches: Sequence[Batch], min_lengths: Mapping[str, int] | None = None
) -> list[tuple[int, ...]]:
    """Of each array. Batches may also differ in their most candidates, slots or entries."""
    needed = longest(batches)
    floors = {name: (min_lengths or {}).get(name, 0) for name in needed}
    sizes = [floors[name] if floors[name] >= n else padded_length(n) for name, n in needed.items()]
    leaves = zip(*map(jax.tree.leaves, batches), strict=True)
    largest = (np.max([np.shape(leaf) for leaf in same], axis=0).astype(int) for same in leaves)
    axes = (_long_axis(path) for path, _ in jax.tree.leaves_with_path(batches[0]))
    return [
        (*shape[:axis], size, *shape[axis + 1 :])
        for size, shape, axis in zip(sizes, largest, axes, strict=True)
    ]


def stack(trees: Sequence[PyTree]) -> PyTree:
    """Pytrees of one shape as one, with a leading axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def longest(batches: Sequence[Batch]) -> dict[str, int]:
    """The greatest length, among these batches, of each array that padding extends, by its path."""
    lengths = [
        [
            leaf.shape[_long_axis(path)] if _field(path) in _FILL else 0
            for path, leaf in jax.tree.leaves_with_path(batch)
        ]
        for batch in batches
    ]
    names = (jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(batches[0]))
    return dict(zip(names, np.max(lengths, axis=0).tolist(), strict=True))


def padded_length(length: float, per_doubling: int = 4) -> int:
    """The next of so many sizes per doubling, as a multiple of 32.

    Twice a length pads to twice its size, so rows and their strips still match once padded.
    """
    step = max(2 ** int(math.log2(max(length, 1))) // per_doubling, 32)
    return step * math.ceil(max(length, 1) / step)


def _field(path: jax.tree_util.KeyPath) -> str:
    return next(key.name for key in reversed(path) if hasattr(key, "name"))


def _long_axis(path: jax.tree_util.KeyPath) -> int:
    """The axis that grows with the log. Bands have their number before it."""
    return int(jax.tree_util.GetAttrKey("stacked") in path)


def pad_to(batch: Batch, shapes: Sequence[tuple[int, ...]]) -> Batch:
    leaves, structure = jax.tree.flatten_with_path(batch)
    padded = []
    for (path, leaf), shape in zip(leaves, shapes, strict=True):
        if (name := _field(path)) in _FILL:
            widths = [(0, size - n) for size, n in zip(shape, leaf.shape, strict=True)]
            how = {"mode": "edge"} if _FILL[name] is None else {"constant_values": _FILL[name]}
            leaf = np.pad(leaf, widths, **how)  # type: ignore[call-overload]
        padded.append(leaf)
    return jax.tree.unflatten(structure, padded)
