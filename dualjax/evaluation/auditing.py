"""The audit of a log, on its own and before a fit."""

from collections.abc import Sequence, Set
from dataclasses import replace

import numpy as np

from dualjax.base.errors import warn_of
from dualjax.checks.examination import examine
from dualjax.checks.findings import Audit
from dualjax.data.columns import column_values
from dualjax.data.log import Log
from dualjax.data.splitting import without_features
from dualjax.evaluation.reading import fresh_rows
from dualjax.io import LogSource, read_log
from dualjax.policy import Policy

FIT_CHECKS = ("propensities", "outcome", "item feature", "weight", "late outcomes")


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
    _, [of_training] = fresh_rows(found.for_fitting(), [policy])
    return Audit((*of_training, *found.findings), found.notes)


def screened(logs: Sequence[Log]) -> list[Log]:
    """The logs as fits should see them, all with the same features."""
    found = [None if log.declared.screened else examine(log, for_verdict=False) for log in logs]
    findings = [f for each in found if each for f in each.findings if f.check in FIT_CHECKS]
    warn_of(map(str, findings))
    unused = {name for each in found if each for name in each.unasked_leaks}
    settled = [each.for_fitting() if each else log for each, log in zip(found, logs, strict=True)]
    outcomes = {finding.column for finding in findings if finding.check == "outcome"}
    return [without_features(_as_outcomes(log, outcomes & unused), unused) for log in settled]


def _as_outcomes(log: Log, names: Set[str | None]) -> Log:
    """What must not be a feature may still be a target."""
    numbers = [n for n in log.schema.numeric if n in names and n not in log.schema.forms]
    found = {name: np.nan_to_num(column_values(log, name)) != 0 for name in numbers}
    return replace(log, outcomes={**log.outcomes, **found}) if found else log
