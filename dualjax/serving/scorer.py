"""The numerical part of a policy: the same in the simulator and in serving."""

from typing import Any, NamedTuple

import jax

from dualjax.base.aliases import Array
from dualjax.base.feature_rows import FeatureRows
from dualjax.data.arrays import HostMatrix
from dualjax.models.protocol import is_ours, scores


class Scorer(NamedTuple):
    """Raw contexts -> [rows, items] scores, as a pytree."""

    encoder: Any  # an `Encoder`; or a `PairEncoder`, and then only `pairs` scores
    params: Any  # a `Model` or a `Scoring`; or a `PairModel`

    def __call__(self, contexts: HostMatrix | jax.Array) -> Array:
        with jax.default_matmul_precision("highest"):
            return scores(self.params, self.encoder(contexts))

    def pairs(self, *inputs: FeatureRows) -> Array:
        """Our own models run in NumPy, which needs no compilation for a new shape."""
        if is_ours(self.params):
            return self.params.score_pairs(*inputs)
        with jax.default_matmul_precision("highest"):
            return self.params.score_pairs(*jax.device_put(inputs))
