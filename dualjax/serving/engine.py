"""A policy's scores and deviations, for many requests or for one, and the lists made of them."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dualjax.base.aliases import Array
from dualjax.base.errors import InputError, check_count
from dualjax.base.feature_rows import FeatureRows
from dualjax.data.pair_encoder import PairEncoder, PairSource
from dualjax.models.crossed_towers import CrossedTowers
from dualjax.models.pair_posterior import PairPosterior, score_variance
from dualjax.models.posterior import Posterior
from dualjax.serving.blocks import Block, finite, item_blocks, pair_blocks
from dualjax.serving.exploration import Exploration
from dualjax.serving.one_request import RequestReader, Unusual
from dualjax.serving.origins import Origin
from dualjax.serving.ranking import Ranking, rank
from dualjax.serving.requests import Requests
from dualjax.serving.scorer import Scorer

Measure = Callable[..., Array]  # of raw contexts, or of a pair model's three inputs


class Scored(NamedTuple):
    """Nothing is computed until it is asked for. Both give blocks of the same shapes."""

    items: np.ndarray
    scores: Callable[[], Iterator[Block]]
    deviations: Callable[[], Iterator[Block]]


@dataclass(frozen=True, eq=False)
class Engine:
    """What it caches never changes, so threads may share it."""

    scorer: Scorer
    origin: Origin
    posterior: Posterior | PairPosterior | None

    def of_many(self, requests: Requests) -> Scored:
        (encoder, model), assortment = self.scorer, requests.assortment
        if not isinstance(encoder, PairEncoder):
            return self._scored(
                assortment.items, lambda f: item_blocks(f, encoder, model, requests)
            )
        is_stored = assortment.features is self.origin.item_features
        items = (
            self._item_rows
            if is_stored
            else encoder.of_items(assortment.features, assortment.items)
        )
        source = PairSource(encoder, items, assortment.pairs)
        return self._scored(assortment.items, lambda f: pair_blocks(f, source, requests))

    def of_one(self, record: Mapping[Any, Any], candidates: Any) -> Scored:
        """Raises `Unusual` at what only the readers of tables can take."""
        (context, item, pairs), encoder = self._reader(record, candidates), self.scorer.encoder
        inputs: tuple[Any, ...] = (context,)
        if is_of_pairs := isinstance(encoder, PairEncoder):
            item = np.arange(len(self.origin.items))[None] if item is None else item
            row = None if pairs is None else np.arange(len(pairs))
            inputs = PairSource(encoder, self._item_rows, pairs).inputs(context, item, row)

        def blocks(measure: Measure) -> Iterator[Block]:
            with np.errstate(over="ignore", invalid="ignore"):
                found = finite(measure(*inputs), 0)
            if is_of_pairs and item is not None:
                return iter([Block(np.broadcast_to(found, item.shape), item)])
            return iter([Block(found if item is None else found[:, item[0]], item)])

        return self._scored(self.origin.items, blocks)

    def as_table(self, record: Mapping[Any, Any]) -> pd.DataFrame | np.ndarray:
        """One request, for the readers."""
        if self.origin.schema.kind == "table":
            return pd.DataFrame([record])
        try:
            return self._reader.visitor.matrix([record])
        except Unusual:
            raise InputError(
                "a request of views or words must map each of them to a number"
            ) from None

    def _scored(self, items: np.ndarray, blocks: Callable[[Measure], Iterator[Block]]) -> Scored:
        is_of_pairs = isinstance(self.scorer.encoder, PairEncoder)
        score = self.scorer.pairs if is_of_pairs else self.scorer.__call__
        return Scored(items, partial(blocks, score), partial(blocks, self._deviation))

    def _deviation(self, *inputs: Any) -> Array:
        (encoder, model), posterior = self.scorer, self.posterior
        if posterior is None:
            raise InputError("this policy has no posterior; add one with recipe.with_posterior")
        if isinstance(posterior, Posterior):
            return posterior.deviations(model, encoder(*inputs))
        return np.sqrt(score_variance(*self._pair_moments, *inputs)) * (posterior.unit or 1)

    @cached_property
    def _pair_moments(self) -> tuple[CrossedTowers, CrossedTowers]:
        assert isinstance(self.posterior, PairPosterior)
        model = self.scorer.params
        in_units = model._replace(left=model.left / (self.posterior.unit or np.float32(1)))
        return in_units, self.posterior.variance.model

    @cached_property
    def _item_rows(self) -> FeatureRows:
        return self.scorer.encoder.of_items(self.origin.item_features, self.origin.items)

    @cached_property
    def _reader(self) -> RequestReader:
        return RequestReader(self.origin)


def ranked(scored: Scored, k: int, how: Exploration, seed: int | None = None) -> Ranking:
    check_count("k", k, 1, len(scored.items))
    random = np.random.default_rng(seed) if how.epsilon or how.method != "epsilon" else None
    unsure: Iterator[Any] = itertools.repeat(None)
    if how.method == "thompson":
        unsure = (block.score for block in scored.deviations())
    blocks = [rank(block, next(unsure), k, how, random) for block in scored.scores()]
    return (
        blocks[0] if len(blocks) == 1 else Ranking(*map(np.concatenate, zip(*blocks, strict=True)))
    )
