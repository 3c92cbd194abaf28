"""A reward that comes in stages: a click, then a purchase, then its size."""

from dataclasses import dataclass
from typing import Any

from dualjax.base.aliases import Array
from dualjax.base.feature_rows import FeatureRows
from dualjax.base.lazy import pytree
from dualjax.models.protocol import Inputs, score_pairs, scores
from dualjax.models.terms import static


@pytree
@dataclass(frozen=True, eq=False)
class Funnel:
    """`size * exp(the last part's score, if it is a size) * the other parts' probabilities`

    Its score is that expected reward; or its logit, where rewards are 0 and 1.
    """

    parts: tuple[Any, ...]
    n_chances: int = static()
    size: float = static()
    is_logit: bool = static()

    def scores(self, inputs: Inputs) -> Array:
        return self.joined([scores(part, inputs) for part in self.parts])

    def score_pairs(self, *inputs: FeatureRows) -> Array:
        return self.joined([score_pairs(part, *inputs) for part in self.parts])

    def joined(self, found: list[Any]) -> Array:
        xp = found[0].__array_namespace__()
        total = sum(-xp.logaddexp(0, -logit) for logit in found[: self.n_chances])
        if self.is_logit:
            return total - xp.log(1e-7 - xp.expm1(total))
        return self.size * xp.exp(total + sum(found[self.n_chances :]))

    @property
    def penalised(self) -> tuple[Array, ...]:
        return tuple(array for part in self.parts for array in part.penalised)
