"""What an audit found."""

from dataclasses import dataclass
from typing import Any

from dualjax.base.display import Table
from dualjax.ope.result import Finding, as_html, as_json, as_text

CHECKS = (
    "propensities",
    "outcome",
    "item feature",
    "visitors",
    "duplicates",
    "weight",
    "overlap",
    "drift",
    "heavy tails",
    "set aside",
    "late outcomes",
    "orphans",
)
FALSE_ALARMS = 0.002  # the share of clean logs on which each statistical test may fire


@dataclass(frozen=True, repr=False)
class Audit(Table):
    """What `audit` found. As a table, it is the findings.

    Attributes:
        findings: Each a `Finding`. There are none in a clean log.
        notes: What the audit settled, or could not check, without cause for alarm.

    Example:
        >>> dualjax.audit(log).findings
        ()
    """

    findings: tuple[Finding, ...]
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """The findings and the notes, as strict JSON."""
        return as_json(vars(self))

    def _rows(self) -> list[dict[str, Any]]:
        return [finding._asdict() for finding in self.findings]

    def _lines(self) -> list[str]:
        found = [f"{finding.check.capitalize()}: {finding}." for finding in self.findings]
        return (found or ["The audit found nothing wrong."]) + [f"Note: {n}." for n in self.notes]

    def __repr__(self) -> str:
        return as_text(self._lines(), {})

    def _repr_html_(self) -> str:
        return as_html(self._lines(), {})
