"""Open Bandit Pipeline's `bandit_feedback` dict."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dualjax.base.errors import InputError, check_count
from dualjax.data.log import MAX_ITEMS, Log
from dualjax.io import features, roles
from dualjax.io.layouts.table import left_out, read_features
from dualjax.io.roles import ReadOptions
from dualjax.io.sheet import from_frame, located, short_message

_NAME = "feedback dict"
_KEYS = {"action": "action", "reward": "reward", "propensity": "pscore", "position": "position"}


def read_feedback(feedback: Mapping[str, Any], options: ReadOptions) -> Log:
    options.accept_only(_NAME, "this format", "features", "ignore", "categorical", "n_items")
    given = {name: value for name, value in feedback.items() if value is not None}
    if missing := [name for name in ("context", "action", "reward") if name not in given]:
        raise InputError(
            f"{_NAME}: has no {missing[0]!r}, which Open Bandit Pipeline's has; "
            "pass other columns as a DataFrame"
        )
    context = _array(given, "context", 2, None)
    parts = {part: name for part, name in _KEYS.items() if name in given}
    columns = {name: _array(given, name, 1, len(context)) for name in parts.values()}
    frame = pd.DataFrame(context, copy=False).add_prefix("x").assign(**columns)
    sheet = replace(from_frame(frame), name=_NAME)
    sheet.require_rows()
    found, left = read_features(sheet, parts, options)
    schema = features.schema_of(found)
    contexts = features.to_matrix(found, schema, len(frame))
    logging = _logging(given, len(context), columns.get("position")) if "pi_b" in given else None
    used = {*parts.values(), "context", "pi_b", "n_actions", "n_rounds"}
    if unused := [str(name) for name in given if name not in used]:
        left["not used"] = unused
    notes = (*roles.describe(parts), *features.describe(schema), *left_out(left))
    n_items = options.n_items or given.get("n_actions")
    with located(_NAME, sheet.place):
        if n_items is not None:
            check_count("n_actions", n_items, 1, MAX_ITEMS)
        log = Log.from_arrays(
            contexts,
            logging=logging,
            items=n_items,
            **{part: columns[name] for part, name in parts.items()},  # type: ignore[arg-type]
        )
    return replace(log, schema=schema, notes=("format: Open Bandit Pipeline feedback", *notes))


def _array(given: Mapping[str, Any], name: str, n_axes: int, n_rounds: int | None) -> np.ndarray:
    try:
        array = np.asarray(given[name], np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{_NAME}: {name!r} must be numbers ({short_message(error)})") from None
    if array.ndim != n_axes or n_rounds not in (None, len(array)):
        rounds = "round" if n_rounds is None else f"of {n_rounds:,} rounds"
        cause = f"has shape {array.shape}, but needs {n_axes} axes and a row for each {rounds}"
        raise InputError(f"{_NAME}: {name!r} {cause}")
    return array


def _logging(given: Mapping[str, Any], n_rounds: int, position: np.ndarray | None) -> np.ndarray:
    """[rounds, items] the part of `pi_b` [rounds, items, slots] for each round's slot."""
    pi_b = _array(given, "pi_b", 3, n_rounds)
    slot = np.zeros(n_rounds) if position is None or pi_b.shape[2] == 1 else position
    if (bad := ~np.isin(slot, np.arange(pi_b.shape[2]))).any():
        raise InputError(f"{_NAME}, row {bad.argmax()}: 'pi_b' has no such position")
    return pi_b[np.arange(n_rounds), :, slot.astype(int)]
