"""Whether a log shows that one policy beats another."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from dualjax.ope import gains
from dualjax.ope.estimators import snips
from dualjax.ope.intervals import Estimate
from dualjax.ope.support import MIN_CLICKS, NOTABLE_MASS, Side, unsupported_share

MIN_ESS = 30
MIN_USERS = 20
MANY_CLICKS = 200
POWER = 0.8  # with which the events that are said to be needed give a verdict
UNSURE = "cannot tell"


class Verdict(NamedTuple):
    verdict: str
    reason: str
    difference: Estimate
    events_needed: int | None = None


def judge(ours: Side, theirs: Side, level: float, sequential: bool = False) -> Verdict:
    """The verdict on our policy against theirs, which may be the logger."""
    measure = gains.anytime_difference if sequential else gains.difference
    change, reward = measure(ours, theirs, level), ours.feedback.reward
    lowest, highest = reward.min(), reward.max()
    if lowest == highest:
        return Verdict(UNSURE, f"every reward in the log is {lowest:g}", change)

    mass = ours.found.unsupported_mass + theirs.found.unsupported_mass
    neediest = max(ours.found, theirs.found, key=lambda found: found.unsupported_mass)
    lacking = f"{unsupported_share(neediest)} of the policy's choices have no support in the log"
    verdict, sign = ("better", 1) if change.value > 0 else ("worse", -1)
    nearest = sign * (change.low if sign > 0 else change.high)
    # However wrong the reward model is about unsupported items, it moves DR by at most this.
    slack = mass * float(highest - lowest)
    unsold = max(0.0, sign * gains.unsold_stake(ours, theirs))
    ranked = (ours, theirs) if sign > 0 else (theirs, ours)
    clicks = _clicks_of_evidence(*ranked)
    ess = min(ours.found.ess, theirs.found.ess)

    def unsure(reason: str) -> Verdict:
        shortfalls = MIN_USERS / ours.found.users, MIN_ESS / max(ess, 1e-9)
        margin = abs(change.value) - slack
        growth = max(_growth(margin, abs(change.value) - nearest, level), *shortfalls)
        return Verdict(UNSURE, reason, change, _more_events(ours.found.events, growth))

    if ours.found.users < MIN_USERS:
        return unsure(f"the log has too few independent users or events ({ours.found.users:.0f})")
    if ess < MIN_ESS:
        few = f"the effective sample size is only {ess:.3g}"
        return unsure(f"{lacking}, and {few}" if mass > NOTABLE_MASS else few)

    rival = " from the logging policy" * (theirs.unseen is None)
    kind = "confidence sequence of the difference" if sequential else "doubly robust difference"
    reason = f"the {kind}{rival} is {span(change, level)}"
    agrees = sign * (snips(ours.feedback).value - snips(theirs.feedback).value) > 0
    is_binary = bool(np.all((reward == lowest) | (reward == highest)))
    is_clear = nearest > slack and agrees

    # Resampling knows only the outcomes that occurred. With few, their counts decide instead; with
    # a moderate number it is still a little too bold, and the counts must agree.
    can_count = is_binary and agrees and mass <= NOTABLE_MASS and not sequential
    risk = gains.rare_outcome_risk(*ranked) if can_count and clicks < MANY_CLICKS else math.nan
    if is_clear and risk > (1 - level) / 2 and ours.events.unit is None:
        return unsure(f"it looks {verdict}, but a test of the few clicks gives p = {risk:.2g}")
    if clicks < MIN_CLICKS and not (sequential and is_binary):
        if risk <= (1 - level) / 2 and not unsold:
            return Verdict(
                verdict, f"a test of the few clicks gives p = {risk:.2g}; {reason}", change
            )
        if is_clear:
            return unsure(f"it looks {verdict}, but on only {clicks:.2g} clicks' worth of evidence")
    elif is_clear and nearest <= slack + unsold:
        return unsure(
            f"it looks {verdict}, but that rests on items that have earned nothing yet, "
            "whose rewards may be rare and large"
        )
    elif is_clear:
        return Verdict(verdict, reason, change)
    elif mass and theirs.unseen is None and not sequential:
        worst = gains.worst_case(ours, level)
        if sign > 0 and worst.low > unsold:
            gain = f"even if those earn {lowest:g} it gains {span(worst, level)}"
            return Verdict(verdict, f"{lacking}, but {gain}", change)

    if not nearest > 0:
        return unsure(f"{reason}, which includes 0" + f", and {lacking}" * (mass > NOTABLE_MASS))
    if slack >= nearest:
        return unsure(f"{lacking}, so the difference rests on the reward model")
    return unsure(f"{reason}, but SNIPS, which uses no reward model, disagrees")


def span(change: Estimate, level: float) -> str:
    ends = f"{change.low:+.3g} to {change.high:+.3g}"
    return f"{change.value:+.3g} ({100 * level:.4g}% interval {ends})"


def _clicks_of_evidence(winner: Side, loser: Side) -> float:
    """A policy that met no click looks surely worse, so it must have met enough events for the
    logging policy to have had some; and the same for one that met no miss."""
    feedback, reward = winner.feedback, winner.feedback.reward
    return min(
        winner.found.effective_clicks,
        winner.found.ess * float(feedback.mean(reward < reward.max())),
        loser.found.ess * float(feedback.mean(reward > reward.min())),
    )


def _growth(margin: float, half_width: float, level: float) -> float:
    """How many times the log must grow for an interval of this half width to clear the margin."""
    if not margin > 1e-6 * half_width or not half_width > 0:
        return math.inf
    return (
        float((1 + special.ndtri(POWER) / special.ndtri((1 + level) / 2)) * half_width / margin)
        ** 2
    )


def _more_events(events: float, growth: float) -> int | None:
    """To two digits. None where the interval is not what is lacking."""
    return int(float(f"{events * (growth - 1):.2g}")) if 1 < growth < math.inf else None
