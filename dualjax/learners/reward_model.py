"""Cross-fitted reward predictions: no event is predicted by a model that saw its user."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from dualjax.data.log import Log
from dualjax.learners.design import Design, plain_design
from dualjax.learners.regression import is_logistic, regress
from dualjax.models import Linear
from dualjax.packing.batch import Predicted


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
    design: Design, n_folds: int = 2, seed: int = 0, emphasis: np.ndarray | None = None
) -> CrossFit:
    """`emphasis` reweights the events, as MRDR does."""
    log = design.log
    fold, logistic, models = log.folds(n_folds, seed), is_logistic(log), []
    weight = log.count if emphasis is None else log.count * emphasis
    for held in range(n_folds):
        events = np.flatnonzero((fold != held) & (weight > 0))
        if not len(events):
            zeros = np.zeros((log.n_features + 1, log.n_items), np.float32)
            models.append(Linear(zeros[1:], zeros[0]))
            continue
        # The contexts stay where they are: `select` would copy them.
        part = replace(
            log, weight=weight[events], **{n: getattr(log, n)[events] for n in _EVENT_FIELDS}
        )
        models.append(regress(part, design.prior, logistic).model)
    return CrossFit(fold, log.contexts, models, logistic)


_EVENT_FIELDS = ("context", "action", "reward")


def predictions(log: Log, seed: int = 0) -> tuple[Log, Predicted]:
    """The log with each context row in one fold only, and the predictions for those rows."""
    fitted = cross_fit(plain_design(log, seed), seed=seed)
    n_folds = len(fitted.models)
    keys, context = np.unique(
        log.context.astype(np.int64) * n_folds + fitted.fold, return_inverse=True
    )
    rows, fold = np.divmod(keys, n_folds)
    inputs = np.column_stack([fitted.inputs[rows], np.ones(len(rows), np.float32)])
    left = np.hstack([inputs * (fold == held)[:, None] for held in range(n_folds)])
    right = np.vstack([part for model in fitted.models for part in model])
    views = log.views
    split = replace(
        log,
        context=context.astype(np.int32),
        contexts=log.contexts[rows],
        allowed=None if log.allowed is None else log.allowed[rows],
        logging=None if log.logging is None else log.logging[rows],
        views=views and views._replace(start=views.start[rows], stop=views.stop[rows]),
    )
    return split, Predicted(left, right, np.bool_(fitted.logistic))
