"""The rule of pessimistic ridge."""

from typing import NamedTuple

from dualjax.base.aliases import Array
from dualjax.models.protocol import Inputs


class LowerBound(NamedTuple):
    """A linear score less the length of `(contexts, 1) @ spread[:, item]`.

    It is solved in closed form, so no loss takes it.
    """

    weights: Array  # [features, items]
    bias: Array  # [items]
    spread: Array  # [features + 1, items, features + 1]

    def scores(self, inputs: Inputs) -> Array:
        flat = self.spread.reshape(len(self.spread), -1)
        error = (inputs @ flat[:-1] + flat[-1]).reshape(-1, *self.spread.shape[1:])
        return inputs @ self.weights + self.bias - (error**2).sum(2) ** 0.5
