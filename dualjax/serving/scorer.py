"""The numerical part of a policy: the same in the simulator and in serving."""

from typing import NamedTuple

import jax

from dualjax.base.aliases import Array
from dualjax.data.arrays import HostMatrix
from dualjax.data.encoder import Encoder
from dualjax.models.protocol import Model, Scoring, scores


class Scorer(NamedTuple):
    """Raw contexts -> [rows, items] scores, as a pytree."""

    encoder: Encoder
    params: Model | Scoring

    def __call__(self, contexts: HostMatrix | jax.Array) -> Array:
        with jax.default_matmul_precision("highest"):
            return scores(self.params, self.encoder(contexts))
