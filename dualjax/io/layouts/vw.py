"""Vowpal Wabbit's text, as its own parser reads it: an example a line, or one a block of lines."""

import math
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from dualjax.base.errors import InputError, check_choice
from dualjax.data.log import MAX_ITEMS, Log
from dualjax.data.schema import Schema
from dualjax.io.cells import lookup
from dualjax.io.containers.files import FILE_FORMATS
from dualjax.io.items import MAX_ALLOWED, check_catalogue
from dualjax.io.roles import ReadOptions
from dualjax.io.sheet import Sheet, Text, located, show

MAX_TOKENS = 5_000_000
# Each of its modes, by the one whose lines it shares.
VW_MODES = {
    "cb": "cb",
    "cb_explore": "cb",
    "cb_eval": "cb_eval",
    "cb_adf": "cb_adf",
    "cb_explore_adf": "cb_adf",
}
_OTHER_MODES = {
    r"ccb (shared|action|slot)": "--ccb_explore_adf",
    r"slates (shared|action|slot)": "--slates",
    r"ca ": "--cats",
    r"shared graph": "--graph_feedback",
}
_LABEL = re.compile(r"([0-9]{1,18})(?::([^:]+))?(?::([^:]+))?")
_VALUE = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)", re.I | re.ASCII)
_WORD = re.compile(r"[^ \t\r\n]+")  # no other space divides words


class Line(NamedTuple):
    place: str
    shared: bool
    actions: list[int]  # all that the label lists
    outcome: tuple[int, float, float] | None  # the action taken, its cost and its probability
    features: str  # from the first bar on

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.place}: {cause}")


class Example(NamedTuple):
    line: Line  # that of its label, or else its first
    features: list[Line]
    candidates: list[str]  # empty if every item is allowed
    item: str | None  # the one that was shown


def known_format(name: str | None) -> str | None:
    """What `format=` names. Vowpal Wabbit's own spelling, such as `--cb_adf`, will do."""
    if name is None:
        return None
    name = (
        re.sub(r"^(vw[ _-]+)?-*", "", str(name).lower())
        .replace("jsonl", "json")
        .replace("xlsx", "excel")
    )
    if re.match(
        "ccb|slates|cats|cbify|cbzo|warm_cb|dsjson|graph|experimental_igl|cb_explore_pdf", name
    ):
        raise InputError(f"format=: Vowpal Wabbit's --{name} is not supported")
    check_choice("format", name, [*FILE_FORMATS, "vw", *VW_MODES])
    return name


def all_text(parts: Sequence[Sheet | Text]) -> list[Text]:
    for part in (part for part in parts if not isinstance(part, Text)):
        raise part.error("this is a table, where Vowpal Wabbit text is needed")
    return [part for part in parts if isinstance(part, Text)]


def read_examples(texts: Sequence[Text], mode: str | None) -> tuple[list[Example], str]:
    """The examples and their mode, which is told from the labels if it is not given."""
    blocks = [block for text in texts for block in _blocks(text, mode == "cb_eval")]
    if (mode := mode or _mode(blocks)) == "cb_adf":
        return [_adf_example(block) for block in blocks], mode
    return [_cb_example(line) for block in blocks for line in block], mode


def _blocks(text: Text, has_choice: bool) -> Iterator[list[Line]]:
    """The runs of lines between blank ones."""
    block: list[Line] = []
    for number, line in enumerate([*text.lines(), ""], 1):
        if line.strip():
            block.append(_parse(f"{text.name}, line {number}", line, has_choice))
        elif block:
            yield block
            block = []


def _parse(place: str, line: str, has_choice: bool) -> Line:
    """With `has_choice` a label starts with another policy's action, as under --eval."""
    label, bar, rest = line.partition("|")
    found, words = Line(place, False, [], None, bar + rest), _WORD.findall(label)
    for start, flag in _OTHER_MODES.items():
        if re.match(start, label.lstrip()):
            raise found.error(f"this is text for Vowpal Wabbit's {flag}, which is not supported")
    if not bar and not (line.endswith((" \n", " \r\n")) and _LABEL.fullmatch(words[0])):
        raise found.error("this line has no '|', so it is no VW example, or is cut off")
    # The last word is a tag if it is quoted or touches the bar.
    if words and (words[-1][0] == "'" or not label[-1].isspace()):
        words.pop()
    if words[:1] == ["shared"]:
        return found._replace(shared=True)
    for word in words[has_choice:]:
        entry = _LABEL.fullmatch(word)
        if entry is None or not all(_VALUE.fullmatch(part) for part in entry.groups()[1:] if part):
            raise found.error(f"the label {show(word)} is not action:cost:probability")
        found.actions.append(int(entry[1]))
        if entry[3] and float(entry[3]):  # a probability of 0 only lists the action
            if found.outcome:
                raise found.error("more than one action has a probability")
            found = found._replace(outcome=(int(entry[1]), float(entry[2]), float(entry[3])))
    return found


def _mode(blocks: list[list[Line]]) -> str:
    """--cb_adf has shared lines, or one label a block, whose action is 0, fixed or the line's."""
    labels = [(j, n.outcome[0]) for block in blocks for j, n in enumerate(block) if n.outcome]
    actions, offsets = {action for _, action in labels}, {action - j for j, action in labels}
    shapes = [(sum(line.outcome is not None for line in block), len(block)) for block in blocks]
    is_one_each = [n_labels == 1 < n_lines for n_labels, n_lines in shapes if n_labels]
    is_blocked = len(blocks) > 1 and 2 * sum(is_one_each) > len(is_one_each)
    has_shared = any(line.shared for block in blocks for line in block)
    is_formal = len(actions) == 1 or offsets in ({0}, {1}) or 0 in actions
    return "cb_adf" if has_shared or actions == {0} or (is_blocked and is_formal) else "cb"


def _cb_example(line: Line) -> Example:
    if line.shared:
        raise line.error("this is --cb_adf text, but the policy or format= is for --cb")
    # A label that holds only the action that was taken leaves all others allowed.
    listed = [] if line.outcome and len(line.actions) == 1 else line.actions
    return Example(line, [line], [*map(str, listed)], line.outcome and str(line.outcome[0]))


def _adf_example(block: list[Line]) -> Example:
    shared, lines = block[: block[0].shared], block[block[0].shared :]
    if not lines:
        raise block[0].error("a shared line without actions; is the file cut off?")
    for line in (line for line in lines if line.shared):
        raise line.error("a shared line must follow a blank line")
    ids = [" ".join(_WORD.findall(line.features)) or "|" for line in lines]
    taken = [(line, item) for line, item in zip(lines, ids, strict=True) if line.outcome]
    if len(taken) > 1:
        raise taken[1][0].error("a second label in one example; is a blank line missing?")
    line, item = taken[0] if taken else (block[0], None)
    if ids.count(item or "") > 1:
        raise line.error("the labelled action has the same features as another one")
    return Example(line, shared, ids, item)


def _tokens(line: Line) -> Iterator[tuple[str, float]]:
    """(name, value) of each feature. Names in a namespace are written `namespace^name`."""
    for section in line.features.split("|")[1:]:
        words, prefix, scale, n_unnamed = _WORD.findall(section), "", 1.0, 0
        if words and section[0] not in " \t":
            space, scale = _valued(words.pop(0))
            prefix, scale = space + "^", 1.0 if math.isnan(scale) else scale
        for word in words:
            name, value = _valued(word)
            value *= 1 if ":" in name else scale  # VW does not scale `colour:red`
            if word.endswith(":") or abs(value) > 3e38:
                raise line.error(f"the feature {show(word)} has no value, or one that is too large")
            if not math.isnan(value):  # which VW takes for 0
                yield prefix + (name or str(n_unnamed)), value
            n_unnamed += not name


def _valued(word: str) -> tuple[str, float]:
    """`colour:red` is one token."""
    name, _, value = word.partition(":")
    return (name, float(value)) if _VALUE.fullmatch(value) else (word, 1.0)


def _matrix(
    rows: Iterable[Iterable[tuple[str, float]]], wanted: Sequence[str] | None
) -> tuple[sparse.csr_array, list[str]]:
    """Rows of (name, value) in the `wanted` columns, and the names left over; or in all columns."""
    seen: dict[str, int] = {}
    values, index, bounds = array("f"), array("i"), [0]
    for row in rows:
        for name, value in row:
            index.append(seen.setdefault(name, len(seen)))
            values.append(value)
        bounds.append(len(index))
    names = sorted(seen) if wanted is None else wanted
    column = lookup(names, list(seen)).astype(np.int32)
    places = np.repeat(np.arange(len(bounds) - 1, dtype=np.int32), np.diff(bounds)), column[index]
    kept, shape = places[1] >= 0, (len(bounds) - 1, len(names))
    matrix = sparse.csr_array((np.array(values)[kept], (places[0][kept], places[1][kept])), shape)
    return matrix, [*names] if wanted is None else [n for n, j in seen.items() if column[j] < 0]


def token_matrix(
    examples: list[Example], tokens: Sequence[str] | None = None
) -> tuple[sparse.csr_array, list[str]]:
    return _matrix(((t for line in e.features for t in _tokens(line)) for e in examples), tokens)


def allowed_matrix(
    examples: list[Example], items: np.ndarray
) -> tuple[sparse.csr_array | None, list[str]]:
    """[examples, items] bool, or None if no example lists candidates; and the unknown ones."""
    if not any(example.candidates for example in examples):
        return None, []
    ids = items.astype(str).tolist()
    if sum(len(example.candidates or ids) for example in examples) > MAX_ALLOWED:
        raise examples[-1].line.error(f"the allowed items exceed the limit of {MAX_ALLOWED:,}")
    matrix, unknown = _matrix(
        (((item, 1.0) for item in e.candidates or ids) for e in examples), ids
    )
    return matrix.astype(bool), unknown


def _numbered_items(examples: list[Example], n_items: int | None) -> np.ndarray:
    """Actions 1 to n, as VW counts them; or from 0, if the file does."""
    first = min(1, *(min(example.line.actions) for example in examples))
    last = first + (n_items or MAX_ITEMS) - 1
    top = max((example.line for example in examples), key=lambda line: max(line.actions))
    if max(top.actions) > last:
        raise top.error(f"item id {max(top.actions)} is outside {first} to {last:,}")
    return np.arange(first, (last if n_items else max(top.actions)) + 1)


def read_vw(texts: Sequence[Text], name: str, options: ReadOptions) -> Log:
    everything, mode = read_examples(texts, VW_MODES.get(options.format or ""))
    what = f"Vowpal Wabbit --{mode}".replace("_eval", " --eval")
    options.accept_only(name, what, "item_labels", *["n_items"] * (mode != "cb_adf"))
    if not (examples := [example for example in everything if example.item]):
        cause = "no example has a label action:cost:probability, with a space before the bar"
        raise InputError(f"{name}: this is no log: {cause}")
    shown = [example.item or "" for example in examples]
    _, cost, propensity = np.array([example.line.outcome for example in examples]).T
    if mode == "cb_adf" or options.item_labels:
        names = pd.Index(sorted({*shown}.union(*(e.candidates for e in examples))))
        names = names[~names.str.normalize("NFC").duplicated()]
        check_catalogue(names, texts[0].error)
        items = names.to_numpy(str) if mode == "cb_adf" else np.sort(names.to_numpy(np.int64))
    else:
        items = _numbered_items(examples, options.n_items)
    (contexts, tokens), (allowed, _) = token_matrix(examples), allowed_matrix(examples, items)
    if len(tokens) > MAX_TOKENS:
        raise InputError(f"{name}: {len(tokens):,} features exceed the limit of {MAX_TOKENS:,}")
    notes = [
        f"format: {what}",
        "reward = -cost",
        f"features: {len(tokens):,} tokens",
        *texts[0].notes,
    ]
    if skipped := len(everything) - len(examples):
        notes.append(f"skipped {skipped:,} unlabelled example{'s' * (skipped > 1)}")
    with located(name, lambda event: examples[event].line.place):
        action, reward = lookup(items.astype(str), shown), 0.0 - cost  # and never -0
        log = Log.from_arrays(contexts, action, reward, propensity, allowed=allowed, items=items)
    return replace(log, schema=Schema("tokens", tuple(tokens)), notes=tuple(notes))
