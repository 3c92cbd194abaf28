"""The inputs of a model's last layers, along which its scores can be corrected later."""

from typing import NamedTuple

from dualjax.base.aliases import Array
from dualjax.models.blend import Blend
from dualjax.models.protocol import Inputs, Model, hidden, scores


class Projection(NamedTuple):
    """From a model's `sources`, side by side, to a few centred factors."""

    basis: Array  # [sources' columns, k]
    centre: Array  # [k]

    def __call__(self, model: Model, inputs: Inputs) -> Array:
        total, first = -self.centre, 0
        for source in sources(model, inputs):
            total = total + source @ self.basis[first : first + source.shape[1]]
            first += source.shape[1]
        return total


def sources(model: Model, inputs: Inputs) -> list[Inputs]:
    """Each is [rows, columns]. The ids of returning users are left out."""
    if not isinstance(model, Blend):
        return [hidden(model, inputs)]
    if model.ids is not None:
        return sources(model.parts[0], inputs[:, : inputs.shape[1] - len(model.ids.encoder)])
    pairs = zip(model.parts, model.heads, strict=True)
    return [inputs, *(scores(part, inputs) for part, head in pairs if head is not None)]
