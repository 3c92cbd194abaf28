"""What a fit leaves behind, and an update goes on from. A `Policy` adds the means to serve it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dualjax.base.aliases import PyTree
from dualjax.data.encoder import Encoder
from dualjax.data.schema import Schema
from dualjax.data.sketch import Sketch
from dualjax.solve.likelihood import Likelihood
from dualjax.solve.posterior import Posterior
from dualjax.solve.staged_posterior import Stages


@dataclass(frozen=True, eq=False, repr=False)
class Learnt:
    encoder: Encoder
    params: PyTree
    method: str = ""
    hparams: dict[str, Any] = field(default_factory=dict)
    status: str = "converged"
    loss: float | None = None
    iterations: int = 0
    notes: tuple[str, ...] = ()
    trained_on: str = ""  # the log's fingerprint
    posterior: Posterior | Stages | None = None
    training_hashes: Sketch | None = None
    position_bias: np.ndarray | None = None
    likelihood: Likelihood | None = None  # of the log's rewards, for an update without a posterior
    reward: str | dict[str, float] | None = None  # as `read_log` was given it

    @property
    def schema(self) -> Schema:
        return self.encoder.schema

    @property
    def plain_posterior(self) -> Posterior | None:
        """To add to a policy of several stages, it is taken as one without a posterior."""
        return self.posterior if isinstance(self.posterior, Posterior) else None

    @property
    def n_events(self) -> int:
        """Of all the logs that it has learnt from; 1 if it does not know."""
        seen = self.training_hashes
        return 1 if seen is None else seen.n_events + seen.n_earlier
