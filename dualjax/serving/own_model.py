"""A user's own model in a policy file: its arrays, and a description of the tree around them.

Nothing is pickled, and loading imports nothing and calls no constructor. The description can only
name NamedTuples and dataclasses that the program has already imported, and functions of `jax.nn`.
Any other model is restored into an example of it, which the caller supplies.
"""

import dataclasses
import math
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import jax
import numpy as np

from dualjax import models
from dualjax.base.aliases import Array, PyTree
from dualjax.base.errors import InputError
from dualjax.base.trees import Parts, is_array
from dualjax.models.protocol import Model, trainable

Json: TypeAlias = Any
Probe: TypeAlias = Callable[[Any], Array]  # a model's scores of two fixed contexts

_SEQUENCES = {"list": list, "tuple": tuple}
_ACTIVATIONS = {n: f for n, f in vars(jax.nn).items() if callable(f) and not n.startswith("_")}
_ADVICE = "pass an instance of it, of the same sizes, as load_policy(path, model=...)"


def take_apart(model: Model, probe: Probe) -> tuple[Json, dict[str, np.ndarray]]:
    """The header's entry and the arrays. `check` lets a loader notice that the code has changed."""
    parts = Parts.of(model)
    try:
        tree = _describe(model)
    except TypeError:
        tree = None
    arrays = {str(j): np.asarray(leaf) for j, leaf in enumerate(parts.weights + parts.fixed)}
    entry = {"class": _name(type(model)), "tree": tree, "arrays": len(arrays)}
    return entry, arrays | {"check": _sample_scores(model, probe)}


def rebuild(entry: Json, arrays: Mapping[str, np.ndarray], probe: Probe, given: object) -> Model:
    """`given` is None, the model's class, or an instance whose arrays are to be replaced."""
    name = entry["class"]
    stored: list[Array] = [arrays[str(j)] for j in range(entry["arrays"])]
    if given is not None and not isinstance(given, type):
        parts = Parts.of(trainable(given))
    elif entry["tree"] is None:
        raise InputError(f"its model, {name}, holds functions or objects of its own; {_ADVICE}")
    else:
        parts = Parts.of(_build(entry["tree"], given))
    if [np.shape(leaf) for leaf in parts.weights + parts.fixed] != [a.shape for a in stored]:
        shapes = ", ".join(str(array.shape) for array in stored)
        raise InputError(f"its model, {name}, has arrays of shapes {shapes}; {_ADVICE}")
    cut = len(parts.weights)
    model = dataclasses.replace(parts, weights=stored[:cut], fixed=stored[cut:]).join()
    try:
        now, then = _sample_scores(model, probe), arrays["check"]
        is_same = np.allclose(now, then, 1e-3, 1e-3 * np.abs(np.nan_to_num(then)).max(), True)
    except (AttributeError, TypeError, ValueError):
        is_same = False
    if not is_same:
        raise InputError(
            f"its model, {name}, no longer scores as it did when it was saved; if its code is the "
            f"same, {_ADVICE}"
        )
    return model


def _sample_scores(model: Model, probe: Probe) -> np.ndarray:
    return np.asarray(probe(model))[:, :64]


def _describe(node: PyTree) -> Json:
    """Raises TypeError at what JSON cannot stand for."""
    if node is None or type(node) in (bool, int, str):
        return node
    if type(node) is float and math.isfinite(node):
        return node
    if is_array(node):
        return {"shape": node.shape, "dtype": str(node.dtype)}
    if type(node) in _SEQUENCES.values():
        return {type(node).__name__: [_describe(child) for child in node]}
    if type(node) is dict and all(type(key) is str for key in node):
        return {"dict": {key: _describe(child) for key, child in node.items()}}
    if (names := _field_names(type(node))) is not None:
        fields = {name: _describe(getattr(node, name)) for name in names}
        return {"class": _name(type(node)), "fields": fields}
    return {"function": _activation_name(node)}


def _activation_name(function: Any) -> str:
    for name, known in _ACTIVATIONS.items():
        if function is known:
            return name
    with suppress(Exception):  # Equinox ends its networks with a private `lambda x: x`
        if function(marker := object()) is marker:
            return "identity"
    raise TypeError(f"{function!r} has no description")


def _build(node: Json, given: type | None) -> PyTree:
    """The tree, with empty stand-ins for its arrays."""
    if not isinstance(node, dict):
        return node
    if "shape" in node:
        return np.broadcast_to(np.zeros((), node["dtype"]), node["shape"])
    if "function" in node:
        return _ACTIVATIONS[node["function"]]
    if "dict" in node:
        return {key: _build(child, given) for key, child in node["dict"].items()}
    if "class" not in node:
        [(kind, children)] = node.items()
        return _SEQUENCES[kind](_build(child, given) for child in children)
    kind = _imported_class(node["class"], given)
    fields = {name: _build(child, given) for name, child in node["fields"].items()}
    if tuple(fields) != _field_names(kind):
        raise InputError(f"{node['class']} had the fields {', '.join(fields)} when it was saved")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    instance: object = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def _imported_class(name: str, given: type | None) -> type:
    if name in models.STORED:
        return models.STORED[name]
    module, _, path = name.partition(":")
    if given is not None and given.__name__ == path.rpartition(".")[2]:
        return given
    # A class from a script or a notebook may since have moved into the module of the given one.
    for home in (module, *([] if given is None else [given.__module__])):
        found: object = sys.modules.get(home)
        for part in path.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found, type) and _field_names(found) is not None:
            return found
    raise InputError(
        f"its model needs the class {name}, which this program has not imported; import it first, "
        "or name it with model="
    )


def _field_names(kind: type) -> tuple[str, ...] | None:
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return getattr(kind, "_fields", None) if issubclass(kind, tuple) else None


def _name(kind: type) -> str:
    ours = (name for name, stored in models.STORED.items() if stored is kind)
    return next(ours, None) or f"{kind.__module__}:{kind.__qualname__}"
