"""How often a verdict is wrong on flawed logs, and how often an interval holds the truth.

python -m experiments.studies.verdicts
"""

import argparse
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

import dualjax
from experiments.studies import flaws

KINDS_OF_LOG = {case.__name__: case for case in (*flaws.NULLS, *flaws.GAPS, *flaws.GAINS)}


def tally(draw: Callable[[np.random.Generator], flaws.Case], seeds: range) -> dict[str, Any]:
    """Counts of each verdict and of logs with a finding; the share of DR intervals that cover."""
    counts, checks, covered = Counter[str](), Counter[str](), []
    for seed in seeds:
        with warnings.catch_warnings(action="ignore", category=dualjax.DualjaxWarning):
            case = draw(np.random.default_rng(seed))
            try:
                result = dualjax.evaluate(
                    case.log, case.policy, estimators=(), **case.options or {}
                )
            except dualjax.InputError as error:
                if "set aside" not in str(error):
                    raise
                counts["refused"] += 1
                continue
        counts.update([result.verdict, *["alarms"] * bool(result.findings)])
        checks.update({finding.check for finding in result.findings})
        if case.truth is not None:
            covered.append(result.estimates["dr"].low <= case.truth <= result.estimates["dr"].high)
    row = {name: counts[name] for name in ("better", "worse", "refused", "alarms")}
    found = ", ".join(f"{check} {n}" for check, n in checks.most_common())
    return row | {"coverage": np.mean(covered) if covered else np.nan, "findings": found}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=200, help="of each case")
    parser.add_argument("--first_seed", type=int, default=1000)
    parser.add_argument("--cases", nargs="+", default=KINDS_OF_LOG, choices=KINDS_OF_LOG)
    flags = parser.parse_args(argv)
    seeds = range(flags.first_seed, flags.first_seed + flags.logs)
    rows = {name: tally(KINDS_OF_LOG[name], seeds) for name in flags.cases}
    print(f"Of {flags.logs} logs each. Only in revenue and the clean ones does the policy gain.")
    print(pd.DataFrame(rows).T.to_string(na_rep=""))


if __name__ == "__main__":
    main()
