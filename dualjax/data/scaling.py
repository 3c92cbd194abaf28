"""Raw contexts as a matrix of inputs: the same code in training, simulation and serving."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import sparse

from dualjax.base.aliases import Array
from dualjax.base.errors import InputError
from dualjax.base.lazy import is_jax, pytree
from dualjax.data.arrays import HostMatrix, bad_rows, gap_columns
from dualjax.data.log import Log

COUNT_SCALES = ("share", "sqrt", "log")


@pytree
@dataclass(frozen=True)
class Scaling:
    """`(scale(x) - shift) * factor @ embedding`, on NumPy, SciPy or JAX matrices.

    `decay` acts before all this, when views are counted. So does `fill`, which stands in for NaN;
    each of the columns `gaps` also gains a 0/1 column at the end, which says where it did. With
    a `length`, each row is scaled to that after `factor`. The outputs of `tail` come last.
    """

    scale: str = field(default="raw", metadata={"static": True})
    decay: float = field(default=1.0, metadata={"static": True})
    shift: Array | None = None  # [features]
    factor: Array | None = None  # [features]
    embedding: Array | None = None  # [features, k]
    fill: Array | None = None  # [features]
    gaps: Array | None = None  # [columns with gaps]
    length: float = field(default=0.0, metadata={"static": True})
    limit: float = field(default=0.0, metadata={"static": True})  # of an input's size; 0 for none
    columns: Array | None = None  # [features] the raw columns that it reads; None for all
    tail: "Scaling | None" = None  # of the columns that came later, such as ids and new levels

    def __call__(self, x: HostMatrix) -> HostMatrix:
        if self.tail is not None:
            is_one = x.shape[0] == 1 and not sparse.issparse(x)  # it should not wait for SciPy
            x = x if is_one else sparse.csr_array(x)
            parts = [replace(self, tail=None)(x), self.tail(x)]
            return np.hstack(parts) if is_one else sparse.hstack([*map(sparse.csr_array, parts)])
        if self.columns is not None:
            x = x[:, self.columns]
        if self.fill is not None:
            x = _filled(x, self.fill, self.gaps)
        if self.scale in ("share", "sqrt"):
            total = x.sum(axis=1)
            x = x * (1 / (total + (total == 0)))[:, None]
        if self.scale == "sqrt":
            x = x.sqrt() if sparse.issparse(x) else x.__array_namespace__().sqrt(x)
        if self.scale == "log":
            x = x.log1p() if sparse.issparse(x) else x.__array_namespace__().log1p(x)
        if self.shift is not None:
            x = _shifted(x, self.shift)
        if self.factor is not None:
            x = x * self.factor[None]
        if self.length:
            x = x * (self.length * ((x * x).sum(axis=1) + 1e-30) ** -0.5)[:, None]
        if sparse.issparse(x):
            x = x.tocsr()
        if self.limit and sparse.issparse(x):
            x = x.minimum(self.limit).maximum(-self.limit)
        elif self.limit:
            x = x.clip(-self.limit, self.limit)
        return x if self.embedding is None else x @ self.embedding

    @property
    def is_identity(self) -> bool:
        """Whether it leaves complete contexts as they are."""
        steps = self.shift, self.factor, self.embedding, self.gaps, self.columns, self.tail
        is_plain = self.scale == "raw" and not (self.length or self.limit)
        return is_plain and all(step is None for step in steps)

    def check(self, contexts: HostMatrix) -> None:
        if self.fill is None and len(gap_columns(contexts)):
            row = bad_rows(contexts).argmax()
            raise InputError(
                f"contexts, row {row}: a value is missing, and this policy fills no gaps"
            )
        if self.scale in COUNT_SCALES and bad_rows(contexts, lambda x: ~(x < 0)).any():
            raise InputError(f"scale={self.scale!r} is for counts, and a feature is negative")

    def width(self, n_features: int) -> int:
        """How many inputs it makes of so many features."""
        n_own = n_features if self.columns is None else len(self.columns)
        n_own += 0 if self.gaps is None else len(self.gaps)
        n_own = n_own if self.embedding is None else self.embedding.shape[1]
        return n_own + (0 if self.tail is None else self.tail.width(n_features))


def learn_scaling(log: Log, scale: str, decay: float = 1.0) -> Scaling:
    if decay != 1 and log.views is None:
        raise InputError("decay needs the order of each user's views, and this log has none")
    encoder = Scaling(scale, float(decay))
    if log.schema.kind == "table":
        gaps = gap_columns(log.contexts)
        encoder = replace(encoder, fill=_means(log.contexts), gaps=gaps if len(gaps) else None)
    encoder.check(log.contexts)
    if scale != "standard":
        return encoder
    x, n_numeric = recent_counts(log, decay), len(log.schema.numeric)
    x = encoder(x if sparse.issparse(x) else x[:: max(1, len(x) // 200_000)])
    if sparse.issparse(x):
        # Centring would fill in the zeros, and a rare column's deviation says little of its size.
        squares = np.bincount(x.indices, x.data.astype(float) ** 2, x.shape[1])
        mean = None
        spread = np.sqrt(squares / np.maximum(np.bincount(x.indices, None, x.shape[1]), 1))
    else:
        sample = x.astype(float)
        mean, spread = sample.mean(0).astype(np.float32), sample.std(0)
        spread[spread <= 1e-6 * np.abs(mean)] = 0
    spread[n_numeric:] = 1  # categories stay a unit apart, however rare
    factor = 1 / np.where(spread > 1e-30, spread, np.inf)  # a constant column tells nothing
    return replace(encoder, shift=mean, factor=factor.astype(np.float32))


def _means(x: HostMatrix) -> np.ndarray:
    """[features] of the values that are there, in a sample of the rows."""
    x = x[:: max(1, x.shape[0] // 200_000)]
    if sparse.issparse(x):
        total = np.bincount(x.indices, np.nan_to_num(x.data), x.shape[1])
        n_gaps = np.bincount(x.indices, np.isnan(x.data), x.shape[1])
    else:
        total, n_gaps = np.nansum(x, axis=0, dtype=float), np.isnan(x).sum(axis=0)
    return (total / np.maximum(x.shape[0] - n_gaps, 1)).astype(np.float32)


def _shifted(x: HostMatrix, shift: Array) -> HostMatrix:
    """A sparse matrix stays sparse if few of its columns move."""
    if not sparse.issparse(x):
        return x - shift
    if 4 * np.count_nonzero(shift) > len(shift):
        return x.toarray() - shift
    ones = sparse.csr_array(np.ones((x.shape[0], 1), np.float32))
    return x - ones @ sparse.csr_array(shift[None])


def _filled(x: HostMatrix, fill: Array, gaps: Array | None) -> HostMatrix:
    if gaps is None and not is_jax(x) and not len(gap_columns(x)):
        return x  # spares a copy of a large log
    if not sparse.issparse(x):
        xp = x.__array_namespace__()
        filled = xp.where(xp.isnan(x), fill, x)
        return filled if gaps is None else xp.hstack([filled, xp.isnan(x[:, gaps])])
    filled, flags = x.copy(), x[:, [] if gaps is None else gaps]
    filled.data = np.where(np.isnan(x.data), fill[x.indices], x.data)
    flags.data = np.isnan(flags.data).astype(np.float32)
    flags.eliminate_zeros()
    return sparse.hstack([filled, flags], format="csr")


def recent_counts(log: Log, decay: float) -> HostMatrix:
    """The log's contexts, with older views weighted down if `decay` asks for it."""
    if decay == 1 or log.views is None:
        return log.contexts
    return log.views.counts(log.n_features, decay)
