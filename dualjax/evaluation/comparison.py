"""Policy against policy, on one log."""

import itertools
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from dualjax.base.display import Table
from dualjax.base.errors import InputError, warn_of
from dualjax.evaluation.evaluate import evaluation_of
from dualjax.evaluation.judging import EvaluateOptions, start_judging
from dualjax.evaluation.parts import shared_level
from dualjax.evaluation.targets import TargetSource
from dualjax.io import LogSource
from dualjax.ope.gains import lift
from dualjax.ope.result import Evaluation, Part, as_html, as_json, as_text, parts_frame, trade_offs

MAX_POLICIES = 10


@dataclass(frozen=True, repr=False)
class Comparison(Table):
    """The outcome of `compare`. As a table, it is the pairs.

    Attributes:
        pairs: A `Part` for each policy against each one that was listed before it.
        evaluations: Each policy against the logging policy, by its name.
        outcomes: In a log with several, a `Part` for each pair and outcome.

    Example:
        >>> dualjax.compare(log, {"old": "uniform", "new": policy}).pairs[0].name
        'new against old'
    """

    pairs: tuple[Part, ...]
    evaluations: dict[str, Evaluation]
    outcomes: tuple[Part, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The pairs, the outcomes and the evaluations, as strict JSON."""
        evaluations = {name: result.to_dict() for name, result in self.evaluations.items()}
        return as_json({"pairs": self.pairs, "outcomes": self.outcomes}) | {
            "evaluations": evaluations
        }

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {"pair": p.name, "verdict": p.verdict, "lift": p.lift.value, **p.difference._asdict()}
            for p in self.pairs
        ]

    def _shown(self) -> tuple[list[str], dict[str, pd.DataFrame]]:
        summary = [f"{pair.name}: {pair.verdict}, as {pair.reason}." for pair in self.pairs]
        parts = {"": self.pairs, "By outcome:": self.outcomes}
        tables = {title: parts_frame(each) for title, each in parts.items() if each}
        return summary + trade_offs(self.outcomes), tables

    def __repr__(self) -> str:
        each = (f"{n} against the logging policy\n{r!r}" for n, r in self.evaluations.items())
        return "\n\n".join([as_text(*self._shown()), *each])

    def _repr_html_(self) -> str:
        heads = (as_html([f"{name} against the logging policy"], {}) for name in self.evaluations)
        bodies = (result._repr_html_() for result in self.evaluations.values())
        return as_html(*self._shown()) + "".join(map(str.__add__, heads, bodies))


def compare(
    log: LogSource, policies: Mapping[str, TargetSource] | Sequence[TargetSource], **options: Any
) -> Comparison:
    """Judges policies against each other on the same events, where those on which they agree add
    no noise. The verdicts on all pairs hold together at the level.

    Args:
        log: A `Log`, or anything that `read_log` reads.
        policies: Two to ten, each as `evaluate` takes it. In a list they are named a, b and so on.
        options: Those of `evaluate`.

    Returns:
        A `Comparison`.

    Example:
        >>> coins = dualjax.Log.from_arrays([[0.0]] * 200, [0, 1] * 100, [1, 0] * 100, [0.5] * 200)
        >>> pair = dualjax.compare(coins, [[0.8, 0.2], [0.9, 0.1]]).pairs[0]
        >>> pair.name, pair.verdict, round(pair.difference.value, 2)
        ('b against a', 'better', 0.1)
    """
    if not isinstance(policies, Mapping | list | tuple) or not 2 <= len(policies) <= MAX_POLICIES:
        raise InputError(f"a comparison needs a list or a dict of 2 to {MAX_POLICIES} policies")
    if not isinstance(policies, Mapping):
        policies = dict(zip(string.ascii_lowercase, policies, strict=False))
    names = [str(name) for name in policies]
    judging = start_judging(log, list(policies.values()), EvaluateOptions(**options))
    evaluations = {name: evaluation_of(judging, number) for number, name in enumerate(names)}
    numbers = list(itertools.combinations(range(len(names)), 2))
    level, pairs = shared_level(judging.options.level, len(numbers)), []
    outcomes: list[Part] = []
    for theirs, ours in numbers:
        verdict, reason, difference, _ = judging.verdict(ours, theirs, level)[0]
        name, sides = f"{names[ours]} against {names[theirs]}", judging.pair(ours, theirs)
        events = sides[0].found.events
        pairs.append(Part(name, events, difference, lift(*sides, level), verdict, reason))
        outcomes += [
            p._replace(name=f"{name}: {p.name}") for p in judging.outcomes(ours, theirs, level)
        ]
    warn_of(message for result in evaluations.values() for message in result.warnings)
    return Comparison(tuple(pairs), evaluations, tuple(outcomes))
