"""How sure a model is of each item's score."""

from typing import NamedTuple

import numpy as np

from dualjax.models.protocol import Inputs, Model, hidden


class Posterior(NamedTuple):
    """A normal distribution of each item's coefficients on a few factors, around the model's own.

    The factors of a context are 1, and then `embed(context) @ basis - centre`.
    """

    basis: np.ndarray  # [hidden, k]
    centre: np.ndarray  # [k]
    hessian: np.ndarray  # [items, 1 + k, 1 + k] what the log says; it adds up over logs
    prior_variance: np.ndarray  # [1 + k]

    def factors(self, model: Model, inputs: Inputs) -> np.ndarray:
        """[rows, 1 + k]"""
        found = np.asarray(hidden(model, inputs) @ self.basis) - self.centre
        return np.column_stack([np.ones(len(found), np.float32), found])

    def covariance(self) -> np.ndarray:
        """[items, 1 + k, 1 + k]"""
        return np.linalg.inv(self.hessian + np.diag(1 / self.prior_variance.astype(float)))

    def deviations(self, model: Model, inputs: Inputs) -> np.ndarray:
        """[rows, items]"""
        x, covariance = self.factors(model, inputs), self.covariance()
        pairs = np.einsum("ri,rj->rij", x, x).reshape(len(x), covariance[0].size)
        return np.sqrt(pairs @ covariance.reshape(len(covariance), -1).T)
