"""The features along which each item gets slopes, and the shape of their prior."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dualjax.data.arrays import HostMatrix
from dualjax.data.encoder import Encoder
from dualjax.data.examples import Examples
from dualjax.data.log import Log
from dualjax.data.scaling import Scaling, learn_scaling
from dualjax.models.feature_maps import Hinges, Projection
from dualjax.solve import priors
from dualjax.solve.likelihood import Likelihood
from dualjax.solve.posterior import ItemGaussian, Posterior, Rest, rest_of

HESSIAN_BUDGET = 20_000_000  # items x features^2
PASS_BUDGET = 1e11  # events x features^2
LAZY_FROM = 20_000_000  # contexts x features


class Embedding(NamedTuple):
    """Users have a total variance of 1, and viewed items a variance of 1 along every axis."""

    encoder: np.ndarray  # [inputs, rank]: a user is `scaled context @ encoder`
    items: np.ndarray | None = None  # [items, rank]: user . item ranks the next organic view
    popularity: np.ndarray | None = None  # [items] the average user's appetite, standardised


class Design(NamedTuple):
    features: Any  # a map whose first feature is 1, and whose others are centred
    n_inputs: int
    group: np.ndarray  # these two as in an `ItemGaussian`
    mean_basis: np.ndarray
    rest: tuple[Rest, ...] = ()

    def prior(self, fit: Likelihood) -> Posterior:
        gaussian = replace(ItemGaussian.of(self.group, self.mean_basis), rest=self.rest)
        return priors.of_slopes(self.features, self.n_inputs, gaussian, fit)


@dataclass(frozen=True)
class _LazyInputs:
    """Rows are scaled as they are asked for, which spares a copy of a large log."""

    raw: np.ndarray
    scaling: Scaling
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.raw), self.width

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.scaling(self.raw[rows])


def scaled(log: Log, decay: float = 1.0) -> tuple[Encoder, Examples]:
    """Square roots of shares of views, which tame heavy users and popular items; else z-scores."""
    scaling = learn_scaling(log, "sqrt" if log.schema.kind == "views" else "standard", decay)
    encoder, is_dense = Encoder.of(log, scaling), isinstance(log.contexts, np.ndarray)
    if is_dense and log.contexts.size > LAZY_FROM and log.views is None:
        return encoder, Examples.of(log, _LazyInputs(log.contexts, scaling, encoder.widths[0]))
    return encoder, Examples.encoded(log, encoder)


def affordable_width(log: Log) -> int:
    """The most features that a regression can afford on this log."""
    affordable = min(HESSIAN_BUDGET / log.n_items, PASS_BUDGET / len(log)) ** 0.5
    return int(np.clip(affordable, 4, 512))


def plain_design(log: Log, inputs: HostMatrix, seed: int = 0, max_width: int = 512) -> Design:
    """The scaled inputs, or their principal axes where they are view counts or too many."""
    width = min(12 if log.schema.kind == "views" else 512, max_width, affordable_width(log))
    if (n_inputs := inputs.shape[1]) > width:
        axes, mean = principal_axes(inputs, width, seed), np.asarray(_sample(inputs).mean(axis=0))
        design = embedded_design(inputs, log.n_items, Embedding(axes))
        return design._replace(rest=rest_of(None, mean, axes, 1))
    # Numbers and categories each get a prior of their own.
    group = 1 + (np.arange(n_inputs) >= len(log.schema.numeric))
    return _design(inputs, np.eye(n_inputs), group, np.zeros((log.n_items, n_inputs + 1, 0)))


def embedded_design(
    inputs: HostMatrix, n_items: int, embedding: Embedding, n_counts: int = 0
) -> Design:
    """Ties an item's clicks to its organic views, as strongly as the log bears out.

    The prior mean of its intercept follows its popularity, and that of its slopes its factors.
    `n_counts` adds the most viewed items' own counts, tied by the effect of seeing an item again.
    """
    rank, usage = embedding.encoder.shape[1], np.asarray(_sample(inputs).mean(axis=0))
    top = np.argsort(-usage, kind="stable")[:n_counts]
    picks = np.zeros((inputs.shape[1], len(top)), np.float32)
    picks[top, np.arange(len(top))] = 1
    mean_basis = np.zeros((n_items, 1 + rank + len(top), 3))
    if embedding.items is not None and embedding.popularity is not None:
        # Popularity is the weaker clue: people click what they would not have found themselves.
        mean_basis[:, 0, 0] = embedding.popularity / 2
        mean_basis[:, 1 : 1 + rank, 1] = embedding.items
    mean_basis[top, 0, 2], mean_basis[top, 1 + rank + np.arange(len(top)), 2] = usage[top], 1
    group = np.repeat([1, 2], [rank, len(top)])
    return _design(inputs, np.hstack([embedding.encoder, picks]), group, mean_basis)


def hinged_design(design: Design, inputs: HostMatrix, n_hinges: int, seed: int = 0) -> Design:
    """Adds random hinges relu(u . (x - an example)) to a design, for curves and interactions."""
    x, random = design.features.scores(_sample(inputs)), np.random.default_rng(seed)
    # Directions between examples follow the data, however many of the features are idle.
    # Each is a blend of four, with the spread of one, so that no visitor's row is stored.
    first, second = x[random.integers(0, len(x), (4, 2, n_hinges))].sum(axis=0) / 2
    direction = (first - second).T
    direction /= np.maximum((x[:10_000] @ direction).std(axis=0), 1e-6)
    offset = -np.einsum("hi,ih->h", (first + second) / 2, direction)
    centre = np.maximum(x @ direction + offset, 0).mean(axis=0)
    return design._replace(
        features=Hinges(design.features, direction, offset, centre),
        group=np.append(design.group, np.full(n_hinges, 3)),
        mean_basis=np.pad(design.mean_basis, ((0, 0), (0, n_hinges), (0, 0))),
    )


def principal_axes(x: HostMatrix, rank: int, seed: int = 0) -> np.ndarray:
    """[features, rank] the directions in which the rows vary most, by subspace iteration."""
    x = _sample(x)
    mean = np.asarray(x.mean(axis=0), np.float32)
    basis = np.random.default_rng(seed).normal(size=(x.shape[1], min(2 * rank, x.shape[1])))
    for _ in range(5):
        axes = np.linalg.qr(basis)[0].astype(np.float32)
        projected = x @ axes - mean @ axes
        basis = x.T @ projected
    leading = np.linalg.eigh(projected.T @ projected)[1][:, ::-1][:, :rank]
    return unit_variance(axes @ leading, x)


def unit_variance(basis: np.ndarray, x: HostMatrix) -> np.ndarray:
    """Scaled so that the variances of `x @ basis` add up to 1."""
    spread = np.sqrt((_sample(x) @ basis.astype(float)).var(axis=0).sum())
    return (basis / (spread if spread > 1e-12 else 1)).astype(np.float32)


def _design(
    inputs: HostMatrix, basis: np.ndarray, group: np.ndarray, mean_basis: np.ndarray
) -> Design:
    centre = np.asarray(_sample(inputs).mean(axis=0, dtype=float)) @ basis
    features = Projection.with_constant((None,), basis, centre)
    return Design(features, inputs.shape[1], np.append(0, group), mean_basis)


def _sample(x: HostMatrix) -> HostMatrix:
    return x[:: max(1, x.shape[0] // 100_000)]
