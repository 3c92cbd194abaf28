"""A learnt policy, and how it serves."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from dualjax import models
from dualjax.base.errors import InputError, check_count, check_fraction
from dualjax.data.encoder import Encoder
from dualjax.data.schema import Schema
from dualjax.serving import policy_file
from dualjax.serving.ranking import Ranking, rank
from dualjax.serving.requests import as_contexts

SCORES_PER_BLOCK = 2**22  # scores held at a time


class Scorer(NamedTuple):
    """The numerical part of a policy, as a pytree: raw contexts -> [rows, items] scores."""

    features: Encoder
    params: Any

    def __call__(self, contexts: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return models.scores(self.params, self.features(contexts))


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """What `fit` learns. It shows the allowed item with the highest score.

    Wherever a method takes `contexts`, they are a [rows, features] array or sparse matrix (view
    counts, for a policy learnt from views), a DataFrame or file with named columns, or a `Log`.
    `allowed` is a [rows, items] or [items] mask, in the order of `items`.

    Attributes:
        items: the item ids, as the log had them.
        status: `converged`, `max_iterations`, `early_stopped`, `stalled` (no step lowered the
            loss) or `failed` (the loss was not finite).
        notes: what the learner chose or assumed.

    Internal: `schema`, `scorer`, `trained_on`.
    """

    scorer: Scorer
    items: np.ndarray
    schema: Schema
    method: str = ""
    hparams: dict[str, Any] = field(default_factory=dict)
    status: str = "converged"
    loss: float | None = None
    iterations: int = 0
    notes: tuple[str, ...] = ()
    trained_on: str = ""  # the log's fingerprint

    @property
    def params(self) -> Any:
        return self.scorer.params

    @property
    def n_items(self) -> int:
        return len(self.items)

    def scores(self, contexts: Any, *, allowed: Any = None) -> np.ndarray:
        """[rows, items]; -inf where an item is not allowed."""
        return np.concatenate(list(score_blocks(self, contexts, allowed)))

    def probabilities(self, contexts: Any, *, allowed: Any = None) -> np.ndarray:
        """[rows, items] the softmax of the scores: the distribution that policy losses train."""
        return special.softmax(self.scores(contexts, allowed=allowed).astype(float), axis=1)

    def recommend(self, contexts: Any, k: int = 1, *, allowed: Any = None) -> np.ndarray:
        """[rows, k] item ids, best first."""
        return self.explore(contexts, k, epsilon=0, allowed=allowed)[0]

    def explore(
        self,
        contexts: Any,
        k: int = 1,
        *,
        epsilon: float = 0.1,
        allowed: Any = None,
        seed: int | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """[rows, k] item ids, and the propensity of each in its slot, for the next log.

        With probability `epsilon` a row gets a random list of allowed items instead of the best.
        """
        ranking = ranked(self, contexts, k, epsilon, allowed, seed)
        if (short := np.isinf(ranking.score).any(1)).any():
            raise InputError(f"row {short.argmax()} allows fewer than k = {k} items")
        return self.items[ranking.item], ranking.propensity

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a versioned file with no code in it, for `load_policy`."""
        details = {name: getattr(self, name) for name in policy_file.DETAILS}
        policy_file.write(path, *self.scorer, self.items, self.schema, details)

    def __repr__(self) -> str:
        settings = "".join(
            f", {name}={value:.4g}" if isinstance(value, float) else f", {name}={value}"
            for name, value in self.hparams.items()
        )
        summary = f"Policy({self.method}{settings}; {self.n_items:,} items; {self.status})"
        return "\n  ".join([summary, *self.notes])


def ranked(
    policy: Policy, contexts: Any, k: int, epsilon: float, allowed: Any, seed: Any
) -> Ranking:
    check_count("k", k, 1, policy.n_items)
    check_fraction("epsilon", epsilon)
    random = np.random.default_rng(seed)
    blocks = [
        rank(scores, k, epsilon, random) for scores in score_blocks(policy, contexts, allowed)
    ]
    return Ranking(*map(np.concatenate, zip(*blocks, strict=True)))


def score_blocks(policy: Policy, contexts: Any, allowed: Any = None) -> Iterator[np.ndarray]:
    """The scores of a few rows at a time, so that no rows x items array is needed."""
    features = policy.scorer.features
    matrix, allowed = as_contexts(contexts, allowed, policy.schema, policy.items, features.decay)
    features.check(matrix)
    depth = len(policy.params.spread) if isinstance(policy.params, models.LowerBound) else 1
    size = max(1, SCORES_PER_BLOCK // max(policy.n_items * depth, policy.schema.width))
    for first in range(0, max(matrix.shape[0], 1), size):
        with np.errstate(over="ignore", invalid="ignore"):
            scores = np.asarray(policy.scorer(matrix[first : first + size]))
        if (bad := ~np.isfinite(scores).all(1)).any():
            raise InputError(f"row {first + bad.argmax()}: a feature is too large to score")
        if allowed is not None:
            mask = allowed if allowed.shape[0] == 1 else allowed[first : first + size]
            scores = np.where(mask.toarray(), scores, -np.inf)
        yield scores


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """Reads what `Policy.save` wrote. Nothing in the file is executed."""
    features, params, items, schema, details = policy_file.read(path)
    return Policy(Scorer(features, params), items, schema, **details)
