"""The libraries that are slow to import, each loaded at its first use.

A process that only serves needs none of them, so every module on its way takes them from here. Such
a module also imports `annotations` from `__future__`, lest a type hint count as a use.
"""

import sys
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

import wrapt

if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
    import pandas as pd
    import pyarrow as pa
    import pyarrow.compute as pc
    import tqdm
    from scipy import optimize, special, stats
    from scipy.sparse import csgraph
else:
    jax, jnp, pd, pa, pc, tqdm = map(
        wrapt.lazy_import, ("jax", "jax.numpy", "pandas", "pyarrow", "pyarrow.compute", "tqdm")
    )
    optimize, special, stats, csgraph = (
        wrapt.lazy_import(f"scipy.{name}")
        for name in ("optimize", "special", "stats", "sparse.csgraph")
    )

__all__ = ["csgraph", "jax", "jnp", "optimize", "pa", "pc", "pd", "special", "stats", "tqdm"]
Record = TypeVar("Record", bound=type)


def pytree(kind: Record) -> Record:
    """Registers a dataclass with JAX, now or whenever the program imports that."""

    def register(jax: ModuleType) -> None:
        if hasattr(kind, "tree_flatten"):
            jax.tree_util.register_pytree_node_class(kind)
        else:
            jax.tree_util.register_dataclass(kind)

    wrapt.register_post_import_hook(register, "jax")
    return kind


def is_jax(x: object) -> bool:
    """Whether it is an array or a tracer of JAX's."""
    return "jax" in sys.modules and isinstance(x, jax.Array)
