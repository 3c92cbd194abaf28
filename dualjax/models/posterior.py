"""How sure a model is of each item's score."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dualjax.models.factors import Projection
from dualjax.models.protocol import Inputs, Model
from dualjax.models.updated import Updated


@dataclass(frozen=True, eq=False)
class Posterior:
    """A normal distribution of each item's coefficients on 1 and a few factors.

    Their log-likelihood is taken to be information . t - t' hessian t / 2, which adds up over logs.
    Coefficients describe scores in units of `unit`, less `level`.
    """

    basis: np.ndarray  # these two make a `Projection`
    centre: np.ndarray
    group: np.ndarray  # [k] the factors of one group share a prior's variance
    mode: np.ndarray  # [items, 1 + k]
    hessian: np.ndarray  # [items, 1 + k, 1 + k]
    information: np.ndarray  # [items, 1 + k]
    ties: np.ndarray  # [items, 1 + k, 0 or 1] a direction for the prior's mean
    prior_variance: np.ndarray  # [1 + k]
    unit: np.ndarray  # of the rewards; 0 if scores are logits
    level: np.ndarray
    table: np.ndarray  # [3, last inputs, items] the hessian, information and prior variance of each

    def factors(self, model: Model, inputs: Inputs) -> np.ndarray:
        """[rows, 1 + k]"""
        if isinstance(model, Updated):
            inputs, model = model.base_inputs(inputs), model.base
        found = np.asarray(Projection(self.basis, self.centre)(model, inputs))
        return np.column_stack([np.ones(len(found), np.float32), found])

    def deviations(self, model: Model, inputs: Inputs) -> np.ndarray:
        """[rows, items]"""
        x, (n_items, width) = self.factors(model, inputs), self.mode.shape
        variance = np.empty((len(x), n_items), np.float32)
        size = 1 + 2**22 // (n_items * width)
        for first in range(0, len(x), size):
            spread = (x[first : first + size] @ self._roots).reshape(-1, n_items, width)
            variance[first : first + size] = np.einsum("rak,rak->ra", spread, spread)
        if isinstance(model, Updated) and len(model.table):
            last, (hessian, _, prior) = model.last_inputs(inputs), self.table
            variance += (last * last) @ (prior / (1 + prior * hessian))
        return np.sqrt(variance) * (self.unit or np.float32(1))

    @cached_property
    def _roots(self) -> np.ndarray:
        """[1 + k, items x (1 + k)] square roots of the covariances."""
        precision = self.hessian + np.diag(1 / self.prior_variance.astype(float))
        roots = np.linalg.inv(np.linalg.cholesky(precision))
        return roots.transpose(2, 0, 1).reshape(len(self.prior_variance), -1).astype(np.float32)
