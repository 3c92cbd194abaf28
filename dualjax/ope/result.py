"""What an offline evaluation found."""

import html
import math
import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np

from dualjax.base.display import Table
from dualjax.ope.intervals import Estimate
from dualjax.ope.verdict import Diagnostics


@dataclass(frozen=True, repr=False)
class Evaluation(Table):
    """A policy's estimated mean reward, and whether it beats the policy that made the log.

    Attributes:
        verdict: `better`, `worse` or `cannot tell`.
        reason: why, in a sentence.
        estimates: each estimator's `Estimate`, by its name.
        differences: each estimate less the log's mean reward, resampled together.
        parameters: what SLOPE chose, for the estimators that have a parameter.
        logging: the log's mean reward.
        diagnostics: how far the log can speak for the policy.
        warnings: the doubts that were raised.
        level: of the intervals.

    Example:
        >>> result = dualjax.evaluate(log, "uniform")  # the logging policy itself
        >>> result.verdict, abs(result.differences["ips"].value) < 1e-6
        ('cannot tell', True)
    """

    verdict: str
    reason: str
    estimates: dict[str, Estimate]
    differences: dict[str, Estimate]
    parameters: dict[str, float]
    logging: Estimate
    diagnostics: Diagnostics
    warnings: tuple[str, ...]
    level: float

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON: a number that the log cannot give is None."""
        return as_json(vars(self))

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {"estimator": name, **estimate._asdict()}
            | dict(
                zip(("difference", "diff_low", "diff_high"), self.differences[name], strict=True)
            )
            | {"parameter": self.parameters.get(name, math.nan)}
            for name, estimate in self.estimates.items()
        ]

    def _summary(self) -> list[str]:
        found, (value, low, high) = self.diagnostics, self.logging
        return [
            f"Verdict: {self.verdict}. {self.reason[0].upper()}{self.reason[1:]}.",
            f"Logging policy: {value:.4g} ({100 * self.level:g}% interval {low:.4g} to "
            f"{high:.4g}), over {found.events:,.0f} events.",
            f"Effective sample size {found.ess:,.1f}; largest weight {found.max_weight:.4g}; mean "
            f"weight {found.mean_weight:.4g}; unsupported mass {found.unsupported_mass:.1%}.",
            *(f"Warning: {warning}." for warning in self.warnings),
        ]

    def _shown(self) -> dict[str, Any]:
        return {"index": False, "na_rep": "", "float_format": "{:.4g}".format}

    def __repr__(self) -> str:
        lines = [textwrap.fill(line, 100, subsequent_indent="  ") for line in self._summary()]
        table = self.to_frame().to_string(**self._shown())
        return "\n".join([*lines, "", *map(str.rstrip, table.splitlines())])

    def _repr_html_(self) -> str:
        first, *rest = map(html.escape, self._summary())
        table = self.to_frame().to_html(border=0, **self._shown())
        return f"<p><b>{first}</b></p><p>{'<br>'.join(rest)}</p>{table}"


def as_json(value: Any) -> Any:
    """Only what JSON can hold."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else type(value).__name__
