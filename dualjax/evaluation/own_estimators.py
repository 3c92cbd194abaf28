"""Estimators that users bring: their names, and their answers as the built-in ones give them."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import jax
import numpy as np
from scipy import special

from dualjax.base.aliases import Array
from dualjax.base.errors import InputError
from dualjax.ope import estimators as formulas
from dualjax.ope.feedback import Feedback, Values
from dualjax.ope.intervals import Bootstrap, Estimate

Formula: TypeAlias = Callable[..., Any]
Estimators: TypeAlias = str | Formula | Sequence[str | Formula] | Mapping[str, str | Formula]
JACKKNIFE_FOLDS = 50


def by_name(wanted: Estimators, built_in: Collection[str]) -> dict[str, Formula | None]:
    """Each estimator's function, or None if it is given by its name alone."""
    if isinstance(wanted, Mapping):
        pairs = [(str(name), each) for name, each in wanted.items()]
    else:
        listed = [wanted] if isinstance(wanted, str) or callable(wanted) else wanted
        pairs = [(getattr(e, "__name__", "own") if callable(e) else e, e) for e in listed]
    found: dict[str, Formula | None] = {}
    for name, each in pairs:
        if not callable(each) and each != name:
            raise InputError(f"the estimator {name} must be a function of an ope.Feedback")
        is_ours = name in built_in and each is getattr(formulas, name, None)
        own = each if callable(each) and not is_ours else None
        if found.setdefault(name, own) is not own or (own and name in built_in):
            raise InputError(f"two estimators are named {name}; give yours as {{'name': function}}")
    return found


def answer_of(
    name: str,
    formula: Formula,
    feedback: Feedback,
    draws: Bootstrap,
    level: float,
    group_weight: np.ndarray | None = None,
) -> Values | Estimate:
    """Terms for each event become `Values`, and a number gets an interval."""
    is_grouped = "group_weight" in inspect.signature(formula).parameters
    if is_grouped and group_weight is None:
        raise InputError(f"{name} reads group_weight, which needs evaluate's groups= of items")
    more = {"group_weight": group_weight} if is_grouped else {}
    call = partial(_called, name, formula, feedback, more, rows=np.arange(len(feedback.reward)))
    found = call(feedback.count)
    if isinstance(found, Values):
        return found
    value = found.value if isinstance(found, Estimate) else found
    # Terms are averaged here, but a finished number is wrong if it took each row for one event.
    unweighted = formulas.dr(replace(feedback, count=None)).value
    if not math.isclose(unweighted, formulas.dr(feedback).value) and call(None) == found:
        raise InputError(
            f"{name} ignores that the log's rows have weights; average with feedback.mean, or "
            "return a term for each event"
        )
    return found if isinstance(found, Estimate) else _jackknifed(value, call, draws, level)


def _called(
    name: str,
    formula: Formula,
    feedback: Feedback,
    more: dict[str, Any],
    count: Array | None,
    rows: np.ndarray,
) -> Values | Estimate | float:
    """On a copy of these rows, which it may change, with these counts."""
    own, more = jax.tree.map(lambda column: column[rows], (replace(feedback, count=count), more))
    try:
        found = formula(own, **more)
        if isinstance(found, Estimate):
            return Estimate(*map(float, found))
        if not isinstance(found, Values) and np.ndim(found) == 0:
            return float(found)
        values = found if isinstance(found, Values) else Values(found)
        parts = [np.asarray(part, float) for part in values[:3]]
    except Exception as error:  # whatever their code raises
        raise InputError(f"the estimator {name}: {type(error).__name__}: {error}") from error
    if parts[0].shape != rows.shape or any(part.shape not in ((), rows.shape) for part in parts):
        raise InputError(
            f"the estimator {name} must return a term for each of the {len(rows):,} events, "
            f"ope.Values, an ope.Estimate or a number; its terms have shape {parts[0].shape}"
        )
    return Values(parts[0], parts[1], parts[2], values.tail, is_heavy=feedback.is_heavy)


def _jackknifed(value: float, call: Callable[..., Any], draws: Bootstrap, level: float) -> Estimate:
    """With the interval that leaving out each fold of users in turn gives."""
    if (n := min(JACKKNIFE_FOLDS, len(draws.size))) < 2:
        return Estimate(value, math.nan, math.nan)
    fold = np.random.default_rng(0).permutation(len(draws.size)) % n  # the log may be sorted
    counts = (draws.counts - (fold == number) @ draws.groups for number in range(n))
    without = [call(count, rows=np.flatnonzero(count > 1e-9)) for count in counts]
    reach = float(special.stdtrit(n - 1, (1 + level) / 2) * np.std(without) * (n - 1) ** 0.5)
    return Estimate(value, value - reach, value + reach)
