"""The forward pass: the scores of a batch's rows, by whichever route its layout makes cheapest."""

from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np

from dualjax.base.aliases import Array, PyTree, Scalar
from dualjax.base.backend import on_cpu, take
from dualjax.base.errors import InputError
from dualjax.data.side import NO_SIDE
from dualjax.losses import log_softmax
from dualjax.losses.normaliser import log_normaliser
from dualjax.losses.plackett_luce import EXCLUDED, log_conditionals
from dualjax.models.positioned import Positioned
from dualjax.models.protocol import Inputs, accepts_sparse, is_pair_model, score_pairs
from dualjax.packing.batch import Batch, logged_pairs, offered_pairs
from dualjax.packing.by_section import by_section
from dualjax.packing.matrix import DENSE_UP_TO, Matrix, pair_scores
from dualjax.packing.offers import Candidates
from dualjax.packing.tiles import Tiled

BLOCKS_FROM = 8192  # items


class Forward:
    """The part of `Scores` that runs the model."""

    params: PyTree  # a `Model`, whose own fields a term may read
    whole: PyTree  # with its position bias, if it has one
    batch: Batch
    _parent: "Forward | None" = None  # whose contexts these rows share, and so its products

    def __init__(self, params: PyTree, batch: Batch) -> None:
        if isinstance(batch, Batch) and np.ndim(batch.total):
            raise InputError("this batch holds several logs; map over them with jax.vmap")
        self.whole, self.batch = params, batch
        self.params = params.model if isinstance(params, Positioned) else params

    @property
    def action(self) -> Array:
        return self.batch.action

    @cached_property
    def logit(self) -> jax.Array:
        """The score of the logged action, by the cheapest route."""
        (self.batch.side or NO_SIDE).refuse_sets("this loss")
        if is_pair_model(self.params):
            return score_pairs(self.params, *logged_pairs(self.batch))
        batch, hidden, head = self.batch, self._hidden, self._head
        offset = 0 if batch.offset is None else batch.offset
        if batch.pairs is not None and hidden is batch.contexts:
            n_rows = len(self.action) // batch.n_sections
            route = partial(pair_scores, head, self.params.bias, n_rows)
            return by_section(batch.n_sections, route, batch.pairs) + offset
        bias = self._bias_of(self.action) + offset
        n_logits = len(batch.contexts.block) * head.shape[1]
        if isinstance(hidden, Matrix) or n_logits <= len(self.action) * len(head):
            return batch.of_rows(self._products, self.action) + bias
        return (batch.of_rows(hidden) * take(head.T, self.action)).sum(1) + bias

    @cached_property
    def log_probability(self) -> jax.Array:
        """ln pi, of the logged action."""
        batch, n_sections = self.batch, self.batch.n_sections
        (batch.side or NO_SIDE).refuse_sets("this loss")
        if batch.sampled is not None:
            return self._sampled_log_probability()
        if (listed := batch.listed) is not None:
            each = log_conditionals(batch.of_rows(self._softmax[0]), listed)
            counts = jnp.where(jnp.asarray(batch.is_joint), 1, listed == self._place[:, None])
            return (each * counts).sum(1)
        if on_cpu() and (hidden := self._plain_hidden) is not None:
            model = self._head, self.params.bias
            if self._head.shape[1] >= BLOCKS_FROM:  # all items' scores would outgrow the cache
                return self.logit - batch.of_rows(log_normaliser(hidden, *model))
            if max(self._head.shape) <= DENSE_UP_TO:
                route = partial(log_softmax.of_few_items, *model)
                return by_section(n_sections, route, hidden, batch.local_context, self.action)
        if (tiles := self._plain_tiles) is not None:
            model = self._head, self.params.bias
            if batch.bands is not None:
                return by_section(n_sections, partial(log_softmax.of_bands, *model), batch.bands)
            route = partial(log_softmax.of_tiles, *model)
            return by_section(n_sections, route, tiles, batch.local_context, self.action)
        logits, peak, normaliser = self._softmax
        return batch.of_rows(logits, self._place) - batch.of_rows(peak) - batch.of_rows(normaliser)

    @cached_property
    def _head(self) -> jax.Array:
        return jnp.asarray(self.params.head)

    @cached_property
    def _hidden(self) -> Inputs:
        contexts = self.batch.contexts
        if not isinstance(contexts, Matrix):
            raise InputError("this batch is for a model of pairs; pack the log like= your policy")
        is_sparse = not contexts.is_dense or self.batch.pairs is not None
        keeps = is_sparse and accepts_sparse(self.params)
        return self.params.embed(contexts if keeps else contexts.dense())  # type: ignore[arg-type]

    @property
    def _plain_hidden(self) -> jax.Array | None:
        """The last layer's inputs, if they are dense and every item is open."""
        if self.batch.allowed is not None or self.batch.offers is not None:
            return None
        if isinstance(self._hidden, Matrix):
            return self._hidden.dense() if self._hidden.is_dense else None
        return jnp.asarray(self._hidden)

    @property
    def _plain_tiles(self) -> Tiled | None:
        """The same, if they are in tiles."""
        is_plain = self.batch.allowed is None and self.batch.offers is None
        return self._hidden.tiled if is_plain and isinstance(self._hidden, Matrix) else None

    @cached_property
    def _products(self) -> jax.Array:
        if self._parent is not None:
            return self._parent._products
        hidden, head = self._hidden, self._head
        if isinstance(hidden, Matrix) or not on_cpu() or len(head) <= head.shape[1]:
            return hidden @ head
        # For the gradient of a plain product, XLA would transpose all the contexts at every step.
        return jnp.einsum("ch,ih->ci", hidden, jax.lax.optimization_barrier(head.T))

    @cached_property
    def _softmax(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The logits, and their log-sum-exp in two parts: a huge peak would swallow the rest."""
        logits = self._logits()
        peak = jax.lax.stop_gradient(logits).max(1)
        return logits, peak, jnp.log(jnp.exp(logits - peak[:, None]).sum(1))

    def _logits(self) -> jax.Array:
        if (offers := self.batch.offers) is not None:
            logits = jnp.where(offers.is_open, self._candidate_logits(offers), EXCLUDED)
        elif jnp.ndim(self.params.bias):  # one bias for all items cancels, with exactly no gradient
            logits = self._products + self.params.bias
        else:
            logits = self._products
        if self.batch.allowed is not None:
            logits = jnp.where(self.batch.allowed.dense() > 0, logits, EXCLUDED)
        return logits

    def _candidate_logits(self, offers: Candidates) -> jax.Array:
        if is_pair_model(self.params):
            return score_pairs(self.params, *offered_pairs(self.batch))
        assert offers.item is not None
        if isinstance(self._hidden, Matrix) or self._head.shape[1] <= 8 * offers.item.shape[1]:
            products = jnp.take_along_axis(self._products, offers.item, axis=1)
        else:
            products = (self._hidden[:, None] * take(self._head.T, offers.item)).sum(2)
        return products + self._bias_of(offers.item)

    @property
    def _place(self) -> Array:
        """[rows] the logged item's column in a table."""
        return self.action if self.batch.offers is None else self.batch.offers.place

    def _bias_of(self, items: Array) -> Scalar:
        return take(self.params.bias, items) if jnp.ndim(self.params.bias) else self.params.bias

    def _sampled_log_probability(self) -> jax.Array:
        """The other items' share of the normaliser is estimated from a weighted sample of them."""
        assert self.batch.sampled is not None
        items, log_weight = self.batch.sampled
        rivals = self._hidden @ take(self._head.T, items).T + self._bias_of(items) + log_weight
        rivals = jnp.where(self.action[:, None] == items, EXCLUDED, self.batch.of_rows(rivals))
        return -jax.nn.softplus(jax.nn.logsumexp(rivals, axis=1) - self.logit)
