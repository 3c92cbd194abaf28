"""The terms of an `Additive` model. Each has one array of `weights`, and runs in NumPy and in JAX.

`variance` gives what independent normal weights add to the variance of a score, but for the part
that is equal for all items, which changes no ranking.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dualjax.base.aliases import Array, Scalar
from dualjax.base.backend import held, take
from dualjax.base.feature_rows import FeatureRows, dot, is_grid, within
from dualjax.base.lazy import pytree
from dualjax.models.feature_maps import mapped
from dualjax.models.protocol import Inputs

SIDES = ("visitor", "item", "pair")
MAX_PRODUCTS = 128  # of two rows' entries; with more, the visitor's are summed first


def static(**settings: Any) -> Any:
    """A field of a pytree that is no leaf."""
    return field(metadata={"static": True}, **settings)


@dataclass(frozen=True, eq=False)
class Term:
    weights: Array

    @property
    def penalised(self) -> tuple[Array, ...]:
        return (self.weights,)

    def times(self, factor: float) -> Self:
        """The term whose scores are so many times as large."""
        return replace(self, weights=self.weights * np.float32(factor))

    @cached_property
    def _is_zero(self) -> bool:
        weights = self.weights
        return not weights.size or (isinstance(weights, np.ndarray) and not weights.any())


@pytree
@dataclass(frozen=True, eq=False)
class Bias(Term):
    """One number for all pairs."""

    def score_pairs(self, *inputs: FeatureRows) -> Array:
        return self.weights

    def variance(self, variance: Array, *inputs: FeatureRows) -> Scalar:
        return 0.0

    @property
    def penalised(self) -> tuple[Array, ...]:
        return ()


@pytree
@dataclass(frozen=True, eq=False)
class Main(Term):
    """`inputs @ weights`, of one of the `SIDES`."""

    side: int = static()

    def score_pairs(self, *inputs: FeatureRows) -> Scalar:
        return (inputs[self.side] @ self.weights[:, None])[..., 0] if len(self.weights) else 0.0

    def variance(self, variance: Array, *inputs: FeatureRows) -> Scalar:
        return Main(variance, 0).score_pairs(inputs[self.side].squared()) if self.side else 0.0


@pytree
@dataclass(frozen=True, eq=False)
class Cross(Term):
    """`visitor's inputs @ weights @ those of another side`, at a cost that follows their entries
    and not their widths. The weights may end before the rarest columns do."""

    side: int = static()

    def score_pairs(self, *inputs: FeatureRows) -> Scalar:
        left, right, weights = inputs[0], inputs[self.side], self.weights
        if self._is_zero:
            return 0.0
        if left.row is None and right.row is None and is_grid(left.block, right.block):
            return (right @ (left @ weights)[:, 0].T)[0].T
        n_left, n_right = left.block.shape[-1], right.block.shape[-1]
        total = dot(left @ weights[:, :n_right], right.numbers) if n_right else 0.0
        if not right.column.shape[-1]:
            return total
        total = total + dot(left.numbers, right.entries_times(weights[:n_left].T))
        row, ours = within(*left.entries, weights.shape[0])
        column, theirs = within(*right.entries, weights.shape[1])
        if row.shape[-1] * column.shape[-1] > MAX_PRODUCTS and row.ndim == column.ndim:
            table = left.entries_times(weights)
            cells = table.__array_namespace__().take_along_axis(table, column, axis=-1)
            return total + (cells * theirs).sum(-1)
        cells = take(weights.ravel(), row[..., :, None] * weights.shape[1] + column[..., None, :])
        return total + (cells * ours[..., :, None] * theirs[..., None, :]).sum((-2, -1))

    def variance(self, variance: Array, *inputs: FeatureRows) -> Scalar:
        return Cross(variance, 1).score_pairs(inputs[0].squared(), inputs[self.side].squared())


@pytree
@dataclass(frozen=True, eq=False)
class Factors(Term):
    """`(visitor's inputs @ left) . (item's inputs @ right)`, with `left` above `right`."""

    n_left: int = static()

    @classmethod
    def of(cls, left: Array, right: Array) -> "Factors":
        return cls(left.__array_namespace__().vstack([left, right]), len(left))

    @property
    def towers(self) -> tuple[Array, Array]:
        return self.weights[: self.n_left], self.weights[self.n_left :]

    def score_pairs(self, visitors: FeatureRows, items: FeatureRows, *_: FeatureRows) -> Scalar:
        left, right = self.towers
        is_idle = self._is_zero or not (left.size and right.size)
        return 0.0 if is_idle else dot(visitors @ left, items @ right)

    def variance(self, variance: Array, *inputs: FeatureRows) -> Scalar:
        if not all(tower.size for tower in self.towers):
            return 0.0
        left, right = (rows @ tower for rows, tower in zip(inputs, self.towers, strict=False))
        sides = zip(inputs, Factors(variance, self.n_left).towers, strict=False)
        of_left, of_right = (rows.squared() @ tower for rows, tower in sides)
        return dot(of_left, right**2 + of_right) + dot(left**2, of_right)

    def times(self, factor: float) -> Self:
        return Term.times(self, factor**0.5)  # type: ignore[return-value]


@pytree
@dataclass(frozen=True, eq=False)
class Slopes(Term):
    """`features(inputs[:, first:stop]) @ weights + bias`: a cross of the visitor and the item's id.

    No solver moves the features, and Newton's leaves the bias alone too.
    """

    bias: Array  # [items]
    features: Any = None  # a feature map; None for the inputs themselves
    first: int = static(default=0)
    stop: int | None = static(default=None)

    def embed(self, contexts: Inputs) -> Inputs:
        is_whole = self.first == 0 and self.stop in (None, contexts.shape[1])
        x = mapped(self.features, contexts if is_whole else contexts[:, self.first : self.stop])
        return held(x)

    @property
    def head(self) -> Array:
        return self.weights

    def variance(self, variance: Array, inputs: Inputs) -> Array:
        x = self.embed(inputs)
        return (x * x) @ variance

    def times(self, factor: float) -> Self:
        return replace(Term.times(self, factor), bias=self.bias * np.float32(factor))  # type: ignore[return-value]


def main_effects(bias: Any, *weights: Array) -> dict[str, Term]:
    return {"bias": Bias(bias)} | {SIDES[j]: Main(w, j) for j, w in enumerate(weights)}
