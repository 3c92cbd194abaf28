"""A smooth curve through a few remembered contexts."""

from typing import NamedTuple

import numpy as np

from dualjax.base.aliases import Array, Scalar
from dualjax.models.protocol import Inputs


class Kernel(NamedTuple):
    """`exp(-distance to each landmark / sqrt(2)) @ weights + bias`"""

    landmarks: Array  # [features, landmarks]
    weights: Array  # [landmarks, outputs]
    bias: Scalar

    def embed(self, contexts: Inputs) -> Inputs:
        lengths = (contexts * contexts).sum(axis=1)[:, None] + (self.landmarks**2).sum(axis=0)
        half = lengths / 2 - contexts @ self.landmarks
        xp = half.__array_namespace__()
        # The floor keeps rounding from making a square negative, and a root's slope finite.
        return xp.exp(-xp.sqrt(xp.maximum(half, np.float32(1e-6))))

    @property
    def head(self) -> Array:
        return self.weights

    @property
    def penalised(self) -> tuple[Array, ...]:
        return (self.weights,)

    def scores(self, inputs: Inputs) -> Array:
        return self.embed(inputs) @ self.weights + self.bias
