"""How sure a model of pairs is of each of its weights."""

from typing import NamedTuple

import jax
import numpy as np

from dualjax.base.aliases import Array
from dualjax.base.feature_rows import FeatureRows
from dualjax.models.crossed_towers import CrossedTowers
from dualjax.models.crosses import Crosses
from dualjax.models.positioned import Positioned


class PairPosterior(NamedTuple):
    """Independent normal distributions. Each field is a `Positioned` `CrossedTowers`.

    The log-likelihood of a weight w is taken to be information * w - hessian * w^2 / 2. Both add up
    over logs, and describe scores in units of `unit`.
    """

    hessian: Positioned
    information: Positioned
    prior_variance: Positioned
    unit: np.ndarray  # of the rewards; 0 if scores are logits

    @property
    def variance(self) -> Positioned:
        return jax.tree.map(lambda h, v: v / (1 + h * v), self.hessian, self.prior_variance)


def score_variance(
    model: CrossedTowers,
    variance: CrossedTowers,
    visitors: FeatureRows,
    items: FeatureRows,
    pairs: FeatureRows,
) -> Array:
    """Of the part of each score that can change a ranking."""
    squares = visitors.squared(), items.squared(), pairs.squared()
    linear = Crosses(0.0, variance.visitor[:0], *variance[2:6]).score_pairs(*squares)
    if not (model.left.size and model.right.size):
        return linear
    of_left, of_right = squares[0] @ variance.left, squares[1] @ variance.right
    left, right = visitors @ model.left, items @ model.right
    return linear + (of_left * (right**2 + of_right) + left**2 * of_right).sum(-1)
