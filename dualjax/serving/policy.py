"""A learnt policy, and how it serves."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import special

from dualjax import models
from dualjax.base.aliases import FilePath, PyTree
from dualjax.base.errors import InputError, check_count, check_fraction
from dualjax.data.encoder import Encoder
from dualjax.data.log import Log
from dualjax.data.schema import Schema
from dualjax.data.sketch import Sketch, sketch
from dualjax.io import LogSource, read_log
from dualjax.models.posterior import Posterior
from dualjax.models.protocol import Model, checked
from dualjax.serving import origins, policy_file
from dualjax.serving.origins import Origin
from dualjax.serving.ranking import Ranking, rank
from dualjax.serving.requests import ContextSource, Mask, as_contexts
from dualjax.serving.scorer import Scorer

SCORES_PER_BLOCK = 2**22


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """What `fit` learns. It shows the allowed item with the highest score.

    Wherever a method takes `contexts`, they are a [rows, features] array or sparse matrix (view
    counts, for a policy learnt from views), a DataFrame or file with named columns, or a `Log`.

    Attributes:
        items: [items] the ids, as the log had them.
        n_items: How many there are.
        params: The model. It reads the contexts after the scaling that the fit chose.
        method: The name of what learnt it.
        hparams: That method's hyperparameters, and the options that were not at their defaults.
        status: `converged`, `max_iterations`, `early_stopped`, `stalled` (no step lowered the
            loss) or `failed` (the loss was not finite).
        loss: The final training loss, with its penalties; or None.
        iterations: The solver's steps or epochs.
        notes: What the learner chose or assumed.

    Example:
        >>> dualjax.fit(log, "best_item").recommend(log).shape == (len(log), 1)
        True

    Internal: `encoder`, `posterior`, `schema`, `scorer`, `seen`, `trained_on`.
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
    posterior: Posterior | None = None
    seen: Sketch | None = None  # the log's events

    @classmethod
    def from_params(
        cls, params: Model, log: LogSource, *, like: "Policy | None" = None
    ) -> "Policy":
        """A policy that serves, saves and A/B tests, of parameters that you trained yourself.

        Args:
            params: One model, such as `minimise` finds. Index a vmapped one first.
            log: The log that it was trained on, which names its features and items.
            like: The policy that was given to `pack`, if one was.

        Example:
            >>> solution = dualjax.minimise(losses.log_cb, params, batch, {"l2": 0.1})
            >>> dualjax.Policy.from_params(solution.params, log)
            Policy(from_params; 10 items; converged)
        """
        log = read_log(log)
        kept = origins.recall(params) if like is None else like._origin
        if kept is None or (like is None and kept.schema != log.schema):
            kept = Origin(Encoder(), log.schema, log.items)
        model = checked(params, kept.encoder.width(kept.schema.width), len(kept.items))
        scorer = Scorer(kept.encoder, model)
        return cls(scorer, kept.items, kept.schema, "from_params", **provenance(log, kept.schema))

    @property
    def params(self) -> PyTree:
        origins.remember(self.scorer.params, self._origin)
        return self.scorer.params

    @property
    def encoder(self) -> Encoder:
        return self.scorer.encoder

    @property
    def _origin(self) -> Origin:
        return Origin(self.encoder, self.schema, self.items)

    @property
    def n_items(self) -> int:
        return len(self.items)

    def scores(self, contexts: ContextSource, *, allowed: Mask = None) -> np.ndarray:
        """[rows, items] the model's scores; -inf where an item is not allowed.

        Args:
            contexts: [rows, features], in any of the forms above.
            allowed: A [rows, items] or [items] mask, in the order of `items`.

        Example:
            >>> policy.scores(np.arange(10))[0, :3].tolist()
            [0.0, 1.0, 2.0]
        """
        return np.concatenate(list(score_blocks(self, contexts, allowed)))

    def probabilities(self, contexts: ContextSource, *, allowed: Mask = None) -> np.ndarray:
        """[rows, items] the softmax of the scores: the distribution that policy losses train.

        Args:
            contexts: [rows, features], in any of the forms above.
            allowed: A [rows, items] or [items] mask, in the order of `items`.

        Example:
            >>> policy.probabilities(np.ones(10), allowed=np.arange(10) < 2)[0, :3].tolist()
            [0.5, 0.5, 0.0]
        """
        return special.softmax(self.scores(contexts, allowed=allowed).astype(float), axis=1)

    def deviations(self, contexts: ContextSource) -> np.ndarray:
        """[rows, items] the posterior standard deviation of each score.

        `auto` gives its policies a posterior, and `recipe.with_posterior` adds one to any other.

        Args:
            contexts: [rows, features], in any of the forms above.

        Example:
            >>> bool((dualjax.fit(log).deviations(np.ones(10)) > 0).all())
            True
        """
        if self.posterior is None:
            raise InputError("this policy has no posterior; add one with recipe.with_posterior")
        matrix = as_contexts(contexts, None, self.schema, self.items, self.encoder.decay)[0]
        self.encoder.check(matrix)
        covariance, blocks = self.posterior.covariance(), []
        size = max(1, SCORES_PER_BLOCK // max(self.n_items, self.schema.width))
        for first in range(0, max(matrix.shape[0], 1), size):
            x = self.posterior.factors(self.params, self.encoder(matrix[first : first + size]))
            pairs = np.einsum("ri,rj->rij", x, x).reshape(len(x), covariance[0].size)
            blocks.append(np.sqrt(pairs @ covariance.reshape(self.n_items, -1).T))
        return np.concatenate(blocks)

    def recommend(self, contexts: ContextSource, k: int = 1, *, allowed: Mask = None) -> np.ndarray:
        """[rows, k] item ids, best first.

        Args:
            contexts: [rows, features], in any of the forms above.
            k: The length of each list.
            allowed: A [rows, items] or [items] mask, in the order of `items`.

        Example:
            >>> policy.recommend(np.arange(10), k=3).tolist()
            [[9, 8, 7]]
        """
        return self.explore(contexts, k, epsilon=0, allowed=allowed)[0]

    def explore(
        self,
        contexts: ContextSource,
        k: int = 1,
        *,
        epsilon: float = 0.1,
        allowed: Mask = None,
        seed: int | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """[rows, k] item ids, and [rows, k] the propensity of each in its slot, for the next log.

        Args:
            contexts: [rows, features], in any of the forms above.
            k: The length of each list.
            epsilon: How often a row gets a random list of allowed items instead of the best.
            allowed: A [rows, items] or [items] mask, in the order of `items`.
            seed: Of the draws; by default they differ on every call.

        Example:
            >>> items, propensity = policy.explore(np.arange(10), epsilon=0.2, seed=0)
            >>> items.tolist(), propensity.round(2).tolist()
            ([[9]], [[0.82]])
        """
        ranking = ranked(self, contexts, k, epsilon, allowed, seed)
        if (short := np.isinf(ranking.score).any(1)).any():
            raise InputError(f"row {short.argmax()} allows fewer than k = {k} items")
        return self.items[ranking.item], ranking.propensity

    def save(self, path: FilePath) -> None:
        """Writes a versioned file with no code in it, for `load_policy`.

        Args:
            path: The file. It is replaced whole, or not at all.

        Example:
            >>> policy.save("shop.policy")
        """
        details = {
            name: getattr(self, name) for name in (*policy_file.DETAILS, "posterior", "seen")
        }
        policy_file.write(path, self.scorer, self.items, self.schema, details)

    def __repr__(self) -> str:
        settings = "".join(
            f", {name}={value:.4g}" if isinstance(value, float) else f", {name}={value}"
            for name, value in self.hparams.items()
        )
        summary = f"Policy({self.method}{settings}; {self.n_items:,} items; {self.status})"
        return "\n  ".join([summary, *self.notes])


def provenance(log: Log, schema: Schema) -> dict[str, Any]:
    """The fields by which a policy of this schema will recognise the log again."""
    return {"trained_on": log.fingerprint, "seen": sketch(log, schema)}


def ranked(
    policy: Policy, contexts: ContextSource, k: int, epsilon: float, allowed: Mask, seed: int | None
) -> Ranking:
    check_count("k", k, 1, policy.n_items)
    check_fraction("epsilon", epsilon)
    random = np.random.default_rng(seed)
    blocks = [
        rank(scores, k, epsilon, random) for scores in score_blocks(policy, contexts, allowed)
    ]
    return Ranking(*map(np.concatenate, zip(*blocks, strict=True)))


def score_blocks(
    policy: Policy, contexts: ContextSource, allowed: Mask = None
) -> Iterator[np.ndarray]:
    """The scores of a few rows at a time, so that no rows x items array is needed."""
    encoder, model = policy.scorer
    matrix, allowed = as_contexts(contexts, allowed, policy.schema, policy.items, encoder.decay)
    encoder.check(matrix)
    depth = len(model.spread) if isinstance(model, models.LowerBound) else 1
    # The ids of returning users stay sparse, and a kernel compares each row with its landmarks.
    width = max(policy.schema.width - policy.schema.n_users, 512 * isinstance(model, models.Blend))
    size = max(1, SCORES_PER_BLOCK // max(policy.n_items * depth, width))
    for first in range(0, max(matrix.shape[0], 1), size):
        with np.errstate(over="ignore", invalid="ignore"):
            scores = np.asarray(policy.scorer(matrix[first : first + size]))
        if (bad := ~np.isfinite(scores).all(1)).any():
            raise InputError(f"row {first + bad.argmax()}: a feature is too large to score")
        if allowed is not None:
            mask = allowed if allowed.shape[0] == 1 else allowed[first : first + size]
            scores = np.where(mask.toarray(), scores, -np.inf)
        yield scores


def load_policy(path: FilePath, *, model: object = None) -> Policy:
    """Reads what `Policy.save` wrote. Nothing in the file is executed or imported.

    A model of your own is rebuilt from its class, if your program has imported that. A file whose
    model no longer scores as it did is refused.

    Args:
        path: The file.
        model: Only for a model of your own: its class, if that has moved; or an instance of the
            same sizes, if it holds functions other than those of `jax.nn`.

    Example:
        >>> policy.save("shop.policy")
        >>> dualjax.load_policy("shop.policy").n_items
        10
    """
    scorer, items, schema, details = policy_file.read(path, model)
    return Policy(scorer, items, schema, **details)
