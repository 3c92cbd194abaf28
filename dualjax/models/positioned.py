"""Position bias, as a term beside any model."""

from typing import NamedTuple

from dualjax.base.aliases import Array, PyTree


class Positioned(NamedTuple):
    """A model of relevance, and how often each slot of a page is seen.

    Losses that predict rewards multiply the model's prediction by `seen[position]`. `fit` adds this
    term for a log of pages, and reports it as `Policy.position_bias`. Use it with `minimise`.

    Attributes:
        model: Any model. Terms get it as `scores.params`.
        log_seen: [slots] logarithms, of which only the differences count.
        seen: [slots] the rates, relative to the slot that is seen most.

    Example:
        >>> models.Positioned(params, np.log([1.0, 0.5])).seen.tolist()
        [1.0, 0.5]
    """

    model: PyTree
    log_seen: Array

    @property
    def seen(self) -> Array:
        return self.log_seen.__array_namespace__().exp(self.log_seen - self.log_seen.max())
