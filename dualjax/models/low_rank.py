"""A linear model with few parameters."""

from typing import NamedTuple

from dualjax.base.aliases import Array, Scalar
from dualjax.base.backend import held
from dualjax.models import starts
from dualjax.models.protocol import Inputs


class LowRank(NamedTuple):
    """`contexts @ encoder @ weights + bias`, with rank x (features + items) parameters.

    Attributes:
        encoder: [features, rank].
        weights: [rank, items]; or [rank, item features], which the items then share.
        bias: One number, or [items] intercepts.
        item_features: None, or [items, item features]. Training leaves them as they are.
        head: [rank, items] `weights`, through `item_features` if there are any.
        penalised: `encoder` and `weights`.

    Example:
        >>> dualjax.fit(log, "log_cb", model="low_rank", rank=2).params.encoder.shape
        (10, 2)

    Internal: `accepts_sparse`.
    """

    encoder: Array
    weights: Array
    bias: Scalar
    item_features: Array | None = None

    @classmethod
    def start(
        cls,
        n_features: int,
        n_items: int,
        seed: int = 0,
        *,
        rank: int = 16,
        item_features: Array | None = None,
        intercept: bool = False,
        mean_reward: float = 0.5,
    ) -> "LowRank":
        """Random weights, as `fit` starts from.

        Args:
            n_features: The width of a context.
            n_items: The size of the catalogue.
            seed: Of the random weights.
            rank: The number of factors.
            item_features: [items, item features], if the items are to share their weights.
            intercept: Whether each item has a bias of its own.
            mean_reward: What the bias starts by predicting.

        Example:
            >>> models.LowRank.start(3, 10, rank=2).weights.shape
            (2, 10)
        """
        random, encoder = starts.first_layer(seed, n_features, rank)
        width = n_items if item_features is None else item_features.shape[1]
        weights = starts.uniform(random, (rank, width), rank) / 10
        return cls(encoder, weights, starts.level(mean_reward, n_items, intercept), item_features)

    def embed(self, contexts: Inputs) -> Inputs:
        """The last layer's inputs: [rows, rank] factors.

        Args:
            contexts: [rows, features].
        """
        return contexts @ self.encoder

    @property
    def head(self) -> Array:
        if self.item_features is None:
            return self.weights
        return self.weights @ held(self.item_features).T

    @property
    def penalised(self) -> tuple[Array, ...]:
        return self.encoder, self.weights

    @property
    def accepts_sparse(self) -> bool:
        return True
