"""From raw contexts to a model's input: the same code in training, simulation and serving."""

from dataclasses import dataclass, field, replace

import jax
import numpy as np
from scipy import sparse

from dualjax.base.aliases import Array
from dualjax.base.errors import InputError
from dualjax.data.arrays import HostMatrix, bad_rows
from dualjax.data.examples import Examples
from dualjax.data.log import Log

COUNT_SCALES = ("share", "sqrt", "log")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Encoder:
    """`(scale(x) - shift) * factor @ embedding`, on NumPy, SciPy or JAX matrices.

    `decay` acts before all this, when views are counted.
    """

    scale: str = field(default="raw", metadata={"static": True})
    decay: float = field(default=1.0, metadata={"static": True})
    shift: Array | None = None  # [features]
    factor: Array | None = None  # [features]
    embedding: Array | None = None  # [features, k]

    def __call__(self, x: HostMatrix) -> HostMatrix:
        if self.scale in ("share", "sqrt"):
            total = x.sum(axis=1)
            x = x * (1 / (total + (total == 0)))[:, None]
        if self.scale == "sqrt":
            x = x.sqrt() if sparse.issparse(x) else x.__array_namespace__().sqrt(x)
        if self.scale == "log":
            x = x.log1p() if sparse.issparse(x) else x.__array_namespace__().log1p(x)
        if self.shift is not None:
            x = (x.toarray() if sparse.issparse(x) else x) - self.shift
        if self.factor is not None:
            x = x * self.factor[None]
        if sparse.issparse(x):
            x = x.tocsr()
        return x if self.embedding is None else x @ self.embedding

    def check(self, contexts: HostMatrix) -> None:
        if self.scale in COUNT_SCALES and bad_rows(contexts, lambda x: x >= 0).any():
            raise InputError(f"scale={self.scale!r} is for counts, and a feature is negative")

    def encode(self, log: Log) -> Examples:
        return Examples.of(log, self(recent_counts(log, self.decay)))

    def width(self, n_features: int) -> int:
        """How many inputs it makes of so many features."""
        return n_features if self.embedding is None else self.embedding.shape[1]


def learn_scaling(log: Log, scale: str, decay: float = 1.0) -> Encoder:
    if decay != 1 and log.views is None:
        raise InputError("decay needs the order of each user's views, and this log has none")
    encoder = Encoder(scale, float(decay))
    encoder.check(log.contexts)
    if scale != "standard":
        return encoder
    x, n_numeric = recent_counts(log, decay), len(log.schema.numeric)
    if sparse.issparse(x):
        # Centring would fill in the zeros, and a rare column's deviation says little of its size.
        squares = np.bincount(x.indices, x.data.astype(float) ** 2, x.shape[1])
        mean, spread = (
            None,
            np.sqrt(squares / np.maximum(np.bincount(x.indices, None, x.shape[1]), 1)),
        )
    else:
        sample = x[:: max(1, len(x) // 200_000)].astype(float)
        mean, spread = sample.mean(0).astype(np.float32), sample.std(0)
        spread[spread <= 1e-6 * np.abs(mean)] = 0
    spread[n_numeric:] = 1  # categories stay a unit apart, however rare
    factor = 1 / np.where(spread > 1e-30, spread, np.inf)  # a constant column tells nothing
    return replace(encoder, shift=mean, factor=factor.astype(np.float32))


def recent_counts(log: Log, decay: float) -> HostMatrix:
    """The log's contexts, with older views weighted down if `decay` asks for it."""
    if decay == 1 or log.views is None:
        return log.contexts
    return log.views.counts(log.n_features, decay)
