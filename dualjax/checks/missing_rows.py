"""What the rows that a reader set aside could have done to a verdict."""

import numpy as np

from dualjax.data.log import Log
from dualjax.ope.intervals import Estimate
from dualjax.ope.result import Finding
from dualjax.ope.support import Side


def set_aside_findings(log: Log) -> list[Finding]:
    if not len(table := log.set_aside):
        return []
    causes = table.iloc[:, 1].value_counts()
    evidence = "rows were set aside: " + "; ".join(f"{n:,} ({why})" for why, n in causes.items())
    remedy = "a verdict must hold whatever they showed, and Log.set_aside lists them"
    return [Finding("set aside", None, evidence, remedy)]


def could_undo(log: Log, ours: Side, theirs: Side, change: Estimate, events: float) -> str | None:
    """Why the lead may be owed to them. Each is taken to have shown the item that harms it most.

    An event adds the difference of its weights, times its reward less the mean, to the lead.
    That rests on so many `events`, and all of the rows may belong among those.
    """
    if (aside := log.declared.set_aside) is None or "set aside" in log.declared.trusted:
        return None
    sign, least_lead = (1, change.low) if change.value > 0 else (-1, -change.high)
    lead = sign * (np.asarray(ours.feedback.weight) - np.asarray(theirs.feedback.weight))
    # No weight is above the inverse of its propensity, where that is known.
    is_single = log.declared.propensity_kind == "marginal"
    limit = 1 / np.where(
        is_single & (aside.propensity > 0) & (aside.propensity <= 1), aside.propensity, 1e-30
    )
    reward = np.asarray(ours.feedback.reward)
    mean = np.average(reward, weights=ours.feedback.count)
    low, high = (np.nan_to_num(aside.reward, nan=end) for end in (reward.min(), reward.max()))
    harm = np.maximum(
        np.minimum(max(lead.max(), 0), limit) * (mean - low),
        np.minimum(max(-lead.min(), 0), limit) * (high - mean),
    )
    if least_lead > (worst := aside.share @ harm * ours.found.events / events):
        return None
    return f"the {len(harm):,} rows that were set aside could change the difference by {worst:.2g}"
