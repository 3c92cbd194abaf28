"""What differs between a CPU and an accelerator."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache
from threading import Lock
from typing import Any, Literal, TypeAlias

import numpy as np

from dualjax.base.aliases import Array, Scalar
from dualjax.base.lazy import is_jax, jax, jnp

Effort: TypeAlias = Literal["least", "brief", "full"]  # of the compiler
_FULL: dict[str, int | str] = {
    "xla_cpu_prefer_vector_width": 512,  # it keeps to 256 bits unless asked
    # This pass turns the sum over a gather into one over [rows, 1], which is not vectorised.
    "xla_disable_hlo_passes": "reshape-mover",
}
_BRIEF = _FULL | {
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_backend_optimization_level": 1,
}
_LEAST = _BRIEF | {
    "xla_backend_optimization_level": 0,
    "xla_disable_hlo_passes": "reshape-mover,tree_reduction_rewriter,simplify-while-loops,"
    "while-loop-invariant-code-motion,while-loop-constant-sinking",
}
_OPTIONS: dict[Effort, Any] = {"least": _LEAST, "brief": _BRIEF, "full": _FULL}
_probing = Lock()
VECTOR = 16  # floats that a CPU takes at once


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def cores() -> int:
    """The cores that this process may use. PJRT_NPROC is XLA's own way to take fewer."""
    if os.environ.get("PJRT_NPROC", "").isdigit():
        return max(1, int(os.environ["PJRT_NPROC"]))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compiler_options(effort: Effort = "full") -> dict[str, int | str]:
    """For a CPU, on which XLA's defaults cost a tenth to two fifths of a fit.

    A `brief` program runs for seconds in all, so it is compiled in a third of the time. The `least`
    effort takes a third of that again, and what is not a matrix product then runs 5 times as long.
    """
    with _probing:
        return {name: value for name, value in _OPTIONS[effort].items() if name in _known_options()}


@cache
def _known_options() -> set[str]:
    """A later XLA may have dropped some, and names one of those in its refusal."""
    options: Any = _LEAST if on_cpu() else {}  # which has every option of the others
    while options:
        try:
            jax.jit(jnp.negative).lower(0.0).compile(options)
            break
        except jax.errors.JaxRuntimeError as error:
            others = {name: value for name, value in options.items() if name not in str(error)}
            options = {} if others == options else others
    return set(options)


def brief_jit(function: Callable[..., Any], n_static: int) -> Callable[..., Any]:
    """`jax.jit` for a `brief` program. It starts no backend until it is called."""

    @cache
    def program() -> Callable[..., Any]:
        options: Any = compiler_options("brief")
        return jax.jit(function, static_argnums=range(n_static), compiler_options=options)

    return lambda *arguments: program()(*arguments)


def matmul(left: Array, right: Array) -> jax.Array:
    """A full float32 product: GPUs would otherwise round the factors to 10 bits."""
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)


def take(array: Scalar, index: Array) -> jax.Array:
    """`array[index]` for indices that the host has checked; bounds checks would double the cost."""
    if isinstance(array, np.ndarray) and isinstance(index, np.ndarray):
        return array.take(index, axis=0)  # type: ignore[return-value]
    return jnp.asarray(array).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_at(array: jax.Array, index: Array, values: Scalar) -> jax.Array:
    return array.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def held(x: Any) -> Any:
    """Without a gradient."""
    return jax.lax.stop_gradient(x) if is_jax(x) else x
