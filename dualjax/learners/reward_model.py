"""Cross-fitted reward predictions: no event is predicted by a model that saw its user."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from dualjax.data.examples import Examples, Predicted
from dualjax.data.log import Log
from dualjax.learners.design import Design, plain_design
from dualjax.learners.likelihoods import likelihood_of
from dualjax.learners.regression import regress
from dualjax.models import Linear


class CrossFit(NamedTuple):
    fold: np.ndarray  # [events]
    inputs: np.ndarray  # [contexts, inputs]
    models: list[Linear]  # each fitted on all folds but its own
    logistic: bool

    def predict(self, fold: int, contexts: np.ndarray) -> np.ndarray:
        """[contexts, items] expected rewards, for events of this fold."""
        scores = self.inputs[contexts] @ self.models[fold].weights + self.models[fold].bias
        return special.expit(scores) if self.logistic else scores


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
    fitted = cross_fit(plain_design(log, seed), seed=seed)
    n_folds = len(fitted.models)
    keys, context = np.unique(
        log.context.astype(np.int64) * n_folds + fitted.fold, return_inverse=True
    )
    rows, fold = np.divmod(keys, n_folds)
    inputs = np.column_stack([fitted.inputs[rows], np.ones(len(rows), np.float32)])
    left = np.hstack([inputs * (fold == held)[:, None] for held in range(n_folds)])
    right = np.vstack([part for model in fitted.models for part in model])
    predicted = Predicted(left, right, np.bool_(fitted.logistic))
    return replace(examples.contexts(rows, context), predicted=predicted)
