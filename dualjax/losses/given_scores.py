"""Scores with no model behind them, so that a loss can be differentiated along the scores alone.

That compiles in a moment, whatever the model, and leaves the rest of the chain rule to the caller.
"""

from typing import Any

import jax

from dualjax.base.aliases import Array
from dualjax.base.errors import InputError
from dualjax.losses.scores import Scores
from dualjax.packing.batch import Batch
from dualjax.packing.offers import Candidates


class RowScores(Scores):
    """Of the logged items alone. Its total is 1, so that losses are sums."""

    def __init__(self, logit: Array, seen: Array | None, **rows: Any) -> None:
        self.batch = Batch(**dict.fromkeys(Batch._fields) | rows | {"total": 1.0})  # type: ignore[arg-type]
        vars(self).update(logit=logit, seen=seen, whole=None)

    @property
    def params(self) -> None:  # type: ignore[override]
        raise InputError(
            "newton takes a loss of the logged item's score alone, and chooses its own prior; "
            "for a policy term, l2 or prior, use minimise"
        )

    _hidden = params  # type: ignore[assignment]


class TableScores(Scores):
    """Its `params` are the [contexts, candidates] scores of a batch that has `offers`."""

    @property
    def logit(self) -> jax.Array:  # type: ignore[override]
        return self.logged(self.params)

    def _candidate_logits(self, offers: Candidates) -> jax.Array:
        return self.params
