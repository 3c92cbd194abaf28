"""A linear model of the products of a visitor's and an item's features."""

from typing import Any, NamedTuple

import numpy as np

from dualjax.base.aliases import Array, Scalar
from dualjax.base.feature_rows import FeatureRows
from dualjax.models import starts
from dualjax.models.terms import Cross, main_effects

MAX_CROSSED = 512  # entries' columns of each side, beside its numbers


class Crosses(NamedTuple):
    """`bias + x @ visitor + z @ item + p @ pair + x @ crossed @ z + x @ pair_crossed @ p`

    x holds the visitor's inputs, z the item's and p the pair's. An item that was shown has a column
    of its own in z, and a new one is scored without. Only each side's numbers and its 512 commonest
    levels are crossed.

    Attributes:
        bias: One number.
        visitor: [visitor's inputs].
        item: [item's inputs].
        pair: [pair's inputs].
        crossed: [visitor's first inputs, item's first inputs].
        pair_crossed: [visitor's first inputs, pair's first inputs].
        penalised: All but `bias`.

    Example:
        >>> shop = sim.Shop(n_items=100).simulate("uniform", 500)
        >>> type(dualjax.fit(shop, "likelihood", prior=0.1).params).__name__
        'Crosses'

    Internal: `terms`.
    """

    bias: Scalar
    visitor: Array
    item: Array
    pair: Array
    crossed: Array
    pair_crossed: Array

    @classmethod
    def start(
        cls,
        n_features: int,
        n_items: int,
        *,
        n_pair_features: int = 0,
        n_numbers: tuple[int, int, int] = (0, 0, 0),
        mean_reward: float = 0.5,
    ) -> "Crosses":
        """Zeros, as `fit` starts from.

        Args:
            n_features: The width of a visitor's inputs.
            n_items: That of an item's.
            n_pair_features: That of a pair's.
            n_numbers: How many of each of those three are dense numbers.
            mean_reward: What the bias starts by predicting.

        Example:
            >>> models.Crosses.start(3, 1000).crossed.shape
            (3, 512)
        """
        widths = n_features, n_items, n_pair_features
        x, z, p = (min(w, n + MAX_CROSSED) for w, n in zip(widths, n_numbers, strict=True))
        weights = (np.zeros(shape, np.float32) for shape in (*widths, (x, z), (x, p)))
        return cls(starts.level(mean_reward, 1, False), *weights)

    def score_pairs(self, visitors: FeatureRows, items: FeatureRows, pairs: FeatureRows) -> Array:
        """The score of each pair.

        Args:
            visitors, items, pairs: Their inputs, with leading axes that broadcast.
        """
        return sum(term.score_pairs(visitors, items, pairs) for term in self.terms.values())  # type: ignore[return-value]

    @property
    def terms(self) -> dict[str, Any]:
        crosses = {"crossed": Cross(self.crossed, 1), "pair_crossed": Cross(self.pair_crossed, 2)}
        return main_effects(*self[:4]) | crosses

    @property
    def penalised(self) -> tuple[Array, ...]:
        return self[1:]  # type: ignore[return-value]
