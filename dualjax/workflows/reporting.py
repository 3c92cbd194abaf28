"""One page about a verdict, to hand to a colleague."""

import string
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dualjax.base.aliases import FilePath
from dualjax.base.atomic import atomic_write
from dualjax.base.errors import InputError
from dualjax.data.log import Log
from dualjax.evaluation.comparison import Comparison
from dualjax.evaluation.reading import reading_for
from dualjax.io import LogSource, read_log
from dualjax.ope import Evaluation
from dualjax.policy import Policy
from dualjax.report import subjects, verdicts
from dualjax.report.charts import Interval, intervals
from dualjax.report.markup import bullets, folded, page, table, tag
from dualjax.report.privacy import with_impersonal_segments
from dualjax.workflows.tune import Tuning

MOST_CANDIDATES = 25  # in the plot


def write_report(
    result: Evaluation | Comparison | Tuning,
    path: FilePath,
    log: LogSource,
    policy: Any = None,
    *,
    name: str | None = None,
) -> None:
    """Writes one HTML page with the verdict, its intervals, the audit, segments and what matters.

    The page runs no script, fetches nothing, and names no visitor.

    Args:
        result: What `evaluate`, `compare` or `tune` returned.
        path: The file. It is replaced whole, or not at all.
        log: The one that was judged on.
        policy: The one that was judged, or those that were compared. With it the page says what
            matters. A `Tuning` brings its own.
        name: What to call the log. By default, the name of its file.

    Example:
        >>> dualjax.write_report(dualjax.evaluate(log, policy), "report.html", log, policy)
    """
    if not isinstance(result, Evaluation | Comparison | Tuning):
        kind = type(result).__name__
        raise InputError(f"a report is of what evaluate, compare or tune returns, not of a {kind}")
    policies = _by_name(result, policy)
    name = name or (Path(log).name if isinstance(log, str | Path) else "the log")
    read = read_log(log, **reading_for([*policies.values()], is_sample_enough=True))
    body = [*_body(result, read, name, policies), *subjects.the_log(read)]
    with atomic_write(path) as file:
        file.write(page(f"dualjax: a verdict on {name}", body).encode(errors="replace"))


def _by_name(result: Evaluation | Comparison | Tuning, policy: Any) -> dict[str, Any]:
    if isinstance(result, Tuning):
        return {"the chosen policy": result.policy}
    if isinstance(result, Evaluation):
        is_named = isinstance(policy, Mapping) and len(policy) == 1
        return dict(policy) if is_named else {"the policy": policy}
    if isinstance(policy, list | tuple):
        policy = dict(zip(string.ascii_lowercase, policy, strict=False))
    policy = dict.fromkeys(result.evaluations) if policy is None else policy
    if not isinstance(policy, Mapping) or {*map(str, policy)} != {*result.evaluations}:
        raise InputError(f"give the policies as compare got them: {', '.join(result.evaluations)}")
    return {str(name): each for name, each in policy.items()}


def _body(
    result: Evaluation | Comparison | Tuning, log: Log, name: str, policies: dict[str, Any]
) -> Iterator[str]:
    if isinstance(result, Comparison):
        yield tag("h1", "Which policy is better?")
        yield tag("p", f"Judged on the same events of {name}.")
        yield from verdicts.pairs(result.pairs)
        yield from verdicts.outcomes(result.outcomes)
        for title, each in result.evaluations.items():
            yield from _evaluation(each, title, policies[title], log, name)
        return
    [(title, policy)] = policies.items()
    if isinstance(result, Tuning):
        source = f"visitors of {name} that the tuning never saw"
        yield from _evaluation(result.evaluation, title, policy, log, source)
        yield from _candidates(result)
    else:
        yield from _evaluation(result, title, policy, log, name)


def _evaluation(result: Evaluation, title: str, policy: Any, log: Log, name: str) -> Iterator[str]:
    yield tag("h1", f"Does {title} beat the logging policy?") + tag("p", f"Judged on {name}.")
    yield from verdicts.verdict(result)
    yield from verdicts.outcomes(result.outcomes)
    yield from verdicts.audit(result)
    yield from verdicts.splits(with_impersonal_segments(result, log))
    yield from subjects.what_matters(policy, log) if isinstance(policy, Policy) else ()
    yield from verdicts.estimators(result)
    yield from verdicts.support(result)


def _candidates(tuning: Tuning) -> Iterator[str]:
    frame = tuning.to_frame().drop(columns="chosen")
    rows = [
        Interval(each.name, each.estimate, "grey" if number else "blue", frame.settings[number])
        for number, each in enumerate(tuning.candidates[:MOST_CANDIDATES])
    ]
    yield tag("h2", "Candidates")
    yield tag("p", "The first was chosen. Being the best of many flatters its estimate here.")
    yield intervals(rows, f"Reward per event, by cross-validated {tuning.estimator}.", "f")
    yield folded("As a table", table(frame)) + bullets(tuning.notes)
