"""What estimators read and what they give, in NumPy's float64 or as traced JAX arrays."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from dualjax.base.aliases import Array, Scalar
from dualjax.base.errors import InputError, listing
from dualjax.base.lazy import jax, jnp, pytree

HEAVY_SHARE = 0.36  # of the rewards, in their largest tenth; 0.33 for exponential ones
UNSEEN = 3  # clicks that may be expected where none was seen: the rule of three


class MissingSide(InputError):
    name: str


class ByName(dict[str, Any]):
    """Side data as a loss or an estimator reads it."""

    def __missing__(self, name: str) -> Any:
        has = f"only {listing(sorted(self))}" if self else "none"
        error = MissingSide(
            f"side data {name!r} is needed, and the log has {has}; see Log.with_side"
        )
        error.name = name
        raise error


@pytree
@dataclass(frozen=True, eq=False)
class Feedback:
    """What estimators read. It is a pytree, and may be built of traced arrays.

    Plain arrays are checked, and give results in float64. Under `jit`, `vmap` or `grad` the same
    formulas run in JAX, and only the shapes of traced arrays can be checked.

    Attributes:
        reward: [events] r.
        propensity: [events] p, the logger's probability of the logged item.
        target: [events] pi, the judged policy's probability of the logged item.
        predicted: [events] q, a model's reward for the logged item; or None.
        expected: [events] Q, that model's mean over the judged policy's items; or None.
        count: [events] how many events each row stands for; or None for one each.
        side: The arrays of `Log.with_side` by name, each [events, ...]: those of the event's own
            context and item.
        weight: [events] w = pi / p.

    Example:
        >>> def value(target):
        ...     return ope.ips(ope.Feedback([1, 0], [0.5, 0.5], target)).value
        >>> jax.grad(value)(jnp.array([0.2, 0.8])).tolist()
        [1.0, 0.0]

    Internal: `is_heavy`, `mean`, `n_events`, `tail`, `total`, `tree_flatten`, `tree_unflatten`,
    `unchecked`.
    """

    reward: Array
    propensity: Array
    target: Array
    predicted: Array | None = None
    expected: Array | None = None
    count: Array | None = None
    total: Scalar | None = None  # what a mean divides by, if not the sum of the counts
    side: Mapping[str, Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "side", ByName(self.side))
        names = [each.name for each in fields(self)[:-2] if getattr(self, each.name) is not None]
        xp = jnp if is_traced([getattr(self, name) for name in names]) else np
        for name in names:
            given = getattr(self, name)
            column = jnp.asarray(given, float) if is_traced(given) else np.asarray(given, float)
            is_known = isinstance(column, np.ndarray)
            n_events = column.size if name == "reward" else len(self.reward)
            if column.shape != (n_events,) or (is_known and not np.isfinite(column).all()):
                raise InputError(f"{name} must hold one finite number for each event")
            if not n_events or (is_known and name == "propensity" and column.min() <= 0):
                raise InputError("feedback needs events, each with a propensity above 0")
            object.__setattr__(self, name, xp.asarray(column))

    @classmethod
    def unchecked(cls, *columns: Scalar | None, side: Any = ()) -> "Feedback":
        """From every field, in order, as it is."""
        feedback, values = object.__new__(cls), (*columns, ByName(side))
        vars(feedback).update(zip((each.name for each in fields(cls)), values, strict=True))
        return feedback

    def tree_flatten(self) -> tuple[list[Any], None]:
        return [*(getattr(self, each.name) for each in fields(self)[:-1]), dict(self.side)], None

    @classmethod
    def tree_unflatten(cls, _: None, columns: list[Any]) -> "Feedback":
        return cls.unchecked(*columns[:-1], side=columns[-1])

    @property
    def weight(self) -> Array:
        # A JAX result is not kept: it may belong to a trace that ends before this object does.
        is_plain = namespace(self.target, self.propensity) is np
        return self._plain_weight if is_plain else self.target / self.propensity

    @property
    def n_events(self) -> Scalar:
        return len(self.reward) if self.count is None else self.count.sum()

    def mean(self, values: Scalar) -> Scalar:
        return _mean(values, self.count, self.total)

    def tail(self, weight: Scalar) -> Scalar:
        """`Values.tail` for a numerator in which each reward has this weight."""
        if namespace(weight, self) is not np:
            return 0.0  # only intervals need it, and they are not traced
        rows, spread = self._heaviest
        return np.broadcast_to(weight, self.reward.shape)[rows] * spread

    @cached_property
    def is_heavy(self) -> bool:
        return isinstance(self.reward, np.ndarray) and largest_share(self.reward) > 0

    @cached_property
    def _plain_weight(self) -> Array:
        return self.target / self.propensity

    @cached_property
    def _heaviest(self) -> tuple[np.ndarray, np.ndarray]:
        """The heaviest events, as many as hold `UNSEEN` rare outcomes at the log's own rate, and
        each row's standard deviation of reward, with the sign of those outcomes."""
        centred = self.reward - self.mean(self.reward)
        if not np.ptp(self.reward) or not (spread := float(self.mean(centred**2)) ** 0.5):
            return np.zeros(0, int), np.zeros(0)
        squares = (centred / spread) ** 2
        room = UNSEEN * float(self.mean(squares**2))  # rare clicks have a kurtosis of 1 / rate
        count = np.ones(len(centred)) if self.count is None else self.count
        lightness, n_rows = -self.weight * (count > 0), min(math.ceil(room), len(count))
        rows = np.argpartition(lightness, n_rows - 1)[:n_rows]
        rows = rows[np.argsort(lightness[rows])]
        taken = np.diff(np.minimum(np.cumsum(count[rows]), room), prepend=0)
        return rows, math.copysign(spread, self.mean(squares * centred)) * np.sqrt(taken)


class Values(NamedTuple):
    """An estimate in parts: mean(base) + mean(numerator) / mean(denominator).

    Attributes:
        numerator: [events].
        denominator: [events], or one number.
        base: [events], or one number.
        value: The estimate itself, which `jit`, `vmap` and `grad` can trace.

    Example:
        >>> float(ope.Values(np.array([3.0, 0.0]), denominator=np.array([3.0, 1.0])).value)
        0.75

    Internal: `counts`, `is_heavy`, `tail`, `total`.
    """

    numerator: Array
    denominator: Scalar = 1.0
    base: Scalar = 0.0
    # The numerator's standard deviations on the few heaviest events. Resampling cannot see that
    # noise in a log where none of them happened to be clicked.
    tail: Scalar = 0.0
    counts: Array | None = None  # these three as in `Feedback`
    total: Scalar | None = None
    is_heavy: bool = False

    @property
    def value(self) -> Scalar:
        numerator, denominator, base = (_mean(part, self.counts, self.total) for part in self[:3])
        return base + numerator / denominator


def largest_share(reward: np.ndarray) -> float:
    """The share of the largest tenth of the rewards in their sum, or 0 if their tail is light."""
    usual = np.median(reward[:: 1 + len(reward) // 10_000])
    sizes = np.abs(reward[reward != usual] - usual)
    sizes = np.sort(sizes[:: 1 + len(sizes) // 200_000])
    if len(sizes) < 2 or sizes[0] == sizes[-1]:
        return 0.0
    share = float(sizes[-math.ceil(len(sizes) / 10) :].sum() / sizes.sum())
    return share if share > HEAVY_SHARE else 0.0


def namespace(*operands: object) -> ModuleType:
    """`jax.numpy` if JAX holds any of the operands, and else `numpy`."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(operands)) else np


def is_traced(tree: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _mean(values: Scalar, count: Array | None, total: Scalar | None) -> Scalar:
    xp = namespace(values, count)
    if not np.ndim(values):
        return values
    if count is None:
        return xp.mean(values)
    return xp.sum(count * values) / (count.sum() if total is None else total)
