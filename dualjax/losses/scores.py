"""What a loss term sees: the model's view of a batch, computed on demand and only once."""

from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from dualjax.base.aliases import Array, Scalar
from dualjax.base.backend import take
from dualjax.base.errors import InputError
from dualjax.base.unfused import beside_reduction
from dualjax.data.side import GROUP_CODE, GROUP_PROPENSITY, NO_SIDE, PREDICTED
from dualjax.losses import log_softmax
from dualjax.losses.forward import Forward
from dualjax.losses.plackett_luce import without
from dualjax.models.positioned import Positioned
from dualjax.models.two_stage import group_sum
from dualjax.ope.feedback import ByName, Feedback

MANY_ROWS = 20_000  # from which a quicker sum is worth compiling


class Scores(Forward):
    """One forward pass, shared by all terms of a loss. Each part is computed when first read.

    A row stands for several equal events, or for none if it is padding. So reduce rows with `mean`,
    `sum` and `variance` only, and guard roots and logarithms: a count of 0 does not remove a NaN.

    With candidates from a catalogue, a table's columns are each context's candidates, padded. With
    pages, the policy is Plackett-Luce, and pi and p are of the log's kind: see docs/lists.md.

    Attributes:
        params: The model.
        action: [rows] the logged item.
        reward: [rows] r.
        propensity: [rows] p.
        logit: [rows] z, the model's score of the logged item.
        seen: [rows] how often its slot is seen, by a `Positioned` model; or None.
        probability: [rows] pi, its softmax probability among the allowed items.
        log_probability: [rows] ln pi.
        weight: [rows] w = pi / p.
        feedback: The rows as an `ope.Feedback`, which makes any estimator a loss.
        clicked: The same `Scores` for the rows with a reward other than 0, which are far fewer.
        log_probabilities: [contexts, items] ln of the softmax.
        logging: [contexts, items] the logger's whole distribution, if the log has it.
        predicted: [contexts, items] cross-fitted rewards, for a `term(reward_model=True)`.
        groups: [1 or contexts, items] codes, equal within a group, for a `term(groups=True)`.
        group_weight: [rows] pi over p, of the logged item's whole group.
        side: The arrays of `Log.with_side`, by name. One of events is [rows, ...]. The others are
            tables for `logged` and `expected`: [contexts, 1, ...] of contexts, [1 or contexts,
            items, ...] of items, and [contexts, items, ...] of pairs.

    Example:
        >>> @losses.term
        ... def subgaussian(scores, hparams):
        ...     return -ope.subgaussian_ips(scores.feedback, hparams["power"]).value
        >>> round(float(subgaussian(params, batch, {"power": 0.1})), 2)
        -0.01

    Internal: `batch`, `policy_sum`, `total`, `whole`.
    """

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
        terms = self.batch.count * values
        return jnp.sum(beside_reduction(terms) if np.size(terms) >= MANY_ROWS else terms)

    def policy_sum(self, factor: Scalar, link: log_softmax.Link = jnp.positive) -> jax.Array:
        """`sum(factor * link(log_probability))`, which on a large batch takes a single pass."""
        batch = self.batch
        is_plain = type(self) is Scores and batch.n_sections == 1 and batch.listed is None
        if batch.bands is None or not is_plain or self._plain_tiles is None:
            return self.sum(factor * link(self.log_probability))
        (batch.side or NO_SIDE).refuse_sets("this loss")
        model = self._head, jnp.asarray(self.params.bias)
        factors = batch.bands.dealt(jnp.asarray(batch.count * factor, self._head.dtype))
        return log_softmax.sum_over_bands(link, model, factors, batch.bands.stacked)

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
        table, of_rows = self._of_candidates(table), self.batch.of_rows
        if self.batch.listed is None:
            return of_rows((jnp.exp(self.log_probabilities) * table).sum(1))
        return (self._in_slot * self._by_row(table)).sum(1)

    def logged(self, table: Array) -> jax.Array:
        """[rows] each row's own entry of a table.

        Args:
            table: [contexts or 1, items or 1, ...].

        Example:
            >>> scores = losses.Scores(params, batch)
            >>> round(float(scores.mean(scores.logged(scores.log_probabilities))), 3)
            -2.303
        """
        table = self._of_candidates(table)
        column = self._place if table.shape[1] > 1 else jnp.zeros_like(self._place)
        return take(table[0], column) if len(table) == 1 else self.batch.of_rows(table, column)

    @cached_property
    def side(self) -> dict[str, Array]:
        side = self.batch.side or NO_SIDE
        tables = {name: array[:, None] for name, array in side.per_context.items()}
        tables |= {name: array[None] for name, array in side.per_item.items()} | {**side.per_pair}
        return ByName(side.per_event, **{n: self._of_candidates(t) for n, t in tables.items()})

    @cached_property
    def clicked(self) -> "Scores":
        """The same, for the rows with a reward other than 0."""
        if (rows := self.batch.clicked) is None:
            return self
        if rows.contexts is not None:
            return type(self)(self.whole, rows)
        found = type(self)(self.whole, rows._replace(contexts=self.batch.contexts))
        found._parent = self if self.batch.pairs is None else None
        return found

    @property
    def propensity(self) -> Array:
        if self.batch.propensity is None:
            raise InputError(
                "this method needs propensities, and the log has none; use auto, likelihood, "
                "pessimistic_ridge or blob, or set estimate_propensity"
            )
        return self.batch.propensity

    @cached_property
    def seen(self) -> jax.Array | None:
        if self.batch.position is None or not isinstance(self.whole, Positioned):
            return None
        return take(self.whole.seen, self.batch.position)

    @cached_property
    def probability(self) -> jax.Array:
        return jnp.exp(self.log_probability)

    @cached_property
    def weight(self) -> jax.Array:
        """The importance weight, pi / p."""
        return self.probability / self.propensity

    @cached_property
    def groups(self) -> jax.Array:
        if GROUP_CODE not in self.side:
            raise InputError("this loss needs groups of items: use fit, or pack(log, loss=loss)")
        return jnp.asarray(self.side[GROUP_CODE], np.int32)

    @cached_property
    def group_weight(self) -> jax.Array:
        if self.batch.listed is None:
            mass = self.logged(group_sum(jnp.exp(self.log_probabilities), self.groups))
        else:
            is_alike = self._by_row(self.groups) == self.logged(self.groups)[:, None]
            mass = (self._in_slot * is_alike).sum(1)
        return mass / self.side[GROUP_PROPENSITY]

    @cached_property
    def feedback(self) -> Feedback:
        table = self.predicted if self.batch.predicted or PREDICTED in self.side else None
        modelled = (None, None) if table is None else (self.logged(table), self.expected(table))
        rows = jnp.asarray(self.reward), self.propensity, self.probability
        own = (self.batch.side or NO_SIDE).per_event
        side = {name: x if name in own else self.logged(x) for name, x in self.side.items()}
        return Feedback.unchecked(*rows, *modelled, self.batch.count, self.total, side=side)

    @cached_property
    def log_probabilities(self) -> jax.Array:
        """[contexts, items]"""
        logits, peak, normaliser = self._softmax
        return logits - peak[:, None] - normaliser[:, None]

    @cached_property
    def logging(self) -> jax.Array:
        """[contexts, items] the logging policy's whole distribution."""
        if self.batch.offers is not None and self.batch.offers.chance is not None:
            return jnp.asarray(self._of_candidates(self.batch.offers.chance))
        if self.batch.logging is None:
            raise InputError("this loss needs whole logging distributions (RecoGym's ps-a)")
        return self.batch.logging.dense()

    @cached_property
    def predicted(self) -> jax.Array:
        """[contexts, items] the rewards that a cross-fitted model expects."""
        if PREDICTED in self.side:
            return jnp.asarray(self.side[PREDICTED], np.float32)
        if self.batch.predicted is None:
            raise InputError("this loss needs predicted rewards: use pack(log, reward_model=True)")
        left, right, logistic = self.batch.predicted
        product = jnp.matmul(left, right)
        return jnp.where(logistic, jax.nn.sigmoid(product), product)

    @cached_property
    def _in_slot(self) -> jax.Array:
        """[rows, items] the policy of a row's slot, given the items above it on its page."""
        listed = jnp.asarray(self.batch.listed)
        above = jnp.where(jnp.cumsum(listed == self._place[:, None], axis=1) == 0, listed, -1)
        return jax.nn.softmax(without(self.batch.of_rows(self._softmax[0]), above))

    def _by_row(self, table: Array) -> Array:
        return table if len(table) == 1 else self.batch.of_rows(table)

    def _of_candidates(self, table: Array) -> Array:
        """A table with a column for each of the catalogue's items will do too."""
        offers, table = self.batch.offers, jnp.atleast_2d(table)
        if offers is None or table.shape[1] in (1, n_columns := offers.is_open.shape[-1]):
            return table
        if offers.item is None:  # the catalogue is padded
            return table[:, np.minimum(np.arange(n_columns), table.shape[1] - 1)]
        if offers.items is not None:
            raise InputError("a table of items must be side data to meet a model of pairs")
        return jnp.take_along_axis(table, offers.item, axis=1)
