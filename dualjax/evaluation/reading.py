"""How to read a log for some policies, and which of its rows are new to them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dualjax.checks.overlap import overlap_finding, overlap_with
from dualjax.data.log import Log
from dualjax.ope.result import Finding
from dualjax.policy import Policy

MIN_FRESH = 0.02  # the least share of a log that is worth judging on after its shared rows


def reading_for(policies: Sequence[object], is_sample_enough: bool = False) -> dict[str, Any]:
    """Options of `read_log`. A table of probabilities needs every row as it is."""
    learnt = [policy for policy in policies if isinstance(policy, Policy)]
    learnt.sort(key=lambda policy: not policy.rules)  # rules may read more columns
    options: dict[str, Any] = {"like": learnt[0] if learnt else None}
    if not any(map(has_row_per_event, policies)):
        options["condense" if is_sample_enough else "parts"] = True
    return options


def has_row_per_event(policy: object) -> bool:
    if isinstance(policy, list | tuple):
        return len(policy) > 0 and np.ndim(policy[0]) > 0
    return getattr(policy, "ndim", 1) > 1


def fresh_rows(log: Log, policies: Sequence[object]) -> tuple[np.ndarray, list[list[Finding]]]:
    """[events] whether to judge on the row, and for each policy what was found of its training.

    Shared rows stay in if they cannot all be told apart, or if nothing else would be left.
    """
    kept = log.count > 0
    findings: list[list[Finding]] = []
    for policy in policies:
        overlap = None
        if isinstance(policy, Policy):
            overlap = overlap_with(log, policy.training_hashes, policy.schema, policy.trained_on)
        if overlap is None:
            findings.append([])
            continue
        rest = kept & ~overlap.shared
        is_left_out = overlap.is_complete and rest.mean() >= MIN_FRESH
        kept = rest if is_left_out else kept
        findings.append([overlap_finding(overlap, is_left_out)])
    return kept, findings
