"""From a log and a policy to estimates and a verdict."""

import warnings
from collections.abc import Iterable, Sequence

from dualjax.base.errors import DualjaxWarning
from dualjax.io import LogSource
from dualjax.ope.result import Evaluation
from dualjax.workflows.grouping import Groups
from dualjax.workflows.hearing import Questions, hear
from dualjax.workflows.targets import TargetSource


def evaluate(
    log: LogSource,
    policy: TargetSource,
    *,
    epsilon: float = 0.0,
    estimators: Sequence[str] | None = None,
    level: float = 0.95,
    estimate_propensity: bool = False,
    seed: int = 0,
    by: str | None = None,
    periods: int | None = None,
    sequential: bool = False,
    groups: Groups | None = None,
) -> Evaluation:
    """Estimates a policy's mean reward from a log, and compares it with the logging policy's.

    The log is audited first. A verdict that would lean on a failed check is `cannot tell`.

    Args:
        log: A `Log`, or anything that `read_log` reads.
        policy: A `Policy`, judged as it is served; `"uniform"`; or a table of probabilities,
            [events, items], [events, items, positions] or [items], in the order of `log.items`.
        epsilon: How often a `Policy` shows a random allowed item instead of its best.
        estimators: Those to report besides ips, snips, dm and dr. By default all that apply.
        level: Of the intervals.
        estimate_propensity: Use a model of the logging policy in place of logged propensities.
        seed: Of the reward model's folds, and of the resampling.
        by: A feature or an id column. Each of its values gets a verdict too.
        periods: So many periods of equal numbers of rows get a verdict too.
        sequential: Decide by a confidence sequence, so that a growing log may be judged every day.
        groups: Each item's group, for mips and offcem: a column of the log, a mapping from item
            ids, or [items] labels.

    Returns:
        An `ope.Evaluation`.

    Example:
        >>> coins = dualjax.Log.from_arrays([[0.0]] * 200, [0, 1] * 100, [1, 0] * 100, [0.5] * 200)
        >>> result = dualjax.evaluate(coins, [0.9, 0.1])
        >>> result.verdict, round(result.estimates["snips"].value, 3)
        ('better', 0.9)
    """
    asked = Questions(
        epsilon, estimators, level, estimate_propensity, seed, by, periods, sequential, groups
    )
    result = hear(log, [policy], asked).evaluation(0)
    warn_of(result.warnings)
    return result


def warn_of(messages: Iterable[str]) -> None:
    """For the caller of the caller."""
    for message in dict.fromkeys(messages):
        warnings.warn(message, DualjaxWarning, stacklevel=3)
