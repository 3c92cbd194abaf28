"""A log made ready for cross-validated fits: merged, weighted and dealt into folds."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from dualjax.auto.features import is_mostly_empty, scaling
from dualjax.base.errors import check_count
from dualjax.data.arrays import HostMatrix
from dualjax.data.encoder import Encoder
from dualjax.data.examples import Examples
from dualjax.data.log import Log
from dualjax.data.merge import merge_contexts
from dualjax.data.scaling import Scaling
from dualjax.io import LogSource, read_log
from dualjax.solve.likelihood import Likelihood
from dualjax.solve.row_loss import RowLoss

TEMPER = 0.5  # the power of the propensities in the policy term: their full inverse is too noisy


@dataclass(frozen=True, eq=False)
class FoldedLog:
    """What `make_folds` makes of a log, for `fit_path` and `blend`.

    Attributes:
        inputs: [contexts, inputs] the log's distinct contexts, encoded.

    Example:
        >>> recipe.make_folds(log).inputs.shape[1]
        10

    Internal: `encoder`, `examples`, `fold`, `likelihood`, `log`, `n_folds`, `offset`, `row_loss`.
    """

    log: Log
    encoder: Encoder
    examples: Examples  # sorted by item; rewards in the likelihood's units
    likelihood: Likelihood
    fold: np.ndarray  # [rows]
    n_folds: int
    offset: np.ndarray | None = None  # [rows] what is added to the logged item's score

    @property
    def inputs(self) -> HostMatrix:
        return self.examples.inputs

    @cached_property
    def row_loss(self) -> RowLoss:
        return RowLoss.of(self.likelihood, self.examples.reward, self.examples.count)


def make_folds(
    log: LogSource, encoder: Scaling | None = None, n_folds: int = 3, seed: int = 0
) -> FoldedLog:
    """Encodes a log, merges each user's repeats, and deals the users into folds.

    Repeats of one user, context and item count for less the more their rewards agree. Rewards from
    0 to 1 get the logistic likelihood, and any others squared error.

    Args:
        log: Any log. It needs no propensities.
        encoder: By default, `scaling(log)`.
        n_folds: Of the cross-validation.
        seed: Of the deal.

    Example:
        >>> folded = recipe.make_folds(log, n_folds=2)
    """
    log = read_log(log)
    check_count("n_folds", n_folds, 2, 100)
    whole = Encoder.of(log, encoder or scaling(log))
    examples = merge_contexts(Examples.encoded(log, whole))
    if is_mostly_empty(examples.inputs) != sparse.issparse(examples.inputs):
        flip = sparse.csr_array.toarray if sparse.issparse(examples.inputs) else sparse.csr_array
        examples = replace(examples, inputs=flip(examples.inputs))
    fit, fold = Likelihood.of(log.reward, log.count), log.folds(n_folds, seed)
    examples = replace(examples, reward=examples.reward / fit.reward_scale)
    if log.user is None:
        merged, first = merge_rows(examples, fold)
    else:
        merged, first = merge_rows(examples, log.user, discount=True)
    return FoldedLog(log, whole, merged, fit, fold[first], n_folds)


def click_sizes(reward: np.ndarray, fit: Likelihood) -> np.ndarray:
    """How much of a click each reward is, in the likelihood's units. Those that are not from 0 to 1
    count above their mean."""
    return np.maximum(reward - (0 if fit.is_logistic else fit.level), 0)


def merge_rows(
    examples: Examples, group: np.ndarray, discount: bool = False
) -> tuple[Examples, np.ndarray]:
    """One row, of the mean reward, for each item, context and group; and each row's first event.

    Its propensity is such that the inverses are tempered, and then averaged over the clicks.
    """
    pair = pd.factorize(examples.context.astype(np.int64) * (int(group.max()) + 1) + group)[0]
    keys = examples.action.astype(np.int64) * len(examples) + pair
    _, first, row = np.unique(keys, return_index=True, return_inverse=True)
    reward, count, repeats = examples.reward, np.bincount(row, examples.count), np.bincount(row)
    mean = np.bincount(row, examples.count * reward) / np.maximum(count, 1e-30)
    propensity = None
    if examples.propensity is not None:
        importance = examples.count * (np.abs(reward) + 1e-9)
        inverse = np.bincount(row, importance / examples.propensity**TEMPER)
        propensity = (np.bincount(row, importance) + 1e-30) / (inverse + 1e-30)
    if discount and repeats.max() > 1:
        within = np.sum((reward - mean[row]) ** 2) / np.sum(repeats - 1)
        agreement = np.clip(1 - within / max(reward.var(), 1e-12), 0, 1)
        count = count / (1 + (repeats - 1) * agreement)
    return replace(examples.rows(first), reward=mean, count=count, propensity=propensity), first
