"""Any tree of our records, or a user's own model, as JSON and named arrays.

Nothing is pickled, and loading imports nothing and calls no constructor. A description can only
name our classes, NamedTuples and dataclasses that the program has already imported, and functions
of `jax.nn`. Any other model is restored into an example of it, which the caller supplies.
"""

import dataclasses
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from dualjax.base.aliases import PyTree
from dualjax.base.errors import InputError
from dualjax.base.lazy import jax
from dualjax.base.trees import Parts, is_array
from dualjax.models.protocol import trainable

Json: TypeAlias = Any

ADVICE = "pass an instance of it, of the same sizes, as load_policy(path, model=...)"
_SEQUENCES = {"list": list, "tuple": tuple}


class Writer:
    """It gathers `arrays` by their paths in the tree. One that occurs twice is stored once."""

    def __init__(self, classes: Mapping[str, type]) -> None:
        self.names = {kind: name for name, kind in classes.items()}
        self.arrays: dict[str, np.ndarray] = {}
        self._paths: dict[int, tuple[str, object]] = {}  # the object keeps its id from reuse

    def describe(self, node: PyTree, path: str | None) -> Json:
        """Without a path, inside a user's model, it gives only the shapes of arrays, and raises a
        TypeError at what JSON cannot stand for."""

        def within(children: Any) -> dict[str, Json]:
            return {k: self.describe(v, path and f"{path}/{k}") for k, v in children}

        if node is None or type(node) in (bool, int, float, str):
            return node
        if type(node) in _SEQUENCES.values():
            return {type(node).__name__: [*within(enumerate(node)).values()]}
        if type(node) is dict and all(type(key) is str for key in node):
            return {"dict": within(node.items())}
        if path is None and is_array(node):
            return {"shape": node.shape, "dtype": str(node.dtype)}
        if path is not None and type(node) not in self.names:
            return self._leaf(node, path)
        if (names := field_names(type(node))) is None:
            return {"function": _activation_name(node)}
        fields = within((name, getattr(node, name)) for name in names)
        return {"class": self._name(type(node)), "fields": fields}

    def _leaf(self, node: Any, path: str) -> Json:
        if sparse.issparse(node):
            table = sparse.csr_array(node)
            arrays = table.data, table.indices, table.indptr
            return {"csr": self.describe(arrays, path), "size": table.shape}
        if is_array(node) and node.dtype.kind in "UO":
            return {"text": node.tolist()}
        if is_array(node):
            stored = self._paths.setdefault(id(node), (path, node))[0]
            self.arrays[stored] = np.asarray(node)
            return {"array": stored}
        try:
            tree = self.describe(node, None)
        except TypeError:
            tree = None
        parts = Parts.of(node)
        leaves = [a if is_array(a) else np.asarray(a) for a in parts.weights + parts.fixed]
        return {"own": self._name(type(node)), "tree": tree, "leaves": self.describe(leaves, path)}

    def _name(self, kind: type) -> str:
        return self.names.get(kind) or f"{kind.__module__}:{kind.__qualname__}"


@dataclasses.dataclass(frozen=True)
class Reader:
    classes: Mapping[str, type]
    arrays: Mapping[str, np.ndarray]
    given: object  # None, a model's class, or an instance whose arrays are to be replaced

    def build(self, node: Json) -> PyTree:
        match node:
            case {"array": path}:
                return self.arrays[path]
            case {"shape": shape, "dtype": dtype}:  # an empty stand-in
                return np.broadcast_to(np.zeros((), dtype), shape)
            case {"text": values}:
                return np.array(values, str)
            case {"csr": parts, "size": size}:
                (table := sparse.csr_array(self.build(parts), tuple(size))).check_format()
                return table
            case {"function": name}:
                return _activations()[name]
            case {"dict": children}:
                return {key: self.build(child) for key, child in children.items()}
            case {"own": name, "tree": tree, "leaves": leaves}:
                return self.own_model(name, tree, self.build(leaves))
            case {"class": name, "fields": fields}:
                return self._record(name, {k: self.build(child) for k, child in fields.items()})
            case dict():
                [(kind, children)] = node.items()
                return _SEQUENCES[kind](map(self.build, children))
        return node

    def own_model(self, name: str, tree: Json, stored: list[Any]) -> PyTree:
        """`stored` holds its floats, and then its other arrays."""
        examples = [*getattr(self.given, "terms", {}).values(), self.given]
        named = (each for each in examples if type(each).__name__ == name.split(":")[-1])
        if (example := next(named, self.given)) is not None and not isinstance(example, type):
            parts = Parts.of(trainable(example))
        elif tree is None:
            raise InputError(f"its model, {name}, holds functions or objects of its own; {ADVICE}")
        else:
            parts = Parts.of(self.build(tree))
        if [np.shape(leaf) for leaf in parts.weights + parts.fixed] != [a.shape for a in stored]:
            shapes = ", ".join(str(array.shape) for array in stored)
            raise InputError(f"its model, {name}, has arrays of shapes {shapes}; {ADVICE}")
        cut = len(parts.weights)
        return dataclasses.replace(parts, weights=stored[:cut], fixed=stored[cut:]).join()

    def _record(self, name: str, fields: dict[str, Any]) -> PyTree:
        kind = self.classes.get(name) or self._imported_class(name)
        if tuple(fields) != field_names(kind):
            raise InputError(f"{name} had the fields {', '.join(fields)} when it was saved")
        if issubclass(kind, tuple):
            return tuple.__new__(kind, fields.values())
        instance: object = object.__new__(kind)
        for field, value in fields.items():
            object.__setattr__(instance, field, value)
        return instance

    def _imported_class(self, name: str) -> type:
        (module, _, path), given = name.partition(":"), self.given
        if isinstance(given, type) and given.__name__ == path.rpartition(".")[2]:
            return given
        # A class from a script or a notebook may since have moved into the module of the given one.
        for home in (module, *([] if given is None else [given.__module__])):
            found: object = sys.modules.get(home)
            for part in path.split("."):
                found = getattr(found, "__dict__", {}).get(part)
            if isinstance(found, type) and field_names(found) is not None:
                return found
        raise InputError(
            f"its model needs the class {name}, which this program has not imported; import it "
            "first, or name it with model="
        )


def field_names(kind: type) -> tuple[str, ...] | None:
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return getattr(kind, "_fields", None) if issubclass(kind, tuple) else None


def _activations() -> dict[str, Any]:
    return {n: f for n, f in vars(jax.nn).items() if callable(f) and not n.startswith("_")}


def _activation_name(function: Any) -> str:
    for name, known in _activations().items():
        if function is known:
            return name
    with suppress(Exception):  # Equinox ends its networks with a private `lambda x: x`
        if function(marker := object()) is marker:
            return "identity"
    raise TypeError(f"{function!r} has no description")
