"""Verdicts on policies, less those that a finding of the audit rules out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from dualjax.base.errors import InputError, check_count, warn_of
from dualjax.bayes.own_rewards import is_own_model, is_table, with_table
from dualjax.checks import drift
from dualjax.checks.examination import Examination, examine
from dualjax.checks.findings import FALSE_ALARMS
from dualjax.checks.missing_rows import could_undo
from dualjax.checks.propensities import check_mean_weight
from dualjax.data.identities import one_user_per_context
from dualjax.data.log import Log
from dualjax.data.side import PREDICTED
from dualjax.data.splitting import without_features
from dualjax.evaluation.every_event import sides_of_parts
from dualjax.evaluation.grouping import Groups
from dualjax.evaluation.judged_log import JudgedLog, log_to_judge
from dualjax.evaluation.own_estimators import Estimators
from dualjax.evaluation.parts import judge_rows, judge_sides, shared_level
from dualjax.evaluation.reading import fresh_rows, has_row_per_event, reading_for
from dualjax.evaluation.targets import Target, TargetSource, as_target
from dualjax.fitting.propensity import with_estimated_propensity
from dualjax.io import LogSource, read_log
from dualjax.ope import gains
from dualjax.ope.estimators import dr_difference
from dualjax.ope.intervals import check_level
from dualjax.ope.result import Finding, Part
from dualjax.ope.support import Side
from dualjax.ope.verdict import UNSURE, Verdict, judge, span
from dualjax.policy import Policy
from dualjax.sim.exploring import Exploring


@dataclass(frozen=True)
class EvaluateOptions:
    """The keyword arguments of `evaluate`."""

    epsilon: float = 0.0
    estimators: Estimators | None = None
    level: float = 0.95
    estimate_propensity: bool = False
    seed: int = 0
    by: str | None = None
    periods: int | None = None
    sequential: bool = False
    groups: Groups | None = None
    reward_model: Any = None

    def __post_init__(self) -> None:
        check_level(self.level)
        check_count("seed", self.seed, 0, 2**63 - 1)
        if self.periods is not None:
            check_count("periods", self.periods, 1, 100)


@dataclass(frozen=True, eq=False)
class Judging:
    """Some policies on one log. They are known by their numbers, and the logger by None."""

    audit: Examination
    kept: np.ndarray  # [rows] whether to judge on it
    targets: Sequence[Target]
    own_findings: Sequence[Sequence[Finding]]  # of each policy's training and features
    options: EvaluateOptions
    sources: Sequence[tuple[TargetSource, float]] = ()  # of the targets, each with its epsilon

    @cached_property
    def judged(self) -> JudgedLog:
        return log_to_judge(self.audit, self.kept, self.options.seed, self.options.reward_model)

    @cached_property
    def held_sides(self) -> list[Side]:
        """On the rows of `judged`, which of a large log are a sample."""
        return [self.judged.side(self.judged.on_its_rows(target)) for target in self.targets]

    @cached_property
    def sides(self) -> list[Side]:
        if self.audit.log.parts is None or not self.sources or self.why_sampled:
            return self.held_sides
        return sides_of_parts(self.judged, self.sources, self.targets[0].facts)

    @property
    def why_sampled(self) -> str | None:
        """What keeps a verdict from passing over the log's parts."""
        policies = [policy for policy, _ in self.sources]
        is_tabled = not all(isinstance(policy, Policy | str) for policy in policies)
        causes = {
            "some of its rows must be left out": self.judged.rows is not None,
            f"its parts are not by visitor; say user={self.audit.cluster!r}": self.audit.cluster,
            "its propensities are estimated": self.options.estimate_propensity,
            "the reward model is your own": is_own_model(self.options.reward_model),
            "sequential=True needs the events in order": self.options.sequential,
            # Each part has its own rows, its own levels and, among candidates, its own items.
            "a function is judged": any(map(callable, policies)),
            "a table of probabilities is judged": any(map(has_row_per_event, policies))
            or (is_tabled and self.audit.log.allowed is not None),
        }
        return next((cause for cause, holds in causes.items() if holds), None)

    @cached_property
    def _by_outcome(self) -> dict[str, "Judging"]:
        """With each of the log's outcomes in the reward's place."""
        log, found = self.audit.log, {}
        aside = log.declared.set_aside  # whose rewards say nothing of another outcome
        aside = aside and replace(aside, reward=np.nan * aside.reward)
        told = replace(log.declared, set_aside=aside)
        options = replace(self.options, reward_model=None)  # the user's is of the reward
        for name, values in log.outcomes.items():
            parts = log.parts and log.parts.then(partial(_with_reward, name))
            own = replace(_with_reward(name, log), declared=told, parts=parts)
            other = replace(self, audit=replace(self.audit, log=own), options=options)
            found[name] = self if np.array_equal(values, log.reward) else other
        return found

    def outcomes(self, ours: int, theirs: int | None, level: float) -> tuple[Part, ...]:
        """Their intervals hold together at the level."""
        how = shared_level(level, len(self._by_outcome)), self.options.sequential
        return tuple(
            own.audited(judge_sides(name, *own.pair(ours, theirs), *how), ours, theirs)
            for name, own in self._by_outcome.items()
        )

    def audited(self, part: Part, ours: int, theirs: int | None) -> Part:
        cause = self.objection(ours, theirs, part)
        return part if cause is None else part._replace(verdict=UNSURE, reason=cause)

    @cached_property
    def _second_reading(self) -> "Judging":
        """With the weights read in the other way that the audit could not rule out."""
        weighting = self.audit.weighting
        other = weighting._replace(kind=weighting.rival or weighting.kind, rival=None)
        return replace(self, audit=replace(self.audit, weighting=other))

    @cached_property
    def findings(self) -> list[list[Finding]]:
        """For each policy, all that concerns it."""
        common, trusted = self.audit.findings, set(self.audit.log.declared.trusted)
        is_settled = any(f.blocks for f in common) or {"propensities", "propensity"} & trusted
        return [
            [*own, *common, *([] if is_settled else check_mean_weight(side))]
            for own, side in zip(self.own_findings, self.sides, strict=True)
        ]

    def pair(self, ours: int, theirs: int | None, held: bool = False) -> tuple[Side, Side]:
        sides = self.held_sides if held else self.sides
        return sides[ours], sides[ours].logger if theirs is None else sides[theirs]

    def verdict(self, ours: int, theirs: int | None, level: float) -> tuple[Verdict, Part | None]:
        """With the latest period, if things drift."""
        sides, sequential = self.pair(ours, theirs), self.options.sequential
        overall, latest = judge(*sides, level, sequential), None
        held = self.pair(ours, theirs, held=True)
        if (rows := self._latest_rows(*held, overall.difference.value)) is not None:
            latest = judge_rows("the latest tenth", *held, rows, level, sequential)
        if cause := self.objection(ours, theirs, overall):
            return Verdict(UNSURE, cause, overall.difference), latest
        if overall.verdict == UNSURE:
            return overall, latest
        if latest is not None and latest.verdict != overall.verdict:
            cause = f"in its latest tenth the difference is {span(latest.difference, level)}"
        elif self.audit.weighting.rival is not None:
            second = judge(*self._second_reading.pair(ours, theirs), level, sequential)
            if second.verdict != overall.verdict:
                name = self.audit.log.declared.weight_column
                cause = f"that rests on a guess at what {name!r} is; weight_kind= settles it"
        if cause:
            reason = f"over the whole log it looks {overall.verdict}, but {cause}"
            return Verdict(UNSURE, reason, overall.difference), latest
        return overall, latest

    def objection(self, ours: int, theirs: int | None, found: Verdict | Part) -> str | None:
        """Why this verdict cannot stand, on the log or on any part of it."""
        verdict, sides = found.verdict, self.pair(ours, theirs)
        for number, flattered in ((ours, "better"), (theirs, "worse")):
            for finding in () if number is None else self.findings[number]:
                # Having seen the log only flatters a policy, so it may still lose.
                is_spared = finding.check == "overlap" and verdict not in (flattered, UNSURE)
                if finding.blocks and not is_spared:
                    return finding.evidence
        if verdict == UNSURE:
            return None
        events = found.events if isinstance(found, Part) else sides[0].found.events
        if cause := could_undo(self.audit.log, *sides, found.difference, events):
            return f"it looks {verdict}, but {cause}"
        if self.options.estimate_propensity:
            factor = gains.hidden_choice(*sides)
            return (
                f"it looks {verdict}, going by estimated propensities; if something unlogged "
                f"changed the logger's odds of an item {factor:.3g}-fold, that could undo it"
            )
        return None

    def _latest_rows(self, ours: Side, theirs: Side, change: float) -> np.ndarray | None:
        """Where the logger drifts, or the difference dwindles in the course of the log."""
        log = self.judged.log
        is_trusted = "drift" in log.declared.trusted
        if is_trusted or not self.audit.is_ordered or len(log) < drift.MIN_DRIFT_EVENTS:
            return None
        order, values = drift.in_time_order(log), dr_difference(ours.feedback, theirs.feedback)
        terms = np.asarray(values.numerator + values.base)
        means = drift.block_means(terms[order], log.count[order])
        drifts = theirs.is_logger and any(f.check == "drift" for f in self.audit.findings)
        if drifts or drift.decline_p_value(np.sign(change) * means) < FALSE_ALARMS:
            return order[-(len(log) // drift.LATEST) :]
        return None


def _with_reward(outcome: str, log: Log) -> Log:
    side = log.side.having(per_pair={PREDICTED: None})
    return replace(log, reward=log.outcomes[outcome].astype(float), side=side)


def start_judging(
    source: LogSource, policies: Sequence[TargetSource], options: EvaluateOptions
) -> Judging:
    plain = [each.policy if isinstance(each, Exploring) else each for each in policies]
    log = read_log(source, **reading_for([*plain, options.reward_model]))
    audit = examined_for_verdict(log, options)
    is_learnt = [isinstance(policy, Policy) for policy in policies]
    # Epsilon goes to the learnt policies. If there is none, `as_target` is to refuse it.
    epsilons = [options.epsilon if learnt or not any(is_learnt) else 0.0 for learnt in is_learnt]
    targets = [
        as_target(log, policy, epsilon).take(np.flatnonzero(audit.ripe))
        if audit.ripe is not None and has_row_per_event(policy)
        else as_target(audit.log, policy, epsilon)
        for policy, epsilon in zip(policies, epsilons, strict=True)
    ]
    # What one policy's rules know of the items shows the logger's caps to all.
    facts = {name: column for target in targets for name, column in target.facts.items()}
    targets = [target._replace(facts=facts) for target in targets]
    kept, findings = fresh_rows(audit.for_fitting(), plain)
    for policy, own in zip(plain, findings, strict=True):
        own += leaks_read(audit, policy)
    return Judging(audit, kept, targets, findings, options, [*zip(policies, epsilons, strict=True)])


def examined_for_verdict(log: Log, options: EvaluateOptions) -> Examination:
    """Estimated propensities come from the features that were known before the item was chosen."""
    log.side.refuse_sets("a verdict")
    model = options.reward_model
    if isinstance(model, Policy) and model.trained_on == log.fingerprint:
        warn_of(["the reward_model has seen this log, which biases dr; give a learner instead"])
    log = one_user_per_context(with_table(log, model) if is_table(model) else log)
    if options.estimate_propensity:
        audit = examine(replace(log, propensity=None, logging=None))
        fitted = with_estimated_propensity(without_features(audit.log, audit.leaks), options.seed)
        log = replace(audit.log, propensity=fitted.propensity, declared=fitted.declared)
        return replace(audit, log=log)
    if log.propensity is None:
        raise InputError(
            "the log has no propensities, which offline estimates need; name their column with "
            "propensity=, or have them estimated with estimate_propensity=True"
        )
    return examine(log)


def leaks_read(found: Examination, policy: TargetSource) -> list[Finding]:
    """A policy that reads a leak cannot be served as it is judged."""
    if isinstance(policy, Policy):
        schemas = policy.schema, *getattr(policy.encoder, "side_schemas", ())
        reads = {name.casefold() for schema in schemas for name, _ in schema.columns}
        names, who = [n for n in found.leaks if n.casefold() in reads], "the policy reads"
        remedy = "fit it again without that column"
    elif callable(policy):
        names, who = found.leaks, "the function is given"
        remedy = "name that in ignore="
    else:
        names = found.leaks if has_row_per_event(policy) else []
        who, remedy = "the table may have been made from", "if it was not, name that in ignore="
    late = "which is not known before the recommendation"
    checks = {finding.column: finding.check for finding in found.findings}
    return [Finding(checks[n], n, f"{who} {n!r}, {late}", remedy, blocks=True) for n in names]
