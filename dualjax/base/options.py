"""The settings of a fit that change shapes or programs. Plain numbers in a loss are hparams."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dualjax.base.aliases import FilePath
from dualjax.base.errors import InputError, check_choice, check_count, check_fraction

SCALES = ("raw", "share", "sqrt", "log", "standard")
SOLVERS = ("lbfgs", "minibatch")  # ours; optax has the others


@dataclass(frozen=True, eq=False)
class Options:
    """Described in docs/methods.md. None leaves the choice to the log's kind and size."""

    seed: int = 0
    scale: str | None = None
    decay: float = 1.0
    embedding: int = 0
    estimate_propensity: bool = False

    model: object = (
        None  # a name, a function that makes a model, or a model or policy to go on from
    )
    intercept: bool | None = None
    rank: int = 16
    pretrain: bool = False
    item_features: ArrayLike | None = None

    solver: Any = None  # a name, an optax optimiser, or a function that makes one
    max_iterations: int = 200
    precondition: bool | None = None
    warm_start: bool | None = None
    devices: int | None = None
    epochs: int = 50
    batch_size: int | None = None
    learning_rate: float = 0.01
    holdout: float = 0.1
    negatives: int = 0
    checkpoint: FilePath | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        if self.scale is not None:
            check_choice("scale", self.scale, SCALES)
        if not (self.has_our_solver or is_optimiser(self.solver) or callable(self.solver)):
            check_choice("solver", self.solver, dict.fromkeys([*SOLVERS, *optax_optimisers()]))
        check_count("seed", self.seed, 0, 2**63 - 1)
        check_count("embedding", self.embedding, 0, 1024)
        check_count("rank", self.rank, 1, 4096)
        check_count("negatives", self.negatives, 0, 2**16)
        check_count("max_iterations", self.max_iterations)
        check_count("epochs", self.epochs)
        for name in ("batch_size", "devices"):
            if (value := getattr(self, name)) is not None:
                check_count(name, value)
        check_fraction("decay", self.decay)
        check_fraction("holdout", self.holdout)
        if self.holdout > 0.5:
            raise InputError(f"holdout must be at most 0.5, not {self.holdout}")
        if not 0 < self.learning_rate < math.inf:
            raise InputError(f"learning_rate must be above 0, not {self.learning_rate}")

    @property
    def has_our_solver(self) -> bool:
        return isinstance(self.solver, str | None) and self.solver in (None, *SOLVERS)

    def changed(self) -> dict[str, Any]:
        """The plain settings that are not at their defaults and that shape the policy."""
        plain = {
            field.name: value.item() if hasattr(value, "item") else value
            for field in fields(self)
            if field.name not in ("checkpoint", "progress", "item_features", "devices")
            and (np.isscalar(value := getattr(self, field.name)) or getattr(value, "ndim", 1) == 0)
            and value != field.default
        }
        return plain if self.solver is None else legible(plain | {"solver": self.solver})


OPTION_NAMES = tuple(field.name for field in fields(Options))


def is_optimiser(value: object) -> bool:
    """Not by its type: `optax.MultiSteps`, for one, has a class of its own."""
    return hasattr(value, "init") and hasattr(value, "update") and not isinstance(value, type)


def solver_name(solver: object) -> str:
    """What a policy records. An optimiser that is already made is two functions, with no name."""
    return solver if isinstance(solver, str) else getattr(solver, "__name__", "optax")


def legible(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With a name in place of an optimiser."""
    solver = settings.get("solver")
    is_object = is_optimiser(solver) or callable(solver)
    return {**settings, "solver": solver_name(solver)} if is_object else dict(settings)


def optax_optimisers() -> dict[str, Callable[..., Any]]:
    """The functions that make them, by name."""
    import optax  # a server starts without it

    home = optax.adam.__module__
    return {n: f for n, f in vars(optax).items() if getattr(f, "__module__", None) == home}
