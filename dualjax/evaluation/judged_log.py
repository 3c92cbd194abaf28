"""A log made ready to judge policies on: audited, without their training rows, and with a reward
model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from dualjax.bayes.own_rewards import is_own_model, with_own_rewards
from dualjax.bayes.reward_model import RewardModel, reward_fitter
from dualjax.checks.examination import Examination
from dualjax.data.log import Log
from dualjax.data.splitting import deal_counts, without_features
from dualjax.evaluation.expectations import expected_reward, unseen_mass
from dualjax.evaluation.lists import logger_probability
from dualjax.evaluation.targets import Target
from dualjax.ope.feedback import Feedback
from dualjax.ope.support import Events, Side


@dataclass(frozen=True, eq=False)
class JudgedLog:
    log: Log  # with no leaks, and with whatever is resampled as one for its users
    rows: np.ndarray | None  # [events] their rows in the given log; None if they are the same
    fold: np.ndarray | None  # [events] for the reward model; None for folds of users
    seed: int

    @cached_property
    def events(self) -> Events:
        return Events(self.log.action, self.log.count, self.log.user, self.seed)

    @cached_property
    def fit_rewards(self) -> Callable[..., RewardModel]:
        """Takes an `emphasis`, if any."""
        return partial(reward_fitter(self.log, self.seed), self.fold)

    @cached_property
    def model(self) -> RewardModel:
        return self.fit_rewards()

    def on_its_rows(self, target: Target) -> Target:
        """A target of the given log, on these events."""
        return target if self.rows is None else target.take(self.rows)

    def feedback(self, target: Target, model: RewardModel) -> Feedback:
        log = self.log
        predicted = model.of_pairs(model.fold, log.context, log.action)
        expected = expected_reward(log, target, model)
        probabilities = logger_probability(log), target.probability
        side = log.side.logged(log.context, log.action)
        return Feedback(log.reward, *probabilities, predicted, expected, log.weight, side=side)

    def side(self, target: Target) -> Side:
        feedback, unseen = self.feedback(target, self.model), unseen_mass(self.log, target)
        return Side(self.events, feedback, unseen, self.log.logging is not None)


def log_to_judge(
    audit: Examination, kept: np.ndarray, seed: int, reward_model: Any = None
) -> JudgedLog:
    """`kept` masks the rows to judge on."""
    given = without_features(audit.log, audit.leaks)
    log = replace(given, user=audit.units(), views=None)
    if audit.weighting.kind == "feature":
        log = replace(log, weight=None)
    elif audit.weighting.kind == "sampling" and log.weight is not None:
        # Each row is one draw. The scale is free, and is set so that a click counts as one.
        user = np.arange(len(log), dtype=np.int32) if log.user is None else log.user
        clicks = log.weight[(log.reward != 0) & (log.weight > 0)]
        scale = clicks @ clicks / clicks.sum() if len(clicks) else log.weight.mean()
        log = replace(log, user=user, weight=log.weight / scale)
    kept = kept & (log.count > 0)
    if log.page is not None:
        kept = np.bincount(log.page, ~kept)[log.page] == 0
        kept = kept if kept.any() else log.count > 0
    rows = None if kept.all() else np.flatnonzero(kept)
    log = log if rows is None else log.select(rows)
    fold = None
    if log.user is None and log.weight is not None:
        log, fold, dealt = deal_counts(log, [0.5, 0.5], seed)
        rows = dealt if rows is None else rows[dealt]
    if is_own_model(reward_model):
        given = replace(given if rows is None else given.select(rows), weight=log.weight)
        fold = log.folds(2, seed) if fold is None else fold
        log = with_own_rewards(replace(log, parts=None), given, reward_model, fold)
    return JudgedLog(log, rows, fold, seed)
