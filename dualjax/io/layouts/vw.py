"""Vowpal Wabbit's text for `--cb` (an example a line) and `--cb_adf` (an example a block)."""

import math
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from dualjax.data.log import MAX_ITEMS, Log
from dualjax.data.schema import Schema
from dualjax.io.items import MAX_ALLOWED, check_catalogue
from dualjax.io.roles import ReadOptions
from dualjax.io.sheet import Text, located, show

MAX_TOKENS = 5_000_000
_ENTRY = re.compile(r"([0-9]{1,18})(?::([^:]+))?(?::([^:]+))?")


class Line(NamedTuple):
    number: int
    shared: bool
    actions: list[int]  # all that the label lists
    outcome: tuple[int, float, float] | None  # the action taken, its cost and its probability
    features: str  # from the first bar on


class Example(NamedTuple):
    number: int  # the line of its label, or else its first
    features: list[Line]
    candidates: list[str]  # empty if every item is allowed
    outcome: tuple[str, float, float] | None


def _parse(text: Text, number: int, line: str) -> Line:
    label, bar, rest = line.partition("|")
    if not bar:
        raise text.error("this line has no '|', so it is no VW example, or is cut off", number)
    words = label.split()
    shared = words[:1] == ["shared"]
    # The last word is a tag if it is quoted or touches the bar.
    if words and (words[-1][0] == "'" or not (label[-1].isspace() or _ENTRY.fullmatch(words[-1]))):
        words.pop()
    actions, outcomes = [], []
    for word in [] if shared else words:
        entry = _ENTRY.fullmatch(word)
        try:
            if entry is None:
                raise ValueError(word)
            actions.append(int(entry[1]))
            values = [float(part) for part in entry.groups()[1:] if part]
        except ValueError:
            raise text.error(
                f"the label {show(word)} is not action:cost:probability", number
            ) from None
        if len(values) == 2:
            outcomes.append((actions[-1], values[0], values[1]))
    if len(outcomes) > 1:
        raise text.error("more than one action has a probability", number)
    return Line(number, shared, actions, outcomes[0] if outcomes else None, bar + rest)


def _blocks(text: Text) -> list[list[Line]]:
    """The runs of lines between blank ones."""
    blocks: list[list[Line]] = [[]]
    for number, line in enumerate(text.lines(), 1):
        if line.strip():
            blocks[-1].append(_parse(text, number, line))
        elif blocks[-1]:
            blocks.append([])
    return blocks if blocks[-1] else blocks[:-1]


def _is_adf(blocks: list[list[Line]]) -> bool:
    """Whether the file has shared lines, or mostly blocks of several lines with a single label."""
    lines = [line for block in blocks for line in block]
    if any(line.shared for line in lines):
        return True
    if {line.outcome[0] for line in lines if line.outcome} == {0}:
        return True  # --cb counts its actions from 1
    labels = [(sum(line.outcome is not None for line in b), len(b)) for b in blocks]
    like_adf = [count == 1 < size for count, size in labels if count]
    return len(blocks) > 1 and 2 * sum(like_adf) > len(like_adf)


def _cb_example(line: Line) -> Example:
    outcome = line.outcome and (str(line.outcome[0]), *line.outcome[1:])
    listed = line.actions if len(line.actions) > 1 else []
    return Example(line.number, [line], [str(action) for action in listed], outcome)


def _adf_example(text: Text, block: list[Line]) -> Example:
    for line in block[1:]:
        if line.shared:
            raise text.error("a shared line must follow a blank line", line.number)
    lines = [line for line in block if not line.shared]
    if not lines:
        raise text.error("a shared line without actions; is the file cut off?", block[0].number)
    ids = [" ".join(line.features.split()) for line in lines]
    taken = [(n.number, (i, *n.outcome[1:])) for n, i in zip(lines, ids, strict=True) if n.outcome]
    if len(taken) > 1:
        raise text.error("a second label in one example; is a blank line missing?", taken[1][0])
    number, outcome = taken[0] if taken else (block[0].number, None)
    if outcome and ids.count(outcome[0]) > 1:
        raise text.error("the labelled action has the same features as another one", number)
    return Example(number, block[: block[0].shared], ids, outcome)


def read_examples(text: Text, adf: bool | None = None) -> tuple[list[Example], bool]:
    """The examples, and whether they are in blocks; `adf` settles that where it is known."""
    blocks = _blocks(text)
    if adf or (adf is None and _is_adf(blocks)):
        return [_adf_example(text, block) for block in blocks], True
    lines = [line for block in blocks for line in block]
    if shared := [line.number for line in lines if line.shared]:
        raise text.error("this is --cb_adf text, but the policy was learnt from --cb", shared[0])
    return [_cb_example(line) for line in lines], False


def _tokens(text: Text, line: Line) -> Iterator[tuple[str, float]]:
    """(name, value) of each feature. Names in a namespace are written `namespace^name`."""
    for section in line.features.split("|")[1:]:
        words, prefix, scale = section.split(), "", 1.0
        if words and not section[0].isspace():
            space, scale = _valued(words.pop(0))
            prefix = space + "^"
        for place, word in enumerate(words):
            name, value = _valued(word)
            if not abs(value * scale) < 3e38:
                raise text.error(f"the feature {show(word)} is NaN or too large", line.number)
            yield prefix + (name or str(place)), value * scale


def _valued(word: str) -> tuple[str, float]:
    name, colon, value = word.rpartition(":")
    try:
        return (name, float(value or math.nan)) if colon else (word, 1.0)
    except ValueError:
        return word, 1.0  # `colour:red` is one token


def _rows(
    rows: Iterable[Iterable[tuple[str, float]]],
) -> tuple[sparse.csr_array, list[str]]:
    """Rows of (name, value) as a matrix, and its columns' names in order of first appearance."""
    column: dict[str, int] = {}
    values, index, bounds = array("f"), array("i"), array("i", [0])
    for row in rows:
        for name, value in row:
            index.append(column.setdefault(name, len(column)))
            values.append(value)
        bounds.append(len(index))
    arrays = tuple(np.array(part) for part in (values, index, bounds))
    return sparse.csr_array(arrays, shape=(len(bounds) - 1, len(column))), list(column)


def _align(
    matrix: sparse.csr_array, names: list[str], wanted: Iterable[str]
) -> tuple[sparse.csr_array, list[str]]:
    """The matrix with the `wanted` columns instead, and the names that it lost."""
    target = pd.Index(list(wanted), dtype=object)
    column = target.get_indexer(names)
    row, old = matrix.tocoo().coords
    kept = column[old] >= 0
    place = (row[kept], column.astype(np.int32)[old[kept]])
    aligned = sparse.csr_array((matrix.data[kept], place), shape=(matrix.shape[0], len(target)))
    return aligned, [names[j] for j in np.flatnonzero(column < 0)]


def token_matrix(
    text: Text, examples: list[Example], tokens: Iterable[str] | None = None
) -> tuple[sparse.csr_array, list[str]]:
    """With `tokens`, those columns and the tokens left over; without, all columns and theirs."""
    matrix, names = _rows((t for line in e.features for t in _tokens(text, line)) for e in examples)
    if tokens is not None:
        return _align(matrix, names, tokens)
    if len(names) > MAX_TOKENS:
        raise text.error(f"{len(names):,} different features exceed the limit of {MAX_TOKENS:,}")
    return _align(matrix, names, ordered := sorted(names))[0], ordered


def allowed_matrix(
    text: Text, examples: list[Example], items: np.ndarray
) -> tuple[sparse.csr_array | None, list[str]]:
    """[examples, items] bool, or None if no example lists candidates; and the unknown ones."""
    if not any(example.candidates for example in examples):
        return None, []
    ids = items.astype(str).tolist()
    if sum(len(example.candidates or ids) for example in examples) > MAX_ALLOWED:
        raise text.error(f"the allowed items of all examples exceed the limit of {MAX_ALLOWED:,}")
    listed = _rows(((item, 1.0) for item in e.candidates or ids) for e in examples)
    matrix, unknown = _align(*listed, ids)
    return matrix.astype(bool), unknown


def _numbered_items(text: Text, examples: list[Example], n_items: int | None) -> np.ndarray:
    """Actions 1 to n, as VW counts them; or from 0, if the file does."""
    ids = [[*map(int, e.candidates or [e.outcome[0]])] for e in examples if e.outcome]
    first = min(1, *map(min, ids))
    last = first + (n_items or MAX_ITEMS) - 1
    for example, listed in zip(examples, ids, strict=True):
        if max(listed) > last:
            cause = f"item id {max(listed)} is outside {first} to {last:,}"
            raise text.error(cause, example.number)
    return np.arange(first, (last if n_items else max(map(max, ids))) + 1)


def read_vw(text: Text, options: ReadOptions) -> Log:
    everything, adf = read_examples(text)
    what = "Vowpal Wabbit --cb_adf" if adf else "Vowpal Wabbit --cb"
    options.accept_only(text.name, what, *(["item_labels"] if adf else ["n_items", "item_labels"]))
    examples = [example for example in everything if example.outcome]
    if not examples:
        raise text.error("this is no log: no example has a label action:cost:probability")
    shown, cost, propensity = zip(*(e.outcome for e in examples if e.outcome), strict=True)
    if adf or options.item_labels:
        names = pd.Index(sorted({*shown}.union(*(e.candidates for e in examples))))
        check_catalogue(names, text.error)
        items = names.to_numpy(str) if adf else np.sort(names.to_numpy(np.int64))
    else:
        items = _numbered_items(text, examples, options.n_items)
    contexts, tokens = token_matrix(text, examples)
    allowed, _ = allowed_matrix(text, examples, items)
    notes = [f"format: {what}", "reward = -cost", f"features: {len(tokens):,} tokens", *text.notes]
    if skipped := len(everything) - len(examples):
        notes.append(f"skipped {skipped:,} unlabelled example{'s' * (skipped > 1)}")
    with located(text.name, lambda event: f"line {examples[event].number}"):
        log = Log.from_arrays(
            contexts,
            pd.Index(items.astype(str)).get_indexer(list(shown)),
            0.0 - np.array(cost),  # a cost of 0 must not become -0
            propensity,
            allowed=allowed,
            items=items,
        )
    return replace(log, schema=Schema("tokens", tuple(tokens)), notes=tuple(notes))
