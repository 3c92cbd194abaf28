"""A log made ready to judge policies on: audited, without their training rows, and with a reward
model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dualjax.base.errors import InputError
from dualjax.checks.examination import Examination
from dualjax.checks.overlap import Overlap, find_overlap, overlap_finding
from dualjax.data.log import Log
from dualjax.data.sketch import event_hashes
from dualjax.data.splitting import deal_counts, without_features
from dualjax.learners.design import Design, judging_design
from dualjax.learners.propensity import with_estimated_propensity
from dualjax.learners.reward_model import CrossFit, cross_fit
from dualjax.ope.feedback import Feedback
from dualjax.ope.result import Finding
from dualjax.ope.support import Events, Side
from dualjax.serving.policy import Policy
from dualjax.workflows.expectations import expected_reward, predict, unseen_mass
from dualjax.workflows.targets import Target

MIN_FRESH = 0.02  # the least share of a log that is worth judging on after its shared rows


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
    def design(self) -> Design:
        return judging_design(self.log, self.seed)

    @cached_property
    def model(self) -> CrossFit:
        return cross_fit(self.design, self.seed, self.fold)

    def on_its_rows(self, target: Target) -> Target:
        """A target of the given log, on these events."""
        if (rows := self.rows) is None:
            return target
        return Target(target.probability[rows], lambda e: target.rows(rows[e]), target.by_context)

    def feedback(self, target: Target, model: CrossFit) -> Feedback:
        log = self.log
        assert log.propensity is not None
        predicted = predict(model, model.fold, log.context, log.action)
        expected = expected_reward(log, target, model)
        columns = log.reward, log.propensity, target.probability, predicted, expected, log.weight
        return Feedback(*columns)

    def side(self, target: Target) -> Side:
        feedback, unseen = self.feedback(target, self.model), unseen_mass(self.log, target)
        return Side(self.events, feedback, unseen, self.log.logging is not None)


def log_to_judge(found: Examination, kept: np.ndarray, weights: str, seed: int) -> JudgedLog:
    """`kept` masks the rows to judge on, and `weights` says how to read their weights."""
    log = replace(without_features(found.log, found.leaks), user=found.units(), views=None)
    if weights == "feature":
        log = replace(log, weight=None)
    elif weights == "sampling" and log.weight is not None:
        # Each row is one draw. The scale is free, and is set so that a click counts as one.
        user = np.arange(len(log), dtype=np.int32) if log.user is None else log.user
        clicks = log.weight[(log.reward != 0) & (log.weight > 0)]
        scale = clicks @ clicks / clicks.sum() if len(clicks) else log.weight.mean()
        log = replace(log, user=user, weight=log.weight / scale)
    kept = kept & (log.count > 0)
    rows = None if kept.all() else np.flatnonzero(kept)
    log = log if rows is None else log.select(rows)
    if log.user is not None or log.weight is None:
        return JudgedLog(log, rows, None, seed)
    dealt = deal_counts(log, [0.5, 0.5], seed)
    return JudgedLog(dealt.log, dealt.rows if rows is None else rows[dealt.rows], dealt.fold, seed)


def with_propensity(found: Examination, estimate: bool, seed: int) -> Examination:
    """Estimates come from the features that were known before the item was chosen."""
    log = found.log
    if estimate:
        known = without_features(log, found.leaks)
        log = replace(log, propensity=with_estimated_propensity(known, seed).propensity)
    elif log.propensity is None:
        raise InputError(
            "the log has no propensities, which offline estimates need; name their column with "
            "propensity=, or have them estimated with estimate_propensity=True"
        )
    return replace(found, log=log)


def fresh_rows(log: Log, policies: Sequence[object]) -> tuple[np.ndarray, list[list[Finding]]]:
    """[events] whether to judge on the row, and for each policy what was found of its training.

    Shared rows stay in if they cannot all be told apart, or if nothing else would be left.
    """
    kept = log.count > 0
    findings: list[list[Finding]] = []
    for policy in policies:
        overlap = _overlap(log, policy) if isinstance(policy, Policy) else None
        if overlap is None:
            findings.append([])
            continue
        rest = kept & ~overlap.shared
        is_left_out = overlap.is_complete and rest.mean() >= MIN_FRESH
        kept = rest if is_left_out else kept
        findings.append([overlap_finding(overlap, is_left_out)])
    return kept, findings


def _overlap(log: Log, policy: Policy) -> Overlap | None:
    if "overlap" in log.declared.trusted:
        return None
    if policy.seen is None:  # a version-1 file knows only the whole log
        is_same = policy.trained_on == log.fingerprint
        return Overlap(np.ones(len(log), bool), True) if is_same else None
    return find_overlap(log, event_hashes(log, policy.schema), policy.seen)
