"""What a loss term sees: the model's view of a batch, computed on demand and only once."""

from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from dualjax.base.aliases import Array, PyTree, Scalar
from dualjax.base.backend import on_cpu
from dualjax.base.errors import InputError
from dualjax.losses.normaliser import log_normaliser
from dualjax.models.protocol import Inputs, accepts_sparse
from dualjax.ope.feedback import Feedback
from dualjax.packing.batch import Batch
from dualjax.packing.matrix import Matrix, pair_scores, take

EXCLUDED = -1e30  # the logit of an item that is not allowed; -inf would turn 0 * x into NaN
BLOCKS_FROM = 8192  # items


class Scores:
    """One forward pass, shared by all terms of a loss. Each part is computed when first read.

    A row stands for several equal events, or for none if it is padding. So reduce rows with `mean`,
    `sum` and `variance` only, and guard roots and logarithms: a count of 0 does not remove a NaN.

    Attributes:
        params: The model.
        action: [rows] the logged item.
        reward: [rows] r.
        propensity: [rows] p.
        logit: [rows] z, the model's score of the logged item.
        probability: [rows] pi, its softmax probability among the allowed items.
        log_probability: [rows] ln pi.
        weight: [rows] w = pi / p.
        feedback: The rows as an `ope.Feedback`, which makes any estimator a loss.
        clicked: The same `Scores` for the rows with a reward other than 0, which are far fewer.
        log_probabilities: [contexts, items] ln of the softmax.
        logging: [contexts, items] the logger's whole distribution, if the log has it.
        predicted: [contexts, items] cross-fitted rewards, for a `term(reward_model=True)`.

    Example:
        >>> @losses.term
        ... def subgaussian(scores, hparams):
        ...     return -ope.subgaussian_ips(scores.feedback, hparams["power"]).value
        >>> round(float(subgaussian(params, batch, {"power": 0.1})), 2)
        -0.01

    Internal: `batch`, `total`.
    """

    params: PyTree  # a `Model`, whose own fields a term may read
    batch: Batch

    def __init__(self, params: PyTree, batch: Batch) -> None:
        if isinstance(batch, Batch) and np.ndim(batch.total):
            raise InputError("this batch holds several logs; map over them with jax.vmap")
        self.params, self.batch = params, batch

    @property
    def action(self) -> Array:
        return self.batch.action

    @property
    def reward(self) -> Array:
        return self.batch.reward

    @property
    def total(self) -> jax.Array:
        """What a mean divides by; never 0."""
        return jnp.where(self.batch.total > 0, self.batch.total, 1)

    def sum(self, values: Scalar) -> jax.Array:
        """The sum over the events.

        Args:
            values: [rows], or one number.

        Example:
            >>> scores = losses.Scores(params, batch)
            >>> int(scores.sum(1.0)) == len(log)
            True
        """
        return jnp.sum(self.batch.count * values)

    def mean(self, values: Scalar) -> jax.Array:
        """The mean over the events; 0 if there are none.

        Args:
            values: [rows], or one number.

        Example:
            >>> scores = losses.Scores(params, batch)
            >>> round(float(scores.mean(scores.probability)), 3)
            0.1
        """
        return self.sum(values) / self.total

    def variance(self, values: Array) -> jax.Array:
        """The sample variance over the events; 0 for a single event.

        Args:
            values: [rows].

        Example:
            >>> scores = losses.Scores(params, batch)
            >>> round(float(scores.variance(scores.reward)), 2)
            0.01
        """
        size = self.sum(1.0)
        centre = self.sum(values) / jnp.where(size > 0, size, 1)
        return self.sum((values - centre) ** 2) / jnp.where(size > 1, size - 1, 1)

    def expected(self, table: Array) -> jax.Array:
        """[rows] each row's average of a table under the policy.

        Args:
            table: [contexts, items].

        Example:
            >>> scores = losses.Scores(params, batch)
            >>> round(float(-scores.mean(scores.expected(scores.log_probabilities))), 3)  # entropy
            2.303
        """
        return take((jnp.exp(self.log_probabilities) * table).sum(1), self.batch.context)

    def logged(self, table: Array) -> jax.Array:
        """[rows] each row's own entry of a table.

        Args:
            table: [contexts, items].

        Example:
            >>> scores = losses.Scores(params, batch)
            >>> round(float(scores.mean(scores.logged(scores.log_probabilities))), 3)
            -2.303
        """
        return take(table.ravel(), self.batch.context * table.shape[1] + self.action)

    @cached_property
    def clicked(self) -> "Scores":
        """The same, for the rows with a reward other than 0."""
        return self if self.batch.clicked is None else Scores(self.params, self.batch.clicked)

    @property
    def propensity(self) -> Array:
        if self.batch.propensity is None:
            raise InputError(
                "this method needs propensities, and the log has none; use auto, likelihood, "
                "pessimistic_ridge or blob, or set estimate_propensity"
            )
        return self.batch.propensity

    @cached_property
    def logit(self) -> jax.Array:
        """The score of the logged action, by the cheapest route."""
        batch, hidden, head = self.batch, self._hidden, self._head
        bias = self._bias_of(self.action)
        bias = bias if batch.offset is None else bias + batch.offset
        if batch.pairs is not None and hidden is batch.contexts:
            return pair_scores(batch.pairs, head.ravel(), len(self.action), head.size) + bias
        n_logits = len(batch.contexts.block) * head.shape[1]
        if isinstance(hidden, Matrix) or n_logits <= len(self.action) * len(head):
            return self.logged(self._products) + bias
        return (take(hidden, batch.context) * take(head.T, self.action)).sum(1) + bias

    @cached_property
    def log_probability(self) -> jax.Array:
        """ln pi, of the logged action."""
        if self.batch.sampled is not None:
            return self._sampled_log_probability()
        if self._needs_blocks:
            normaliser = log_normaliser(self._hidden, self._head, self.params.bias)
            return self.logit - take(normaliser, self.batch.context)
        (logits, peak, normaliser), context = self._softmax, self.batch.context
        return self.logged(logits) - take(peak, context) - take(normaliser, context)

    @cached_property
    def probability(self) -> jax.Array:
        return jnp.exp(self.log_probability)

    @cached_property
    def weight(self) -> jax.Array:
        """The importance weight, pi / p."""
        return self.probability / self.propensity

    @cached_property
    def feedback(self) -> Feedback:
        table = None if self.batch.predicted is None else self.predicted
        modelled = (None, None) if table is None else (self.logged(table), self.expected(table))
        rows = jnp.asarray(self.reward), self.propensity, self.probability
        return Feedback.unchecked(*rows, *modelled, self.batch.count, self.total)

    @cached_property
    def log_probabilities(self) -> jax.Array:
        """[contexts, items]"""
        logits, peak, normaliser = self._softmax
        return logits - peak[:, None] - normaliser[:, None]

    @cached_property
    def logging(self) -> jax.Array:
        """[contexts, items] the logging policy's whole distribution."""
        if self.batch.logging is None:
            raise InputError("this loss needs whole logging distributions (RecoGym's ps-a)")
        return self.batch.logging.dense()

    @cached_property
    def predicted(self) -> jax.Array:
        """[contexts, items] the rewards that a cross-fitted model expects."""
        if self.batch.predicted is None:
            raise InputError("this loss needs predicted rewards: use pack(log, reward_model=True)")
        left, right, logistic = self.batch.predicted
        product = jnp.matmul(left, right)
        return jnp.where(logistic, jax.nn.sigmoid(product), product)

    @cached_property
    def _head(self) -> jax.Array:
        return jnp.asarray(self.params.head)

    @cached_property
    def _hidden(self) -> Inputs:
        contexts = self.batch.contexts
        is_sparse = contexts.tail is not None or self.batch.pairs is not None
        keeps = is_sparse and accepts_sparse(self.params)
        return self.params.embed(contexts if keeps else contexts.dense())  # type: ignore[arg-type]

    @property
    def _needs_blocks(self) -> bool:
        """Whether all items' scores would outgrow a CPU's cache, and blocks of them can serve."""
        is_plain = self.batch.allowed is None and not isinstance(self._hidden, Matrix)
        return is_plain and self._head.shape[1] >= BLOCKS_FROM and on_cpu()

    @cached_property
    def _products(self) -> jax.Array:
        return self._hidden @ self._head

    @cached_property
    def _softmax(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The logits, and their log-sum-exp in two parts: a huge peak would swallow the rest."""
        logits = self._products
        if jnp.ndim(self.params.bias):  # one bias for all items cancels, with exactly no gradient
            logits = logits + self.params.bias
        if self.batch.allowed is not None:
            logits = jnp.where(self.batch.allowed.dense() > 0, logits, EXCLUDED)
        peak = jax.lax.stop_gradient(logits).max(1)
        return logits, peak, jnp.log(jnp.exp(logits - peak[:, None]).sum(1))

    def _bias_of(self, items: Array) -> Scalar:
        return take(self.params.bias, items) if jnp.ndim(self.params.bias) else self.params.bias

    def _sampled_log_probability(self) -> jax.Array:
        """The other items' share of the normaliser is estimated from a weighted sample of them."""
        assert self.batch.sampled is not None
        items, log_weight = self.batch.sampled
        rivals = self._hidden @ take(self._head.T, items).T + self._bias_of(items) + log_weight
        rivals = jnp.where(
            self.action[:, None] == items, EXCLUDED, take(rivals, self.batch.context)
        )
        return -jax.nn.softplus(jax.nn.logsumexp(rivals, axis=1) - self.logit)
