"""Cross-fitted reward predictions: no event is predicted by a model that saw its user."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import special

from dualjax.data.catalogue import candidate_table
from dualjax.data.examples import Examples, Predicted
from dualjax.data.log import Log
from dualjax.data.pair_encoder import calls_for_pairs
from dualjax.learners.design import Design, judging_design, plain_design
from dualjax.learners.likelihoods import likelihood_of
from dualjax.learners.pair_rewards import PairFit, pair_cross_fit
from dualjax.learners.regression import regress
from dualjax.models import Linear
from dualjax.serving.blocks import SCORES_PER_BLOCK


class CrossFit(NamedTuple):
    fold: np.ndarray  # [events]
    inputs: np.ndarray  # [contexts, inputs]
    models: list[Linear]  # each fitted on all folds but its own
    logistic: bool

    def of_pairs(self, fold: np.ndarray, context: np.ndarray, item: np.ndarray) -> np.ndarray:
        """The predicted reward of each (fold, context, item)."""
        weights = np.stack([linear.weights.T for linear in self.models])
        scores = np.stack([linear.bias for linear in self.models])[fold, item].astype(float)
        size = max(1, SCORES_PER_BLOCK // max(weights.shape[2], 1))
        for first in range(0, len(item), size):
            part = slice(first, first + size)
            slopes = weights[fold[part], item[part]]
            scores[part] += np.einsum("ij,ij->i", self.inputs[context[part]], slopes)
        return special.expit(scores) if self.logistic else scores

    def predict(self, fold: int, contexts: np.ndarray) -> np.ndarray:
        """[contexts, items] expected rewards, for events of this fold."""
        scores = self.inputs[contexts] @ self.models[fold].weights + self.models[fold].bias
        return special.expit(scores) if self.logistic else scores


RewardModel: TypeAlias = CrossFit | PairFit


def reward_fitter(log: Log, seed: int) -> Callable[..., RewardModel]:
    """An estimator's reward model, as a function of `cross_fit`'s `fold` and `emphasis`."""
    if calls_for_pairs(log):
        return partial(pair_cross_fit, log, seed)
    return partial(cross_fit, judging_design(log, seed), seed)


def cross_fit(
    design: Design,
    seed: int = 0,
    fold: np.ndarray | None = None,
    emphasis: np.ndarray | None = None,
) -> CrossFit:
    """In two folds, of users unless they are given. `emphasis` reweights events, as MRDR does."""
    examples, models = design.examples, []
    fold = examples.folds(2, seed) if fold is None else fold
    logistic = likelihood_of(examples).is_logistic
    if emphasis is not None:
        examples = replace(examples, count=examples.count * emphasis)
    for held in range(2):
        if len(rows := np.flatnonzero((fold != held) & (examples.count > 0))):
            part = examples.rows(rows)
            models.append(
                regress(part, design.prior, likelihood_of(part, plain=not logistic)).model
            )
        else:
            zeros = np.zeros((examples.n_inputs + 1, examples.n_items), np.float32)
            models.append(Linear(zeros[1:], zeros[0]))
    return CrossFit(fold, examples.inputs, models, logistic)


def with_predictions(examples: Examples, log: Log, seed: int = 0) -> Examples:
    """The log's examples with each context row in one fold only, and predictions for those rows."""
    is_of_pairs = examples.by_candidates and calls_for_pairs(log)
    fitted = pair_cross_fit(log, seed) if is_of_pairs else cross_fit(plain_design(log, seed), seed)
    n_folds = len(fitted.models)
    keys, context = np.unique(
        log.context.astype(np.int64) * n_folds + fitted.fold, return_inverse=True
    )
    rows, fold = np.divmod(keys, n_folds)
    examples = examples.contexts(rows, context)
    if isinstance(fitted, PairFit) or examples.by_candidates:
        item = candidate_table(examples.allowed, None, (len(rows), log.n_items))[0]
        row, table = np.nonzero(item >= 0)[0], np.zeros(item.shape, np.float32)
        table[item >= 0] = fitted.of_pairs(fold[row], rows[row], item[item >= 0])
        return replace(examples, predicted=Predicted(table, None, np.False_))
    inputs = np.column_stack([fitted.inputs[rows], np.ones(len(rows), np.float32)])
    left = np.hstack([inputs * (fold == held)[:, None] for held in range(n_folds)])
    right = np.vstack([part for model in fitted.models for part in model])
    predicted = Predicted(left, right, np.bool_(fitted.logistic))
    return replace(examples, predicted=predicted)
