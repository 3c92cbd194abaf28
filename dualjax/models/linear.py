"""The papers' model."""

from typing import NamedTuple

import numpy as np

from dualjax.base.aliases import Array, Scalar
from dualjax.models import starts
from dualjax.models.protocol import Inputs


class Linear(NamedTuple):
    """The papers' model: `contexts @ weights + bias`.

    Attributes:
        weights: [features, items].
        bias: One number, as in the papers, or [items] intercepts.
        head: `weights`.
        penalised: `weights`.

    Example:
        >>> model = models.Linear(weights=np.zeros((10, 10)), bias=-4.0)
        >>> dualjax.Policy.from_params(model, log).probabilities(np.ones(10))[0, :3]
        array([0.1, 0.1, 0.1])

    Internal: `accepts_sparse`.
    """

    weights: Array
    bias: Scalar

    @classmethod
    def start(
        cls,
        n_features: int,
        n_items: int,
        seed: int = 0,
        *,
        intercept: bool = False,
        mean_reward: float = 0.5,
    ) -> "Linear":
        """Random weights. With the defaults, they are those that `fit` starts from on view counts.

        Args:
            n_features: The width of a context.
            n_items: The size of the catalogue.
            seed: Of the random weights.
            intercept: Whether each item has a bias of its own.
            mean_reward: What the bias starts by predicting, with `intercept`.

        Example:
            >>> models.Linear.start(3, 10).weights.shape
            (3, 10)
        """
        random = np.random.default_rng(seed)
        bias = starts.uniform(random, (), n_features)
        weights = starts.uniform(random, (n_features, n_items), n_features)
        return cls(weights, starts.level(mean_reward, n_items, True) if intercept else bias)

    def embed(self, contexts: Inputs) -> Inputs:
        """The last layer's inputs: the contexts as they are.

        Args:
            contexts: [rows, features].
        """
        return contexts

    @property
    def head(self) -> Array:
        return self.weights

    @property
    def penalised(self) -> tuple[Array, ...]:
        return (self.weights,)

    @property
    def accepts_sparse(self) -> bool:
        return True
