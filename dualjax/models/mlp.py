"""A network of one hidden layer."""

from typing import NamedTuple

from dualjax.base.aliases import Array, Scalar
from dualjax.models import starts
from dualjax.models.protocol import Inputs


class MLP(NamedTuple):
    """One hidden layer: `relu(contexts @ encoder + offset) @ weights + bias`.

    Attributes:
        encoder: [features, rank].
        offset: [rank].
        weights: [rank, items].
        bias: One number, or [items] intercepts.
        head: `weights`.
        penalised: `encoder` and `weights`.

    Example:
        >>> dualjax.fit(log, "log_cb", model="mlp", rank=4).params.offset.shape
        (4,)

    Internal: `accepts_sparse`.
    """

    encoder: Array
    offset: Array
    weights: Array
    bias: Scalar

    @classmethod
    def start(
        cls,
        n_features: int,
        n_items: int,
        seed: int = 0,
        *,
        rank: int = 16,
        intercept: bool = False,
        mean_reward: float = 0.5,
    ) -> "MLP":
        """Random weights, as `fit` starts from.

        Args:
            n_features: The width of a context.
            n_items: The size of the catalogue.
            seed: Of the random weights.
            rank: The number of hidden units.
            intercept: Whether each item has a bias of its own.
            mean_reward: What the bias starts by predicting.

        Example:
            >>> models.MLP.start(3, 10, rank=4).encoder.shape
            (3, 4)
        """
        random, encoder = starts.first_layer(seed, n_features, rank)
        offset = starts.uniform(random, (rank,), rank)
        weights = starts.uniform(random, (rank, n_items), rank) / 10
        return cls(encoder, offset, weights, starts.level(mean_reward, n_items, intercept))

    def embed(self, contexts: Inputs) -> Inputs:
        """The last layer's inputs: [rows, rank] hidden units.

        Args:
            contexts: [rows, features].
        """
        hidden = contexts @ self.encoder + self.offset
        return hidden * (hidden > 0)

    @property
    def head(self) -> Array:
        return self.weights

    @property
    def penalised(self) -> tuple[Array, ...]:
        return self.encoder, self.weights

    @property
    def accepts_sparse(self) -> bool:
        return True
