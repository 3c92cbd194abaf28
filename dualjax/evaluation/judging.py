"""Verdicts on policies, less those that a finding of the audit rules out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dualjax.base.errors import check_count
from dualjax.checks import drift
from dualjax.checks.examination import Examination, examine
from dualjax.checks.findings import FALSE_ALARMS
from dualjax.checks.propensities import check_mean_weight
from dualjax.data.identities import one_user_per_context
from dualjax.data.log import Log
from dualjax.evaluation import parts
from dualjax.evaluation.grouping import Groups
from dualjax.evaluation.judged_log import JudgedLog, fresh_rows, log_to_judge, with_propensity
from dualjax.evaluation.targets import Target, TargetSource, as_target
from dualjax.io import LogSource, read_log
from dualjax.ope import gains
from dualjax.ope.estimators import dr_difference
from dualjax.ope.intervals import check_level
from dualjax.ope.result import Finding, Part
from dualjax.ope.support import Side
from dualjax.ope.verdict import UNSURE, Verdict, judge, span
from dualjax.policy import Policy


@dataclass(frozen=True)
class EvaluateOptions:
    """The keyword arguments of `evaluate`."""

    epsilon: float = 0.0
    estimators: Sequence[str] | None = None
    level: float = 0.95
    estimate_propensity: bool = False
    seed: int = 0
    by: str | None = None
    periods: int | None = None
    sequential: bool = False
    groups: Groups | None = None

    def __post_init__(self) -> None:
        check_level(self.level)
        check_count("seed", self.seed, 0, 2**63 - 1)
        if self.periods is not None:
            check_count("periods", self.periods, 1, 100)


@dataclass(frozen=True, eq=False)
class Judging:
    """Some policies on one log. They are known by their numbers, and the logger by None."""

    found: Examination
    kept: np.ndarray  # [rows] whether to judge on it
    targets: Sequence[Target]
    own_findings: Sequence[Sequence[Finding]]  # of each policy's training and features
    asked: EvaluateOptions

    @cached_property
    def judged(self) -> JudgedLog:
        return log_to_judge(self.found, self.kept, self.found.weighting.kind, self.asked.seed)

    @cached_property
    def sides(self) -> list[Side]:
        return [self.judged.side(self.judged.on_its_rows(target)) for target in self.targets]

    @cached_property
    def _second_reading(self) -> "Judging":
        weighting = self.found.weighting
        other = weighting._replace(kind=weighting.rival or weighting.kind, rival=None)
        return replace(self, found=replace(self.found, weighting=other))

    @cached_property
    def findings(self) -> list[list[Finding]]:
        """For each policy, all that concerns it."""
        common, trusted = self.found.findings, set(self.found.log.declared.trusted)
        is_settled = any(f.blocks for f in common) or {"propensities", "propensity"} & trusted
        return [
            [*own, *common, *([] if is_settled else check_mean_weight(side))]
            for own, side in zip(self.own_findings, self.sides, strict=True)
        ]

    def pair(self, ours: int, theirs: int | None) -> tuple[Side, Side]:
        return self.sides[ours], self.sides[ours].logger if theirs is None else self.sides[theirs]

    def verdict(self, ours: int, theirs: int | None, level: float) -> tuple[Verdict, Part | None]:
        """With the latest period, if things drift."""
        sides, sequential = self.pair(ours, theirs), self.asked.sequential
        found, latest = judge(*sides, level, sequential), None
        if (rows := self._latest_rows(*sides, found.difference.value)) is not None:
            events = self.judged.events.take(rows)
            one, other = (side.take(rows, events) for side in sides)
            latest = parts.compare_sides("the latest tenth", one, other, level, sequential)
        if cause := self.objection(ours, theirs, found.verdict):
            return Verdict(UNSURE, cause, found.difference), latest
        if found.verdict == UNSURE:
            return found, latest
        if latest is not None and latest.verdict != found.verdict:
            cause = f"in its latest tenth the difference is {span(latest.difference, level)}"
        elif self.found.weighting.rival is not None:
            second = judge(*self._second_reading.pair(ours, theirs), level, sequential)
            if second.verdict != found.verdict:
                name = self.found.log.declared.weight_column
                cause = f"that rests on a guess at what {name!r} is; weight_kind= settles it"
        if cause:
            reason = f"over the whole log it looks {found.verdict}, but {cause}"
            return Verdict(UNSURE, reason, found.difference), latest
        return found, latest

    def objection(self, ours: int, theirs: int | None, verdict: str) -> str | None:
        """Why this verdict cannot stand, on the log or on any part of it."""
        for number, flattered in ((ours, "better"), (theirs, "worse")):
            for finding in () if number is None else self.findings[number]:
                # Having seen the log only flatters a policy, so it may still lose.
                is_spared = finding.check == "overlap" and verdict not in (flattered, UNSURE)
                if finding.blocks and not is_spared:
                    return finding.evidence
        if self.asked.estimate_propensity and verdict != UNSURE:
            factor = gains.hidden_choice(*self.pair(ours, theirs))
            return (
                f"it looks {verdict}, going by estimated propensities; if something unlogged "
                f"changed the logger's odds of an item {factor:.3g}-fold, that could undo it"
            )
        return None

    def _latest_rows(self, ours: Side, theirs: Side, change: float) -> np.ndarray | None:
        """Where the logger drifts, or the difference dwindles in the course of the log."""
        log = self.judged.log
        is_trusted = "drift" in log.declared.trusted
        if is_trusted or not self.found.is_ordered or len(log) < drift.MIN_DRIFT_EVENTS:
            return None
        order, values = drift.in_time_order(log), dr_difference(ours.feedback, theirs.feedback)
        means = drift.block_means(
            np.asarray(values.numerator + values.base)[order], log.count[order]
        )
        drifts = theirs.is_logger and any(f.check == "drift" for f in self.found.findings)
        if drifts or drift.fall(np.sign(change) * means) < FALSE_ALARMS:
            return order[-(len(log) // drift.LATEST) :]
        return None


def reading_for(policies: Sequence[TargetSource]) -> dict[str, Any]:
    """Options of `read_log`. A table of probabilities needs every row as it is."""
    learnt = [policy for policy in policies if isinstance(policy, Policy)]
    tables = [policy for policy in policies if _has_row_per_event(policy)]
    return {"like": learnt[0] if learnt else None, "condense": not tables}


def _has_row_per_event(policy: TargetSource) -> bool:
    if isinstance(policy, list | tuple):
        return len(policy) > 0 and np.ndim(policy[0]) > 0
    return getattr(policy, "ndim", 1) > 1


def start_judging(
    source: LogSource, policies: Sequence[TargetSource], asked: EvaluateOptions
) -> Judging:
    log = one_user_per_context(read_log(source, **reading_for(policies)))
    found = examined_for_verdict(log, asked.estimate_propensity, asked.seed)
    is_learnt = [isinstance(policy, Policy) for policy in policies]
    epsilons = [asked.epsilon * (learnt or not any(is_learnt)) for learnt in is_learnt]
    targets = [as_target(found.log, *each) for each in zip(policies, epsilons, strict=True)]
    kept, findings = fresh_rows(found.for_fitting(), policies)
    for policy, own in zip(policies, findings, strict=True):
        own += leaks_read(found, policy)
    return Judging(found, kept, targets, findings, asked)


def examined_for_verdict(log: Log, estimate_propensity: bool, seed: int) -> Examination:
    if estimate_propensity:
        log = replace(log, propensity=None, logging=None)
    return with_propensity(examine(log), estimate_propensity, seed)


def leaks_read(found: Examination, policy: TargetSource) -> list[Finding]:
    """A policy that reads a leak cannot be served as it is judged."""
    if isinstance(policy, Policy):
        schemas = policy.schema, *getattr(policy.encoder, "side_schemas", ())
        reads = {name.casefold() for schema in schemas for name, _ in schema.columns}
        names, who = [n for n in found.leaks if n.casefold() in reads], "the policy reads"
        remedy = "fit it again without that column"
    else:
        names = found.leaks if _has_row_per_event(policy) else []
        who, remedy = "the table may have been made from", "if it was not, name that in ignore="
    late = "which is not known before the recommendation"
    checks = {finding.column: finding.check for finding in found.findings}
    return [Finding(checks[n], n, f"{who} {n!r}, {late}", remedy, blocks=True) for n in names]
