"""The visitor that others are compared with. It is made of the policy alone, so a request's
explanation does not depend on which others come with it."""

import numpy as np

from dualjax.data.encoder import Encoder
from dualjax.data.field_map import FieldMap
from dualjax.data.ranges import FEW_COLUMNS
from dualjax.data.scaling import Scaling


def plain_visitor(encoder: Encoder) -> np.ndarray:
    """[1, raw features] with typical numbers, and with no category, word, view or id."""
    schema, row = encoder.schema, np.zeros(encoder.schema.width, np.float32)
    if schema.kind != "table":
        return row[None]
    side, n_numbers = encoder.visitor, len(schema.numeric)
    if isinstance(side, FieldMap):
        row[side.numeric] = side.curves.knots[:, side.curves.knots.shape[1] // 2]  # the medians
        side = side.tail
    while isinstance(side, Scaling):
        own = np.arange(len(row)) if side.columns is None else side.columns
        # Very many numbers that are not centred are counts of words, which are typically 0.
        middle = side.fill if n_numbers <= FEW_COLUMNS else side.shift
        if middle is not None:
            row[own[: len(middle)]] = middle[: len(own)]
        side = side.tail
    row[n_numbers:] = 0
    # An empty history has no mean price.
    row[[schema.starts[name] for name in schema.named("profile") if name in schema.numeric]] = (
        np.nan
    )
    return row[None]
