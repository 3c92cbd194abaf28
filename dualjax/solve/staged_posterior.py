"""The posterior of a `Funnel`: one for each stage on the way to a reward."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dualjax.base.lazy import special
from dualjax.models.funnel import Funnel
from dualjax.models.protocol import predict
from dualjax.solve.likelihood import Likelihood
from dualjax.solve.posterior import Posterior

ANY, SIZE = "any reward", "its size"  # the stages that follow the earlier outcomes


@dataclass(frozen=True, eq=False)
class Stages:
    """It stands where a `Posterior` does. All of its parts read the same inputs."""

    names: tuple[str, ...]
    parts: tuple[Posterior, ...]
    size: float  # as in a `Funnel`
    likelihood: Likelihood  # of the rewards as they were logged

    @property
    def model(self) -> Funnel:
        models = tuple(part.model for part in self.parts)
        return Funnel(models, self.names.index(ANY) + 1, self.size, self.likelihood.is_logistic)

    @property
    def position_bias(self) -> np.ndarray | None:
        return self.parts[0].position_bias

    def deviations(self, *inputs: Any) -> np.ndarray:
        """To first order. The stages' errors are independent."""
        funnel, found = self.model, [np.asarray(predict(p.model, *inputs)) for p in self.parts]
        slopes = [special.expit(-logit) for logit in found[: funnel.n_chances]] + [1]
        parts = zip(slopes, self.parts, strict=False)
        of_log = np.sqrt(sum((slope * part.deviations(*inputs)) ** 2 for slope, part in parts))
        score = funnel.joined(found)
        return of_log * (1 + np.exp(score) if funnel.is_logit else score)
