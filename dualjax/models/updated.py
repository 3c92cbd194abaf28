"""A model with what later logs have added to it."""

from typing import NamedTuple

import numpy as np

from dualjax.base.aliases import Array
from dualjax.models.factors import Projection
from dualjax.models.protocol import Inputs, Model, scores


class Updated(NamedTuple):
    """`base's scores + factors @ slopes + last inputs @ table + bias`

    The base stays as it was fitted. It reads the first inputs, and gives new items a score of 0.
    """

    base: Model
    n_base_inputs: int
    basis: Array  # these two make a `Projection`
    centre: Array
    slopes: Array  # [k, items]
    table: Array  # [last inputs, items] for words, ids and new levels, which few factors miss
    bias: Array  # [items]

    def base_inputs(self, inputs: Inputs) -> Inputs:
        return inputs if inputs.shape[1] == self.n_base_inputs else inputs[:, : self.n_base_inputs]

    def last_inputs(self, inputs: Inputs) -> Inputs:
        return inputs[:, inputs.shape[1] - len(self.table) :]

    def embed(self, contexts: Inputs) -> Inputs:
        known = scores(self.base, own := self.base_inputs(contexts))
        total = Projection(self.basis, self.centre)(self.base, own) @ self.slopes
        if n_new := total.shape[1] - known.shape[1]:
            known = known.__array_namespace__().pad(known, ((0, 0), (0, n_new)))
        return total + known + (self.last_inputs(contexts) @ self.table if len(self.table) else 0)

    @property
    def head(self) -> Array:
        return np.eye(np.size(self.bias), dtype=np.float32)

    @property
    def penalised(self) -> tuple[Array, ...]:
        return *self.base.penalised, self.slopes, self.table

    def scores(self, inputs: Inputs) -> Array:
        return self.embed(inputs) + self.bias
