"""Parameter pytrees. Each scores items as `embed(contexts) @ head + bias`.

`bias` is one number, as in the papers, or an intercept per item. The same code runs on a batch in
JAX and, when a policy serves, on NumPy and SciPy matrices.
"""

from typing import Any, NamedTuple

import jax

__all__ = ["MLP", "Linear", "LowRank"]


class Linear(NamedTuple):
    """The papers' model: `contexts @ weights + bias`."""

    weights: Any  # [features, items]
    bias: Any

    def embed(self, contexts: Any) -> Any:
        return contexts

    @property
    def head(self) -> Any:
        return self.weights

    @property
    def penalised(self) -> tuple[Any, ...]:
        return (self.weights,)


class LowRank(NamedTuple):
    """`contexts @ encoder @ weights + bias`, with rank x (features + items) parameters.

    With `item_features`, which training leaves as they are, items share their parameters.
    """

    encoder: Any  # [features, rank]
    weights: Any  # [rank, items], or [rank, item features]
    bias: Any
    item_features: Any = None  # [items, item features]

    def embed(self, contexts: Any) -> Any:
        return contexts @ self.encoder

    @property
    def head(self) -> Any:
        if self.item_features is None:
            return self.weights
        return self.weights @ jax.lax.stop_gradient(self.item_features).T

    @property
    def penalised(self) -> tuple[Any, ...]:
        return self.encoder, self.weights


class MLP(NamedTuple):
    """One hidden layer: `relu(contexts @ encoder + offset) @ weights + bias`."""

    encoder: Any  # [features, rank]
    offset: Any  # [rank]
    weights: Any  # [rank, items]
    bias: Any

    def embed(self, contexts: Any) -> Any:
        hidden = contexts @ self.encoder + self.offset
        return hidden * (hidden > 0)

    @property
    def head(self) -> Any:
        return self.weights

    @property
    def penalised(self) -> tuple[Any, ...]:
        return self.encoder, self.weights


class LowerBound(NamedTuple):
    """Pessimistic ridge's rule: a linear score less the length of `(contexts, 1) @ spread[item]`.

    It is solved in closed form, so no loss takes it.
    """

    weights: Any  # [features, items]
    bias: Any  # [items]
    spread: Any  # [features + 1, items, features + 1]


def scores(params: Any, contexts: Any) -> Any:
    """[contexts, items]"""
    if isinstance(params, LowerBound):
        flat = params.spread.reshape(len(params.spread), -1)
        error = (contexts @ flat[:-1] + flat[-1]).reshape(-1, *params.spread.shape[1:])
        return contexts @ params.weights + params.bias - (error**2).sum(2) ** 0.5
    return params.embed(contexts) @ params.head + params.bias
