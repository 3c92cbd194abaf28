"""The product of a visitor's factors and an item's."""

from typing import Any, NamedTuple

import numpy as np

from dualjax.base.aliases import Array, Scalar
from dualjax.base.feature_rows import FeatureRows
from dualjax.models import starts
from dualjax.models.terms import Factors, main_effects


class Towers(NamedTuple):
    """Two towers: `bias + x @ visitor + z @ item + p @ pair + (x @ left) . (z @ right)`

    The inputs are those of `Crosses`. Wide categories need far fewer weights here.

    Attributes:
        bias: One number.
        visitor: [visitor's inputs].
        item: [item's inputs].
        pair: [pair's inputs].
        left: [visitor's inputs, rank].
        right: [item's inputs, rank].
        penalised: All but `bias`.

    Example:
        >>> shop = sim.Shop(n_items=100).simulate("uniform", 500)
        >>> dualjax.fit(shop, "log_cb", model="towers", rank=2, prior=0.1).params.left.shape[1]
        2

    Internal: `terms`.
    """

    bias: Scalar
    visitor: Array
    item: Array
    pair: Array
    left: Array
    right: Array

    @classmethod
    def start(
        cls,
        n_features: int,
        n_items: int,
        seed: int = 0,
        *,
        n_pair_features: int = 0,
        rank: int = 16,
        mean_reward: float = 0.5,
    ) -> "Towers":
        """Small random towers, as `fit` starts from.

        Args:
            n_features: The width of a visitor's inputs.
            n_items: That of an item's.
            seed: Of the random weights.
            n_pair_features: That of a pair's.
            rank: The number of factors.
            mean_reward: What the bias starts by predicting.

        Example:
            >>> models.Towers.start(3, 10, rank=2).right.shape
            (10, 2)
        """
        random = np.random.default_rng(seed)
        zeros = (np.zeros(n, np.float32) for n in (n_features, n_items, n_pair_features))
        towers = (starts.uniform(random, (n, rank), 400) for n in (n_features, n_items))
        return cls(starts.level(mean_reward, 1, False), *zeros, *towers)

    def score_pairs(self, visitors: FeatureRows, items: FeatureRows, pairs: FeatureRows) -> Array:
        """The score of each pair.

        Args:
            visitors, items, pairs: Their inputs, with leading axes that broadcast.
        """
        return sum(term.score_pairs(visitors, items, pairs) for term in self.terms.values())  # type: ignore[return-value]

    @property
    def terms(self) -> dict[str, Any]:
        return main_effects(*self[:4]) | {"factors": Factors.of(self.left, self.right)}

    @property
    def penalised(self) -> tuple[Array, ...]:
        return self[1:]  # type: ignore[return-value]
