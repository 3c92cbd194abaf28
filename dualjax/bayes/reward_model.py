"""Cross-fitted reward predictions: no event is predicted by a model that saw its user."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dualjax.bayes.designs import plain_design, scaled
from dualjax.bayes.enriching import enriched
from dualjax.data.catalogue import candidate_table
from dualjax.data.encoder import Encoder, calls_for_pairs, learn_pair_encoder
from dualjax.data.examples import Examples, Predicted
from dualjax.data.log import Log
from dualjax.data.names import lookup
from dualjax.data.subsampling import sampled_rows, subsample
from dualjax.models.additive import Additive
from dualjax.models.terms import Slopes
from dualjax.serving.alignment import as_ids
from dualjax.serving.blocks import PAIRS_PER_BLOCK
from dualjax.serving.requests import aligned_log
from dualjax.solve import priors
from dualjax.solve.block_newton import BlockNewton
from dualjax.solve.likelihood import Likelihood
from dualjax.solve.posterior import Posterior
from dualjax.solve.rows import Rows, embedded, unscaled

SOLVE_BUDGET = 2e7  # items x features^3


class Encoding(NamedTuple):
    encoder: Encoder
    slopes: Slopes | None = None  # whose features are the inputs of a model of items' ids

    def of(self, examples: Examples) -> Examples:
        if self.slopes is None:
            return examples
        return replace(examples, inputs=embedded(self.slopes, examples.inputs))


class RewardModel(NamedTuple):
    fold: np.ndarray  # [events]
    examples: Examples
    models: list[Additive]  # each fitted on all folds but its own
    likelihood: Likelihood
    encoding: Encoding
    place: np.ndarray | None = None  # [log's items] among those of `examples`, if they differ

    def for_log(self, log: Log, fold: np.ndarray) -> "RewardModel":
        """The same models, to predict other events. An unknown item counts as the last."""
        own = aligned_log(log, self.encoding.encoder)
        examples = self.encoding.of(Examples.encoded(own, self.encoding.encoder))
        place = lookup(as_ids(own.items), as_ids(log.items)) % own.n_items
        return self._replace(fold=fold, examples=examples, place=place)

    def of_pairs(self, fold: np.ndarray, context: np.ndarray, item: np.ndarray) -> np.ndarray:
        """The predicted reward of each (fold, context, item)."""
        scores, item = np.zeros(len(item)), item if self.place is None else self.place[item]
        for number, model in enumerate(self.models):
            own = np.flatnonzero(fold == number)
            for first in range(0, len(own), PAIRS_PER_BLOCK):
                rows = own[first : first + PAIRS_PER_BLOCK]
                asked = replace(self.examples, context=context[rows], action=item[rows])
                scores[rows] = Rows.of(asked).scores(model)
        return self.likelihood.reward(scores)

    def predict(self, fold: int, contexts: np.ndarray) -> np.ndarray:
        """[contexts, items] expected rewards, for events of this fold."""
        if self.examples.source is None:
            scores = self.models[fold].scores(self.examples.inputs[contexts])
            return self.likelihood.reward(scores if self.place is None else scores[:, self.place])
        n_items = self.examples.n_items if self.place is None else len(self.place)
        row, item = np.divmod(np.arange(len(contexts) * n_items), n_items)
        return self.of_pairs(np.full(len(row), fold), contexts[row], item).reshape(
            len(contexts), -1
        )


def reward_fitter(log: Log, seed: int) -> Callable[..., RewardModel]:
    """An estimator's reward model, as a function of `cross_fit`'s `fold` and `emphasis`.

    It only lowers the variance, and so must be cheap: it has no factors, and few features.
    """
    width = max(4, int((SOLVE_BUDGET / log.n_items) ** (1 / 3)))
    return partial(cross_fit, *_problem(log, seed, calls_for_pairs(log), width), seed)


def cross_fit(
    examples: Examples,
    prior: Posterior,
    encoding: Encoding,
    seed: int = 0,
    fold: np.ndarray | None = None,
    emphasis: np.ndarray | None = None,
) -> RewardModel:
    """In two folds, of users unless they are given. `emphasis` reweights events, as MRDR does."""
    fold, models = examples.folds(2, seed) if fold is None else fold, []
    weighted = examples if emphasis is None else replace(examples, count=examples.count * emphasis)
    for held in range(2):
        found, part = prior, weighted.rows(np.flatnonzero((fold != held) & (weighted.count > 0)))
        if len(part):
            kept, count = sampled_rows(part.reward, part.count, seed)
            solver = BlockNewton(prior, Rows.of(replace(part.rows(kept), count=count)))
            if "crossed" in prior.gaussians:
                for names in (priors.MAINS, None, priors.MAINS):
                    solver.step(names)
            else:
                solver.settle(most=30)
            found = solver.posterior
        models.append(unscaled(found.model))
    return RewardModel(fold, examples, models, prior.likelihood, encoding)


def with_predictions(examples: Examples, log: Log, seed: int = 0) -> Examples:
    """The log's examples with each context row in one fold only, and predictions for those rows."""
    fitted = cross_fit(*_problem(log, seed, examples.by_candidates and calls_for_pairs(log)), seed)
    n_folds, fit = len(fitted.models), fitted.likelihood
    keys, context = np.unique(
        log.context.astype(np.int64) * n_folds + fitted.fold, return_inverse=True
    )
    rows, fold = np.divmod(keys, n_folds)
    examples = examples.contexts(rows, context)
    if examples.by_candidates:
        item = candidate_table(examples.allowed, None, (len(rows), log.n_items))[0]
        row, table = np.nonzero(item >= 0)[0], np.zeros(item.shape, np.float32)
        table[item >= 0] = fitted.of_pairs(fold[row], rows[row], item[item >= 0])
        return replace(examples, predicted=Predicted(table, None, np.False_))
    left = np.hstack([fitted.examples.inputs[rows] * (fold == j)[:, None] for j in range(n_folds)])
    right = np.stack([model.terms["slopes"].weights for model in fitted.models])
    right[:, 0] += fit.level  # the first feature is 1
    right = np.float32(fit.reward_scale) * np.vstack([*right])
    return replace(examples, predicted=Predicted(left, right, np.bool_(fit.is_logistic)))


def _problem(
    log: Log, seed: int, by_pairs: bool, width: int = 512
) -> tuple[Examples, Posterior, Encoding]:
    fit, log = Likelihood.of(log.reward, log.count), enriched(log)
    if by_pairs:
        encoder = learn_pair_encoder(subsample(log, seed))
        prior = priors.of_terms(priors.pair_terms(encoder, fit.level), fit, encoder.fields)
        return Examples.encoded(log, encoder), prior, Encoding(encoder)
    encoder, examples = scaled(log)
    design = plain_design(log, examples.inputs, seed, width)
    encoding = Encoding(encoder, design.prior(fit).model.terms["slopes"])
    design = design._replace(features=None, n_inputs=len(design.group))
    return encoding.of(examples), design.prior(fit), encoding
