"""What the rows that a reader set aside could have done to a verdict."""

from dualjax.data.log import Log
from dualjax.ope.result import Finding


def set_aside_findings(log: Log) -> list[Finding]:
    if not len(table := log.set_aside):
        return []
    causes = table.iloc[:, 1].value_counts()
    evidence = "rows were set aside: " + "; ".join(f"{n:,} ({why})" for why, n in causes.items())
    remedy = "Log.set_aside lists them; mend them, or pass trust='set aside' if they fell at random"
    return [Finding("set aside", None, evidence, remedy, blocks=True)]
