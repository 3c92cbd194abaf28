"""The audit of a log, on its own and before a fit."""

from collections.abc import Sequence

from dualjax.base.errors import warn_of
from dualjax.checks.examination import examine
from dualjax.checks.findings import Audit
from dualjax.data.log import Log
from dualjax.data.splitting import without_features
from dualjax.evaluation.judged_log import fresh_rows
from dualjax.io import LogSource, read_log
from dualjax.policy import Policy

FIT_CHECKS = ("propensities", "outcome", "item feature", "weight")


def audit(log: LogSource, policy: Policy | None = None) -> Audit:
    """Looks for what could mislead a fit or a verdict. docs/audit.md lists the checks.

    `fit`, `evaluate`, `compare` and `tune` run them too, and act on what they find.

    Args:
        log: A `Log`, or anything that `read_log` reads.
        policy: Also looks for the rows that this policy was trained on.

    Returns:
        An `Audit`.

    Example:
        >>> clicks = np.arange(400) % 7 == 0
        >>> frame = pd.DataFrame({"item": [0, 1] * 200, "click": clicks, "dwell": 9.0 * clicks})
        >>> [(finding.check, finding.column) for finding in dualjax.audit(frame).findings]
        [('outcome', 'dwell')]
    """
    found = examine(read_log(log, like=policy, condense=True))
    return Audit((*fresh_rows(found.for_fitting(), [policy])[1][0], *found.findings), found.notes)


def screened(logs: Sequence[Log]) -> list[Log]:
    """The logs as fits should see them, all with the same features."""
    found = [None if log.declared.screened else examine(log, for_verdict=False) for log in logs]
    findings = (f for each in found if each for f in each.findings if f.check in FIT_CHECKS)
    warn_of(map(str, findings), depth=2)
    unused = {name for each in found if each for name in each.unasked_leaks}
    settled = [each.for_fitting() if each else log for each, log in zip(found, logs, strict=True)]
    return [without_features(log, unused) for log in settled]
