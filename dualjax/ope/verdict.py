"""How far a log can speak for a policy, and what it says."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dualjax.ope.feedback import Feedback, Values
from dualjax.ope.intervals import Bootstrap, Estimate

MIN_ESS = 30
MIN_USERS = 20
MIN_CLICKS = 10
NOTABLE_MASS = 1e-4
UNSURE = "cannot tell"


class Diagnostics(NamedTuple):
    """How far a log can speak for a policy. w is an event's importance weight, and r its reward.

    Attributes:
        events: In the log.
        users: The independent units: the events, if the log names no users.
        ess: The effective sample size, (sum w)^2 / sum w^2.
        effective_clicks: The same of each user's sum of w (r - lowest r).
        max_weight: The largest w.
        mean_weight: Near 1 if the logger could show all that the policy shows.
        unsupported_mass: The policy's probability of items that the logger does not show.
        unsupported_is_exact: Whether whole logging distributions gave that figure.

    Example:
        >>> round(dualjax.evaluate(log, "uniform").diagnostics.max_weight, 3)
        1.0
    """

    events: float
    users: float
    ess: float
    effective_clicks: float
    max_weight: float
    mean_weight: float
    unsupported_mass: float
    unsupported_is_exact: bool


def diagnose(
    feedback: Feedback, user: np.ndarray | None, unseen: np.ndarray, exact: bool, draws: Bootstrap
) -> Diagnostics:
    """`unseen` is each event's unsupported mass: all of it if `exact`, else the evident part."""
    w, count = np.asarray(feedback.weight), draws.counts
    mean_weight, mass = draws.estimate(Values(w), 0.99), float(feedback.mean(unseen))
    # The weights average 1 less the unsupported mass. Only a shortfall beyond chance counts.
    if not exact and mean_weight.high < 1 - mass - NOTABLE_MASS:
        mass = 1 - mean_weight.value
    gain = w * np.asarray(feedback.reward - feedback.reward[count > 0].min())
    n_events = len(w) if feedback.count is None else float(feedback.n_events)
    if user is None:
        users, clicks = n_events, _effective(gain, count)
    else:
        users = int(np.count_nonzero(np.bincount(user, count)))
        clicks = _effective(np.bincount(user, gain * count), 1.0)
    return Diagnostics(
        events=n_events,
        users=users,
        ess=_effective(w, count),
        effective_clicks=clicks,
        max_weight=float(w[count > 0].max()),
        mean_weight=mean_weight.value,
        unsupported_mass=mass,
        unsupported_is_exact=exact,
    )


def doubts(feedback: Feedback, found: Diagnostics) -> list[str]:
    said = []
    if found.unsupported_mass > NOTABLE_MASS:
        said.append(
            f"missing support: {_share(found)} of the policy's choices are items that the logging "
            "policy does not show in those contexts; IPS counts them as 0, and the others guess"
        )
    rate = feedback.mean(feedback.reward > feedback.reward.min())
    if found.ess < found.events / 2 and (found.ess < 100 or 0 < found.ess * rate < MIN_CLICKS):
        said.append(
            f"the effective sample size is {found.ess:,.0f} of {found.events:,.0f} events (largest "
            f"weight {found.max_weight:.3g}): too few, at this rate of clicks, for sure estimates"
        )
    return said


def judge(
    feedback: Feedback,
    found: Diagnostics,
    differences: Mapping[str, Estimate],
    draws: Bootstrap,
    level: float,
) -> tuple[str, str]:
    """The verdict on the policy against the logging policy, and its reason."""
    r, dr = feedback.reward, differences["dr"]
    lowest, highest = r[draws.counts > 0].min(), r[draws.counts > 0].max()
    if lowest == highest:
        return UNSURE, f"every reward in the log is {lowest:g}"
    if found.users < MIN_USERS:
        return UNSURE, f"the log has too few independent users or events ({found.users:.0f})"
    lacking = f"{_share(found)} of the policy's choices have no support in the log"
    if found.ess < MIN_ESS:
        few = f"the effective sample size is only {found.ess:.3g}"
        return UNSURE, f"{lacking}, and {few}" if found.unsupported_mass > NOTABLE_MASS else few

    # However wrong the reward model is about unsupported items, it moves DR by at most this.
    slack = found.unsupported_mass * (highest - lowest)
    worst = draws.estimate(Values(lowest + feedback.weight * (r - lowest) - r), level)
    change = f"the doubly robust difference from the logging policy is {_span(dr, level)}"
    if dr.low > slack and differences["snips"].value > 0:
        verdict, reason = "better", change
    elif found.unsupported_mass and worst.low > 0:
        verdict = "better"
        reason = f"{lacking}, but even if those earn {lowest:g} it gains {_span(worst, level)}"
    elif dr.high < -slack and differences["snips"].value < 0:
        verdict, reason = "worse", change
    elif not (dr.low > 0 or dr.high < 0):
        missing = f", and {lacking}" if found.unsupported_mass > NOTABLE_MASS else ""
        return UNSURE, f"{change}, which includes 0{missing}"
    elif slack >= max(dr.low, -dr.high):
        return UNSURE, f"{lacking}, so the difference rests on the reward model"
    else:
        return UNSURE, f"{change}, but SNIPS, which uses no reward model, disagrees"

    # Resampling knows only the outcomes that occurred. A policy that met no click looks surely
    # worse, so it must have met enough events for the logging policy to have had some.
    if verdict == "better":
        evidence = min(found.effective_clicks, found.ess * feedback.mean(r < highest))
    else:
        evidence = found.ess * feedback.mean(r > lowest)
    if evidence < MIN_CLICKS:
        return UNSURE, f"it looks {verdict}, but on only {evidence:.2g} clicks' worth of evidence"
    return verdict, reason


def _effective(values: np.ndarray, count: np.ndarray | float) -> float:
    squares = float(np.sum(count * values**2))
    return float(np.sum(count * values)) ** 2 / squares if squares else 0.0


def _share(found: Diagnostics) -> str:
    return f"{'' if found.unsupported_is_exact else 'about '}{100 * found.unsupported_mass:.3g}%"


def _span(change: Estimate, level: float) -> str:
    return (
        f"{change.value:+.3g} ({100 * level:g}% interval {change.low:+.3g} to {change.high:+.3g})"
    )
