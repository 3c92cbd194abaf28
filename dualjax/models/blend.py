"""A sum of several models' scores."""

from typing import NamedTuple

import numpy as np

from dualjax.base.aliases import Array, Scalar
from dualjax.models.low_rank import LowRank
from dualjax.models.protocol import Inputs, Model, scores


class Blend(NamedTuple):
    """The sum of each part's outputs times its head, and of what the user's id adds."""

    parts: tuple[Model, ...]
    heads: tuple[Array | None, ...]  # [a part's outputs, items]; None if they are scores already
    bias: Scalar  # [items]
    ids: LowRank | None = None  # reads the last columns, one for each known user

    def embed(self, contexts: Inputs) -> Inputs:
        total: Inputs = 0
        if self.ids is not None:
            cut = contexts.shape[1] - len(self.ids.encoder)
            contexts, total = contexts[:, :cut], scores(self.ids, contexts[:, cut:])
        for part, head in zip(self.parts, self.heads, strict=True):
            outputs = scores(part, contexts)
            total = total + (outputs if head is None else outputs @ head)
        return total

    @property
    def head(self) -> Array:
        return np.eye(np.size(self.bias), dtype=np.float32)

    @property
    def penalised(self) -> tuple[Array, ...]:
        pairs = zip(self.parts, self.heads, strict=True)
        own = (part.penalised if head is None else (head,) for part, head in pairs)
        return *(w for each in own for w in each), *(self.ids.penalised if self.ids else ())

    def scores(self, inputs: Inputs) -> Array:
        return self.embed(inputs) + self.bias
