"""Cross-fitted reward predictions from the features of items and of pairs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from dualjax.data.examples import Examples
from dualjax.data.log import Log
from dualjax.data.pair_encoder import PairSource, learn_pair_encoder
from dualjax.data.thinning import affordable
from dualjax.learners.likelihoods import likelihood_of
from dualjax.learners.pair_regression import blank_model, start_ascent
from dualjax.learners.variational import CROSSES, MAINS
from dualjax.models.crossed_towers import CrossedTowers
from dualjax.models.positioned import Positioned
from dualjax.serving.blocks import PAIRS_PER_BLOCK


class PairFit(NamedTuple):
    """It offers what a `CrossFit` does."""

    fold: np.ndarray  # [events]
    log: Log
    source: PairSource
    models: list[CrossedTowers]  # each fitted on all folds but its own
    unit: float  # of the rewards; 0 if scores are logits

    def of_pairs(self, fold: np.ndarray, context: np.ndarray, item: np.ndarray) -> np.ndarray:
        """The predicted reward of each (fold, context, item)."""
        log, scores = self.log, np.zeros(len(item))
        for number, model in enumerate(self.models):
            own = np.flatnonzero(fold == number)
            for first in range(0, len(own), PAIRS_PER_BLOCK):
                rows = own[first : first + PAIRS_PER_BLOCK]
                pair = (
                    None if log.pair is None else log.pair[context[rows], item[rows]][:, None] - 1
                )
                inputs = self.source.inputs(log.contexts[context[rows]], item[rows, None], pair)
                scores[rows] = model.score_pairs(*inputs)[:, 0]
        return self.unit * scores if self.unit else special.expit(scores)

    def predict(self, fold: int, contexts: np.ndarray) -> np.ndarray:
        """[contexts, items]"""
        row, item = np.divmod(np.arange(len(contexts) * self.log.n_items), self.log.n_items)
        return self.of_pairs(np.full(len(row), fold), contexts[row], item).reshape(
            len(contexts), -1
        )


def pair_cross_fit(
    log: Log, seed: int, fold: np.ndarray | None = None, emphasis: np.ndarray | None = None
) -> PairFit:
    """Crosses without towers: a reward model only lowers the variance, and so must be cheap."""
    fold = log.folds(2, seed) if fold is None else fold
    encoder, fit = learn_pair_encoder(affordable(log, seed)), likelihood_of(Examples.of(log))
    weight, models = log.count * (1 if emphasis is None else emphasis), []
    for held in range(2):
        start = Positioned(blank_model(encoder, fit, 0), np.zeros(0, np.float32))
        if (rows := (fold != held) & (weight > 0)).any():
            part = affordable(replace(log, weight=weight).select(rows), seed)
            ascent = start_ascent(part, encoder, fit, start)
            for parts in (MAINS, (*MAINS, *CROSSES), MAINS):
                ascent.sweep(parts)
            start = ascent.model
        models.append(start.model)
    unit = 0.0 if fit.is_logistic else fit.unit
    return PairFit(fold, log, PairSource.of(encoder, log), models, unit)
