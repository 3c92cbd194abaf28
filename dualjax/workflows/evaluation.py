"""From a log and a policy to estimates and a verdict."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from dualjax.base.errors import DualjaxWarning, InputError, check_choice, check_count
from dualjax.data.identities import one_user_per_context
from dualjax.data.log import Log
from dualjax.io import LogSource, read_log
from dualjax.learners.design import Design, plain_design
from dualjax.learners.propensity import with_estimated_propensity
from dualjax.learners.reward_model import CrossFit, cross_fit
from dualjax.ope import estimators as formulas
from dualjax.ope.feedback import Feedback, Values
from dualjax.ope.intervals import bootstrap, check_level, slope
from dualjax.ope.result import Evaluation
from dualjax.ope.verdict import UNSURE, diagnose, doubts, judge
from dualjax.serving.policy import Policy
from dualjax.workflows.expectations import expected_reward, predict, remainders, unseen_mass
from dualjax.workflows.targets import Target, TargetSource, as_target

ALWAYS = ("ips", "snips", "dm", "dr")
PLAIN: dict[str, Callable[[Feedback], Values]] = {
    name: getattr(formulas, name)
    for name in (*ALWAYS, "sndr", "beta_ips", "implicit_exploration", "log_smoothing")
}
# Each estimator that has a parameter, and the parameter that holds weights to about m.
TUNABLE: dict[str, tuple[Callable[[Feedback, float], Values], Callable[[float], float]]] = {
    "clipped_ips": (formulas.ips, lambda m: m),
    "subgaussian_ips": (formulas.subgaussian_ips, lambda m: 1 / (1 + m)),
    "clipped_dr": (formulas.dr, lambda m: m),
    "switch_dr": (formulas.switch_dr, lambda m: m),
    "shrinkage_dr": (formulas.shrinkage_dr, lambda m: 4 * m**2),
    "subgaussian_dr": (formulas.subgaussian_dr, lambda m: 1 / (1 + m)),
}
ESTIMATORS = (*PLAIN, *TUNABLE, "mrdr", "cab")
ESTIMATED = "the propensities are estimates, and the intervals leave out their error"
IN_SAMPLE = "the policy was trained on this log, so its estimates are too high"


def evaluate(
    log: LogSource,
    policy: TargetSource,
    *,
    epsilon: float = 0.0,
    estimators: Sequence[str] | None = None,
    level: float = 0.95,
    estimate_propensity: bool = False,
    seed: int = 0,
) -> Evaluation:
    """Estimates a policy's mean reward from a log, and compares it with the logging policy's.

    Args:
        log: A `Log`, or anything that `read_log` reads.
        policy: A `Policy`, judged as it is served; `"uniform"`; or a table of probabilities,
            [events, items], [events, items, positions] or [items], in the order of `log.items`.
        epsilon: How often a `Policy` shows a random allowed item instead of its best.
        estimators: Those to report besides ips, snips, dm and dr. By default all that apply.
        level: Of the intervals.
        estimate_propensity: Use a model of the logging policy in place of logged propensities.
        seed: Of the reward model's folds, and of the resampling.

    Returns:
        An `ope.Evaluation`.

    Example:
        >>> coins = dualjax.Log.from_arrays([[0.0]] * 200, [0, 1] * 100, [1, 0] * 100, [0.5] * 200)
        >>> result = dualjax.evaluate(coins, [0.9, 0.1])
        >>> result.verdict, round(result.estimates["snips"].value, 3)
        ('better', 0.9)
    """
    check_level(level)
    check_count("seed", seed, 0, 2**63 - 1)
    log = read_log(log)
    in_sample = isinstance(policy, Policy) and policy.trained_on == log.fingerprint
    log = one_user_per_context(with_propensity(log, estimate_propensity, seed))
    result = assess(log, as_target(log, policy, epsilon), estimators, level, seed)
    if in_sample:
        advice = f"{IN_SAMPLE}; evaluate on another log, or use tune"
        result = replace(result, warnings=(advice, *result.warnings))
        if result.verdict == "better":
            result = replace(result, verdict=UNSURE, reason=IN_SAMPLE)
    return warn_of_doubts(result, estimate_propensity)


def with_propensity(log: Log, estimate: bool, seed: int) -> Log:
    if estimate:
        return replace(with_estimated_propensity(log, seed), logging=None)
    if log.propensity is None:
        raise InputError(
            "the log has no propensities, which offline estimates need; name their column with "
            "propensity=, or have them estimated with estimate_propensity=True"
        )
    return log


def warn_of_doubts(result: Evaluation, estimated: bool) -> Evaluation:
    """Raises the result's warnings, for the caller of the caller."""
    if estimated:
        reason = f"{result.reason}, going by estimated propensities"
        result = replace(result, reason=reason, warnings=(*result.warnings, ESTIMATED))
    for message in result.warnings:
        warnings.warn(message, DualjaxWarning, stacklevel=3)
    return result


def assess(
    log: Log, target: Target, estimators: Sequence[str] | None, level: float, seed: int
) -> Evaluation:
    names = _names(log, estimators)
    design = plain_design(log, seed)
    model = cross_fit(design, seed=seed)
    feedback = _feedback(log, target, model)
    draws = bootstrap(log.count, log.user, seed)
    found = diagnose(feedback, log.user, unseen_mass(log, target), log.logging is not None, draws)
    caps = np.unique(np.geomspace(1, max(found.max_weight, 1), 6))[::-1].tolist()

    def candidates(name: str) -> Iterator[tuple[float | None, Values]]:
        if name in PLAIN:
            yield None, PLAIN[name](feedback)
        elif name == "mrdr":
            yield None, formulas.dr(_feedback(log, target, _mrdr_model(design, feedback, seed)))
        elif name == "cab":
            for cap, remainder in zip(caps, remainders(log, target, model, caps).T, strict=True):
                yield cap, formulas.cab(feedback, cap, remainder)
        else:
            formula, parameter = TUNABLE[name]
            # Smooth estimators come close to the plain one only far above the largest weight.
            for cap in (100 * caps[0], *caps):
                yield parameter(cap), formula(feedback, parameter(cap))

    estimates, differences, parameters = {}, {}, {}
    for name in names:
        tried = [
            (
                parameter,
                draws.estimate(values, level),
                draws.estimate(formulas.minus_logged_reward(feedback, values), level),
            )
            for parameter, values in candidates(name)
        ]
        parameter, estimates[name], differences[name] = tried[slope([t[1] for t in tried])]
        if parameter is not None:
            parameters[name] = parameter
    verdict, reason = judge(feedback, found, differences, draws, level)
    logging, said = draws.estimate(Values(log.reward), level), tuple(doubts(feedback, found))
    return Evaluation(
        verdict, reason, estimates, differences, parameters, logging, found, said, level
    )


def _names(log: Log, wanted: Sequence[str] | None) -> list[str]:
    unfit = {"cab": "whole logging distributions"} if log.logging is None else {}
    unfit |= {"log_smoothing": "rewards of 0 or more"} if log.reward.min() < 0 else {}
    if wanted is None:
        return [name for name in ESTIMATORS if name not in unfit]
    wanted = [wanted] if isinstance(wanted, str) else wanted
    for name in wanted:
        check_choice("estimator", name, ESTIMATORS)
        if name in unfit:
            raise InputError(f"{name} needs {unfit[name]}, which this log does not have")
    return list(dict.fromkeys([*ALWAYS, *wanted]))


def _feedback(log: Log, target: Target, model: CrossFit) -> Feedback:
    assert log.propensity is not None
    predicted = predict(model, model.fold, log.context, log.action)
    expected = expected_reward(log, target, model)
    return Feedback(log.reward, log.propensity, target.probability, predicted, expected, log.weight)


def _mrdr_model(design: Design, feedback: Feedback, seed: int) -> CrossFit:
    """Fitted under the event weights pi (1 - p) / p^2 (Farajtabar et al. 2018)."""
    emphasis = np.asarray(feedback.weight * (1 - feedback.propensity) / feedback.propensity)
    if not (mean := feedback.mean(emphasis)):
        return cross_fit(design, seed=seed)
    # Scaled to add up to their effective number, so that the prior keeps its proper say.
    return cross_fit(
        design, seed=seed, emphasis=emphasis * float(mean / feedback.mean(emphasis**2))
    )
