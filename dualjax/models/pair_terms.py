"""The terms of which the models of pairs are sums. They run in NumPy and in JAX."""

from dualjax.base.aliases import Array
from dualjax.base.backend import take
from dualjax.base.feature_rows import FeatureRows, within


def main_effects(model: tuple, *inputs: FeatureRows) -> Array:
    """Of a model whose fields begin with `bias`, `visitor`, `item` and `pair`."""
    sides = zip(inputs, model[1:], strict=False)
    return sum(((rows @ w[:, None])[..., 0] for rows, w in sides if len(w)), model[0])


def cross_term(left: FeatureRows, right: FeatureRows, weights: Array) -> Array | float:
    """left' @ weights @ right, at a cost that follows their entries and not their widths."""
    if not weights.size:
        return 0.0
    n_left, n_right = left.block.shape[-1], right.block.shape[-1]
    total = ((left @ weights[:, :n_right]) * right.numbers).sum(-1) if n_right else 0.0
    if not right.column.shape[-1]:
        return total
    total = total + (left.numbers * right.entries_times(weights[:n_left].T)).sum(-1)
    row, ours = within(*left.entries, weights.shape[0])
    column, theirs = within(*right.entries, weights.shape[1])
    cells = take(weights.ravel(), row[..., :, None] * weights.shape[1] + column[..., None, :])
    return total + (cells * ours[..., :, None] * theirs[..., None, :]).sum((-2, -1))


def tower_term(
    visitors: FeatureRows, items: FeatureRows, left: Array, right: Array
) -> Array | float:
    return ((visitors @ left) * (items @ right)).sum(-1) if left.size and right.size else 0.0
