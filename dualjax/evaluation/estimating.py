"""Every estimator's value of one policy."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dualjax.base.errors import InputError, check_choice
from dualjax.bayes.reward_model import RewardModel
from dualjax.data.log import Log
from dualjax.evaluation.expectations import remainders
from dualjax.evaluation.judged_log import JudgedLog
from dualjax.evaluation.lists import ASSUMPTIONS, ListEstimates, ratio_kind, unfit_for
from dualjax.evaluation.targets import Target
from dualjax.ope import estimators as formulas
from dualjax.ope.feedback import Feedback, Values
from dualjax.ope.intervals import Estimate, slope
from dualjax.ope.support import Side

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
GROUPED = {"mips": formulas.mips, "offcem": formulas.offcem}
ESTIMATORS = (*PLAIN, *TUNABLE, "mrdr", "cab", *GROUPED, *ASSUMPTIONS)


class Estimates(NamedTuple):
    """By each estimator's name."""

    values: dict[str, Estimate]
    differences: dict[str, Estimate]
    parameters: dict[str, float]


def estimator_names(
    log: Log, target: Target, wanted: Sequence[str] | None, has_groups: bool
) -> list[str]:
    unfit = {"cab": "whole logging distributions"} if log.logging is None else {}
    unfit |= {"log_smoothing": "rewards of 0 or more"} if log.reward.min() < 0 else {}
    unfit |= {} if has_groups else dict.fromkeys(GROUPED, "groups= of items")
    unfit |= unfit_for(log, target.served is not None)
    if ratio_kind(log) != "marginal":
        needs = "marginal propensities and a reward for each slot"
        unfit |= dict.fromkeys(["cab", *GROUPED], needs)
        wanted = [*GROUPED] if has_groups else wanted
    if wanted is None:
        return [name for name in ESTIMATORS if name not in unfit]
    wanted = [wanted] if isinstance(wanted, str) else wanted
    for name in wanted:
        check_choice("estimator", name, ESTIMATORS)
        if name in unfit:
            raise InputError(f"{name} needs {unfit[name]}, which this log does not have")
    return list(dict.fromkeys([*ALWAYS, *wanted, *(GROUPED if has_groups else ())]))


def estimate_all(
    judged: JudgedLog,
    target: Target,
    side: Side,
    names: Sequence[str],
    level: float,
    group_weight: np.ndarray | None,
) -> Estimates:
    feedback, draws = side.feedback, judged.events.draws
    caps = np.unique(np.geomspace(1, max(side.found.max_weight, 1), 6))[::-1].tolist()

    def candidates(name: str) -> Iterator[tuple[float | None, Values]]:
        if name in PLAIN:
            yield None, PLAIN[name](feedback)
        elif name in GROUPED:
            assert group_weight is not None
            yield None, GROUPED[name](feedback, group_weight)
        elif name in ASSUMPTIONS:
            assert target.served is not None
            lists = ListEstimates(judged.log, target.served, feedback, judged.model.fold)
            yield None, lists.values(name)
        elif name == "mrdr":
            yield None, formulas.dr(judged.feedback(target, _mrdr_model(judged, feedback)))
        elif name == "cab":
            cut_off = remainders(judged.log, target, judged.model, caps).T
            for cap, remainder in zip(caps, cut_off, strict=True):
                yield cap, formulas.cab(feedback, cap, remainder)
        else:
            formula, parameter = TUNABLE[name]
            # Smooth estimators come close to the plain one only far above the largest weight.
            for cap in (100 * caps[0], *caps):
                yield parameter(cap), formula(feedback, parameter(cap))

    chosen = Estimates({}, {}, {})
    for name in names:
        tried = []
        for parameter, values in candidates(name):
            difference = draws.estimate(formulas.minus_logged_reward(feedback, values), level)
            tried.append((draws.estimate(values, level), difference, parameter))
        best = _select([value for value, _, _ in tried])
        chosen.values[name], chosen.differences[name], parameter = tried[best]
        if parameter is not None:
            chosen.parameters[name] = parameter
    return chosen


def _select(estimates: Sequence[Estimate]) -> int:
    """SLOPE forgives much. The first candidate has the least bias, and must not rule one out."""
    _, lowest, highest = estimates[0]
    plausible = [j for j, each in enumerate(estimates) if lowest <= each.value <= highest] or [0]
    return plausible[slope([estimates[j] for j in plausible])]


def _mrdr_model(judged: JudgedLog, feedback: Feedback) -> RewardModel:
    """Fitted under the event weights pi (1 - p) / p^2 (Farajtabar et al. 2018)."""
    emphasis = np.asarray(feedback.weight * (1 - feedback.propensity) / feedback.propensity)
    if not (mean := feedback.mean(emphasis)):
        return judged.model
    # Scaled to add up to their effective number, so that the prior keeps its proper say.
    emphasis = emphasis * float(mean / feedback.mean(emphasis**2))
    return judged.fit_rewards(emphasis)
