"""The model of pairs that `auto` fits."""

from typing import NamedTuple

from dualjax.base.aliases import Array, Scalar
from dualjax.base.feature_rows import FeatureRows
from dualjax.models.crosses import Crosses
from dualjax.models.pair_terms import tower_term


class CrossedTowers(NamedTuple):
    """The fields of `Crosses`, and the product of two towers on top."""

    bias: Scalar
    visitor: Array
    item: Array
    pair: Array
    crossed: Array
    pair_crossed: Array
    left: Array
    right: Array

    def score_pairs(self, visitors: FeatureRows, items: FeatureRows, pairs: FeatureRows) -> Array:
        product = tower_term(visitors, items, self.left, self.right)
        return Crosses(*self[:6]).score_pairs(visitors, items, pairs) + product

    @property
    def penalised(self) -> tuple[Array, ...]:
        return self[1:]  # type: ignore[return-value]
