"""Vowpal Wabbit's --dsjson, as the lines of text that mean the same."""

import re
from collections.abc import Iterator
from typing import Any

from dualjax.io.containers.records import json_values
from dualjax.io.layouts.vw_text import Line
from dualjax.io.sheet import Text, short_message, show

_MISSHAPEN = AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError


def as_blocks(text: Text) -> Iterator[list[Line]]:
    """A line that offers no actions is a block of its shared line alone."""
    for number, record in json_values(text):
        start = Line(f"{text.name}, line {number}", True, [], None, "")
        try:
            yield _block(start, record)
        except _MISSHAPEN as error:
            cause = "it lacks " * isinstance(error, KeyError) + short_message(error)
            raise start.error(f"cannot be read as Vowpal Wabbit's dsjson: {cause}") from None


def _block(start: Line, record: dict[str, Any]) -> list[Line]:
    context = record.get("c") or {}
    actions = context.get("_multi") or []
    if "_label_ca" in record or "pdf" in record:
        raise ValueError("it is for --cats, which is not supported")
    if any("_slot_id" in action for action in actions):
        raise ValueError("it is for --slates, which is not supported")
    if not actions or (record.get("a") == [] and not context.get("_slots")):
        return [start]
    if not 0 <= (dropped := float(record.get("pdrop") or 0)) <= 1:
        raise ValueError("pdrop must be from 0 to 1")
    is_learnt = dropped < 1 and not record.get("_skipLearn")
    plain = start._replace(shared=False, weight=1 / (1 - dropped) if is_learnt else 1.0)
    lines = [plain._replace(features=_features(action)) for action in actions]
    if context.get("_slots"):
        outcomes = record.get("_outcomes", [])[: len(context["_slots"]) * is_learnt]
        for j, slot in enumerate(context["_slots"]):
            outcome = _slot_outcome(outcomes[j]) if j < len(outcomes) else None
            lines.append(
                plain._replace(is_slot=True, actions=slot.get("_inc", []), outcome=outcome)
            )
    elif is_learnt and (outcome := _outcome(record, actions)):
        lines[outcome[0]] = lines[outcome[0]]._replace(outcome=outcome)
    return [start._replace(features=_features(context)), *lines]


def _outcome(record: dict[str, Any], actions: list[Any]) -> tuple[int, float, float] | None:
    """The label may stand beside the context, in it, or in the action that was taken."""
    label = _label(record["c"]) | _label(record)
    for place, action in enumerate(actions):
        label |= _label(action) | {"index": place} if "_label" in action else {}
    if "cost" not in label:
        return None
    # `a` ranks the actions, counted from 1, and `p` has their probabilities in that order.
    if "index" not in label:
        label["index"] = int(label.get("action") or record["a"][0]) - 1
    place = int(label["index"])
    if place not in range(len(actions)):
        raise ValueError(f"there is no action {place} in _multi")
    if "probability" not in label:
        if place + 1 not in record["a"] or len(record["a"]) != len(record["p"]):
            raise ValueError(f"'a' and 'p' give action {place + 1} no probability")
        label["probability"] = record["p"][record["a"].index(place + 1)]
    return place, float(label["cost"]), float(label["probability"])


def _label(holder: dict[str, Any]) -> dict[str, Any]:
    """From `_label_cost` and its like, or a `_label` that is an object or text."""
    parts = holder.get("_label") or {}
    if isinstance(parts, str):
        parts = dict(zip(("action", "cost", "probability"), parts.split(":"), strict=False))
    parts = parts | {n[6:].lstrip("_"): v for n, v in holder.items() if n.startswith("_label")}
    return {name.lower(): value for name, value in parts.items() if value is not None}


def _slot_outcome(outcome: dict[str, Any]) -> tuple[int, float, float]:
    action, chance = (v[0] if isinstance(v := outcome[name], list) else v for name in ("_a", "_p"))
    if action < 0:
        raise ValueError(f"there is no action {action} in _multi")
    return int(action), float(outcome["_label_cost"]), float(chance)


def _features(record: dict[str, Any], space: str = "") -> str:
    """An object is a namespace, and names that start with an underscore are no features.
    The words are sorted, so that an action is the same item in any order of its keys."""
    words, inner = list[str](), list[str]()
    for name, value in record.items():
        if name == "_text":
            words += map(_word, str(value).split())
        elif name.startswith("_") or value is None or value is False:
            continue
        elif isinstance(value, dict):
            inner.append(_features(value, name))
        elif isinstance(value, list):
            if any(isinstance(each, str | list | bool) for each in value):
                raise ValueError(f"the list {show(name)} may hold only numbers or objects")
            inner += (_features(each, name) for each in value if isinstance(each, dict))
            numbers = (f":{float(each)!r}" for each in value if isinstance(each, int | float))
            inner.append(" ".join([f"|{_word(name)}", *numbers]))
        elif isinstance(value, str):
            words.append(f"{_word(name)}={_word(value)}")
        else:
            words.append(_word(name) if value is True else f"{_word(name)}:{value!r}")
    sections = " ".join([f"|{_word(space)}", *sorted(words)]), *sorted(inner)
    return " ".join(section for section in sections if " " in section) or "|"


def _word(text: str) -> str:
    return re.sub(r"[\s:|]", "_", text)
