"""Open Bandit Pipeline's `bandit_feedback` dict."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dualjax.base.errors import InputError, check_count
from dualjax.data.catalogue import Catalogue, no_features
from dualjax.data.log import MAX_ITEMS, Log
from dualjax.io import features, roles
from dualjax.io.containers.columnar import from_frame
from dualjax.io.layouts.side_tables import side_features
from dualjax.io.layouts.table import read_features
from dualjax.io.roles import ReadOptions
from dualjax.io.sheet import Sheet, located, refusing

_NAME = "feedback dict"
_OWN_KEYS = {"context", "n_rounds", "n_actions", "pi_b"}
_KEYS = {"action": "action", "reward": "reward", "propensity": "pscore", "position": "position"}


def is_feedback(source: Any) -> bool:
    """Any other dict holds columns."""
    return isinstance(source, Mapping) and not _OWN_KEYS.isdisjoint(source)


def feedback_sheet(feedback: Mapping[str, Any]) -> Sheet:
    """Its context as the columns x0, x1 and so on, and the fields with one value a round."""
    names = [name for name in ("context", *_KEYS.values()) if feedback.get(name) is not None]
    if not names:
        raise InputError(f"{_NAME}: has neither 'context' nor 'action'")
    n_rounds = len(_array(feedback, names[0], 1 + (names[0] == "context"), None))
    columns = {name: _array(feedback, name, 1 + (name == "context"), n_rounds) for name in names}
    frame = pd.DataFrame(columns.pop("context", np.zeros((n_rounds, 0))), copy=False)
    return from_frame(frame.add_prefix("x").assign(**columns), _NAME)


def read_feedback(feedback: Mapping[str, Any], options: ReadOptions) -> Log:
    usable = "features", "ignore", "categorical", "n_items", "cost"
    options.accept_only(_NAME, "this format", *usable)
    sheet = feedback_sheet(feedback)
    parts = {part: name for part, name in _KEYS.items() if name in sheet.columns}
    if options.cost is not None:
        parts["cost"] = roles.named(sheet, "cost", [options.cost])[0]
    roles.require(sheet, parts, "action", "reward")
    sheet.require_rows()
    found, left = read_features(sheet, parts, options)
    contexts, schema = features.described(found, sheet.n_rows)
    columns = {p: sheet[parts[p]].to_numpy() for p in ("action", "position") if p in parts}
    logging = _logging(feedback, sheet.n_rows, columns.get("position"))
    used = {*parts.values(), *_OWN_KEYS, "action_context"}
    if unused := [str(n) for n, value in feedback.items() if n not in used and value is not None]:
        left["not used"] = unused
    notes = (*roles.describe(parts), *features.describe(schema), *features.left_out(left))
    n_items = options.n_items or feedback.get("n_actions")
    catalogue = None
    if feedback.get("action_context") is not None:
        table = pd.DataFrame(_array(feedback, "action_context", 2, None)).add_prefix("z")
        described, said = side_features(from_frame(table, _NAME), [*table], ReadOptions(), None)
        if (n_items := n_items or len(table)) != len(table):
            raise InputError(f"{_NAME}: 'action_context' has {len(table)} rows for {n_items} items")
        if not np.array_equal(table, np.eye(len(table))):  # which only repeats the ids
            catalogue = Catalogue(described, no_features(0), is_implied=True)
            notes += tuple(f"action_context: {note}" for note in said)
    with located(_NAME, sheet.place):
        if n_items is not None:
            check_count("n_actions", n_items, 1, MAX_ITEMS)
        values = roles.event_values(sheet, parts)
        log = Log.from_arrays(contexts, logging=logging, items=n_items, **columns, **values)
    notes = ("format: Open Bandit Pipeline feedback", *notes)
    return replace(log, schema=schema, notes=notes, catalogue=catalogue)


def _array(given: Mapping[str, Any], name: str, n_axes: int, n_rounds: int | None) -> np.ndarray:
    with refusing(_NAME, f"{name!r} must be numbers", TypeError, ValueError, OverflowError):
        array = np.asarray(given[name], np.float64)
    if array.ndim != n_axes or n_rounds not in (None, len(array)):
        rounds = "round" if n_rounds is None else f"of {n_rounds:,} rounds"
        cause = f"has shape {array.shape}, but needs {n_axes} axes and a row for each {rounds}"
        raise InputError(f"{_NAME}: {name!r} {cause}")
    return array


def _logging(given: Mapping[str, Any], n_rounds: int, position: np.ndarray | None) -> Any:
    """[rounds, items] the part of `pi_b` [rounds, items, slots] for each round's slot; or None."""
    if given.get("pi_b") is None:
        return None
    pi_b = np.atleast_3d(_array(given, "pi_b", max(2, min(np.ndim(given["pi_b"]), 3)), n_rounds))
    slot = np.zeros(n_rounds) if position is None or pi_b.shape[2] == 1 else position
    if (bad := ~np.isin(slot, np.arange(pi_b.shape[2]))).any():
        raise InputError(f"{_NAME}, row {bad.argmax()}: 'pi_b' has no such position")
    return pi_b[np.arange(n_rounds), :, slot.astype(int)]
