"""What a log has said about the weights of an `Additive` model, term by term.

The log-likelihood of a term's weights w is taken to be `information . w - w' hessian w / 2`. Both
add up over logs, so they stand in for the events in the next update.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from dualjax.base.aliases import Array, Scalar
from dualjax.models.additive import Additive
from dualjax.models.feature_maps import mapped
from dualjax.models.terms import Slopes
from dualjax.solve.likelihood import Likelihood

SLOTS = "slots"  # the name of the Gaussian of the position bias


@dataclass(frozen=True, eq=False)
class Gaussian:
    """Independent normal weights. All three arrays have the shape of the weights."""

    hessian: np.ndarray
    information: np.ndarray
    prior_variance: np.ndarray

    @classmethod
    def blank(cls, shape: tuple[int, ...]) -> "Gaussian":
        return cls(*(np.zeros(shape, np.float32) for _ in range(3)))

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.hessian, self.information, self.prior_variance

    def times(self, share: float) -> Self:
        """As if each event had counted so many times."""
        return replace(self, hessian=share * self.hessian, information=share * self.information)

    def at(self, weights: np.ndarray) -> Self:
        """As if these weights had maximised the likelihood."""
        return replace(self, information=self.hessian * weights)

    def moved(self, change: np.ndarray) -> Self:
        """With the information that moves the mode so far."""
        return replace(self, information=self.information + self._inverse * change)

    def mode(self, weights: np.ndarray) -> np.ndarray:
        """Under the present prior, of weights that were the mode under an earlier one."""
        return self._variance * self.information

    def covariance_times(self, slope: Array) -> Array:
        return self._variance * slope

    def root_times(self, standard: Array) -> Array:
        """The change of the weights that is so many deviations away, along each axis."""
        return np.sqrt(self._variance) * standard

    def score_variance(self, term: Any, *inputs: Any) -> Scalar:
        return term.variance(self._variance, *inputs) if self._is_unsure else 0.0

    @cached_property
    def _is_unsure(self) -> bool:
        return bool(self._variance.any())

    @cached_property
    def _variance(self) -> np.ndarray:
        return self.prior_variance / (1 + self.prior_variance * self.hessian)

    @property
    def _inverse(self) -> np.ndarray:
        return (self._variance > 0) / np.maximum(self._variance, 1e-30)


class Rest(NamedTuple):
    """The directions of some wide inputs that their leading components leave out.

    Their slopes are not learnt, but are as unsure as those of the last component that is.
    """

    source: Any  # a feature map; None for the inputs themselves
    mean: np.ndarray  # [its outputs]
    columns: np.ndarray  # of the features that are its components
    unit: float  # the squared length of each component's axis

    def variance(self, inputs: Any, features: np.ndarray, of: "ItemGaussian") -> np.ndarray:
        """[rows, items]"""
        x = mapped(self.source, inputs)
        whole = (x * x).sum(axis=1) - 2 * (x @ self.mean) + self.mean @ self.mean
        left = np.asarray(whole - (features[:, self.columns] ** 2).sum(axis=1) / self.unit)
        prior = left.clip(0)[:, None] * self.unit * of.prior_variance[self.columns[-1]]
        return prior / (1 + prior * of.hessian[:, 0, 0] / (len(self.mean) - len(self.columns)))


def rest_of(source: Any, mean: np.ndarray, basis: np.ndarray, first: int) -> tuple[Rest, ...]:
    """If the axes, which are the features from `first` on, are fewer than the inputs."""
    columns, unit = first + np.arange(basis.shape[1]), float(np.sum(basis[:, :1] ** 2))
    return (Rest(source, mean.astype(np.float32), columns, unit),) * (0 < len(columns) < len(mean))


@dataclass(frozen=True, eq=False)
class ItemGaussian(Gaussian):
    """For each item, a normal distribution of all its `Slopes`, of which the first is an intercept.

    The hessian is [items, k, k], the information [items, k], and the prior's variance [k]. They are
    of `weights + offset`, where the offset is what the model's fixed terms give along the features.
    The prior's mean is a value that all items share, plus `prior_mean_basis @` a few more.
    """

    group: np.ndarray  # [k] the slopes of one group share a prior's variance
    prior_mean_basis: np.ndarray  # [items, k, traits] directions in which an item's traits move it
    offset: np.ndarray  # [items, k]
    rest: tuple[Rest, ...] = ()

    @classmethod
    def of(
        cls, group: np.ndarray, prior_mean_basis: np.ndarray, offset: Any = 0.0
    ) -> "ItemGaussian":
        """Before any event. A prior's variance of 0 is yet to be chosen."""
        zeros = np.zeros(prior_mean_basis.shape[:2], np.float32)
        hessian = np.zeros((*zeros.shape, len(group)), np.float32)
        offset = (zeros + offset).astype(np.float32)
        prior_mean_basis = prior_mean_basis.astype(np.float32)
        return cls(hessian, zeros, zeros[0], group, prior_mean_basis, offset)

    def at(self, weights: np.ndarray) -> Self:
        return replace(self, information=_each(self.hessian, weights.T + self.offset))

    def moved(self, change: np.ndarray) -> Self:
        pull = _each(self.hessian, change.T) + change.T / self.prior_variance
        return replace(self, information=self.information + pull)

    def mode(self, weights: np.ndarray) -> np.ndarray:
        """This prior changes too slowly to move them."""
        return weights

    def covariance_times(self, slope: Array) -> Array:
        return self.root_times(np.einsum("jai,ja->ia", self._roots, slope))

    def root_times(self, standard: Array) -> Array:
        return standard.__array_namespace__().einsum("jai,ia->ja", self._roots, standard)

    def score_variance(self, term: Slopes, *inputs: Any) -> Array:
        x, (width, n_items, _) = np.asarray(term.embed(*inputs)), self._roots.shape
        variance, roots = np.empty((len(x), n_items), np.float32), self._roots.reshape(width, -1)
        size = 1 + 2**22 // (n_items * width)
        for first in range(0, len(x), size):
            spread = (x[first : first + size] @ roots).reshape(-1, n_items, width)
            variance[first : first + size] = np.einsum("rak,rak->ra", spread, spread)
        for rest in self.rest:
            variance += rest.variance(inputs[0][:, term.first : term.stop], x, self)
        return variance

    @cached_property
    def _roots(self) -> np.ndarray:
        """[k, items, k] square roots of the covariances."""
        precision = self.hessian + np.diag(1 / self.prior_variance.astype(float))
        roots = np.linalg.inv(np.linalg.cholesky(precision))
        return np.ascontiguousarray(roots.transpose(2, 0, 1), np.float32)


def _each(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("aij,aj->ai", matrices, vectors).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Posterior:
    """A model whose terms add up to the likelihood's scores, and a Gaussian for some of them.

    A term without one is fixed.
    """

    model: Additive
    gaussians: dict[str, Gaussian]
    likelihood: Likelihood
    fields: tuple[np.ndarray, ...] = ()  # as `Encoder.fields`; a field's weights share a prior
    log_seen: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))  # [slots]

    @property
    def weights(self) -> dict[str, Any]:
        """Of the terms that are not fixed."""
        return self.model.weights(self.gaussians)

    @property
    def position_bias(self) -> np.ndarray | None:
        return np.exp(self.log_seen) if len(self.log_seen) else None

    def with_gaussians(self, gaussians: dict[str, Gaussian]) -> "Posterior":
        return replace(self, gaussians=self.gaussians | gaussians)

    def with_terms(self, **terms: Any) -> "Posterior":
        return replace(self, model=replace(self.model, terms=self.model.terms | terms))

    def times(self, share: float) -> "Posterior":
        return self.with_gaussians({name: g.times(share) for name, g in self.gaussians.items()})

    def moved(self, change: dict[str, Any]) -> "Posterior":
        """With a mode that is so far from this one's."""
        weights = {name: self.weights[name] + change[name] for name in change}
        moved = self.with_gaussians({n: self.gaussians[n].moved(change[n]) for n in change})
        return replace(moved, model=self.model.with_weights(weights))

    def deviations(self, *inputs: Any) -> np.ndarray:
        """Of the scores of these inputs."""
        terms = self.model.terms
        parts = (self.gaussians[name].score_variance(terms[name], *inputs) for name in self.weights)
        return np.sqrt(sum(parts, np.zeros((1, 1), np.float32))) * np.float32(self.model.scale)
