"""Vowpal Wabbit's --dsjson, as the lines of text that mean the same."""

import re
from collections.abc import Iterator
from typing import Any

from dualjax.io.containers.records import json_values
from dualjax.io.layouts.vw_text import Line
from dualjax.io.sheet import Text, short_message


def as_blocks(text: Text) -> Iterator[list[Line]]:
    for number, record in json_values(text):
        start = Line(f"{text.name}, line {number}", True, [], None, "")
        try:
            yield _block(start, record)
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            cause = f"{type(error).__name__}: {short_message(error)}"
            raise start.error(f"this is no decision in Vowpal Wabbit's dsjson ({cause})") from None


def _block(start: Line, record: dict[str, Any]) -> list[Line]:
    context, is_learnt = record["c"], not record.get("_skipLearn")
    if not 0 <= (dropped := float(record.get("pdrop", 0))) < 1:
        raise ValueError("pdrop must be from 0 to below 1")
    plain = start._replace(shared=False, weight=1 / (1 - dropped))
    lines = [plain._replace(features=_features(action)) for action in context["_multi"]]
    if "_slots" in context:
        outcomes = record.get("_outcomes", [])[: len(context["_slots"]) * is_learnt]
        for j, slot in enumerate(context["_slots"]):
            outcome = _slot_outcome(outcomes[j]) if j < len(outcomes) else None
            actions = slot.get("_inc", [])
            lines.append(plain._replace(is_slot=True, actions=actions, outcome=outcome))
    elif is_learnt and "_label_cost" in record:
        place = record["_labelIndex"] if "_labelIndex" in record else record["_label_Action"] - 1
        chance = record["_label_probability"] if "_label_probability" in record else record["p"][0]
        if not 0 <= place < len(lines):
            raise ValueError(f"there is no action {place} in _multi")
        outcome = place, float(record["_label_cost"]), float(chance)
        lines[place] = lines[place]._replace(outcome=outcome)
    return [start._replace(features=_features(context)), *lines]


def _slot_outcome(outcome: dict[str, Any]) -> tuple[int, float, float]:
    action, chance = (v[0] if isinstance(v := outcome[name], list) else v for name in ("_a", "_p"))
    if action < 0:
        raise ValueError(f"there is no action {action} in _multi")
    return int(action), float(outcome["_label_cost"]), float(chance)


def _features(record: dict[str, Any], space: str = "") -> str:
    """An object is a namespace, and names that start with an underscore are no features."""
    words, inner = list[str](), list[str]()
    for name, value in record.items():
        if name == "_text":
            words += map(_word, str(value).split())
        elif name.startswith("_") or value is None or value is False:
            continue
        elif isinstance(value, dict):
            inner.append(_features(value, name))
        elif isinstance(value, list):
            inner += (_features(each, name) for each in value if isinstance(each, dict))
            numbers = (f":{float(each)!r}" for each in value if isinstance(each, int | float))
            inner.append(" ".join([f"|{_word(name)}", *numbers]))
        elif isinstance(value, str):
            words.append(f"{_word(name)}={_word(value)}")
        else:
            words.append(_word(name) if value is True else f"{_word(name)}:{value!r}")
    sections = " ".join([f"|{_word(space)}", *words]), *inner
    return " ".join(section for section in sections if " " in section) or "|"


def _word(text: str) -> str:
    return re.sub(r"[\s:|]", "_", text)
