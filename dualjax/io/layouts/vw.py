"""Vowpal Wabbit's examples as a log, or as requests."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from dualjax.base.errors import InputError
from dualjax.data.catalogue import Catalogue, FeatureTable, Offered, no_features
from dualjax.data.declared import Declared
from dualjax.data.log import MAX_ITEMS, Log
from dualjax.data.names import lookup
from dualjax.data.schema import Schema
from dualjax.io.bad_rows import read_usable
from dualjax.io.containers.columnar import from_frame
from dualjax.io.items import MAX_ALLOWED, check_catalogue
from dualjax.io.layouts.dsjson import as_blocks
from dualjax.io.layouts.lists import page_codes, with_pages
from dualjax.io.layouts.vw_text import VW_MODES, Example, examples_of, text_blocks, tokens_of
from dualjax.io.roles import ReadOptions, Roles, event_values
from dualjax.io.sheet import Sheet, Text, located

MAX_TOKENS = 5_000_000


def all_text(parts: Sequence[Sheet | Text]) -> list[Text]:
    for part in (part for part in parts if not isinstance(part, Text)):
        raise part.error("this is a table, where Vowpal Wabbit text is needed")
    return [part for part in parts if isinstance(part, Text)]


def read_examples(texts: Sequence[Text], mode: str | None) -> tuple[list[Example], str]:
    """The examples and their mode, which is told from the labels if it is not given."""
    return _examples(texts, mode)[:2]


def _examples(texts: Sequence[Text], mode: str | None) -> tuple[list[Example], str, int]:
    """And the number of lines of dsjson that offer no actions, such as rewards that came late."""
    if not _is_json(texts[0]):
        blocks = [block for text in texts for block in text_blocks(text, mode == "cb_eval")]
        return *examples_of(blocks, mode), 0
    blocks = [block for text in texts for block in as_blocks(text)]
    idle = [block[0] for block in blocks if len(block) == 1]
    # Among requests, a line that was passed over would shift the answers to the later ones.
    if idle and not any(line.outcome for block in blocks for line in block):
        raise idle[0].error("this line of dsjson offers no actions, and no line has a label")
    return *examples_of([block for block in blocks if len(block) > 1], "cb_adf"), len(idle)


def _is_json(text: Text) -> bool:
    return text.data[:1000].lstrip().startswith(b"{")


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
    return _matrix(((t for line in e.features for t in tokens_of(line)) for e in examples), tokens)


def allowed_matrix(
    examples: list[Example], items: np.ndarray
) -> tuple[sparse.csr_array | None, list[str]]:
    """[examples, items] bool, or None if no example lists candidates; and the unknown ones."""
    if not any(example.candidates for example in examples):
        return None, []
    ids = items.astype(str).tolist()
    if sum(len(example.candidates or ids) for example in examples) > MAX_ALLOWED:
        raise examples[-1].line.error(f"the allowed items exceed the limit of {MAX_ALLOWED:,}")
    rows = (((item, 1.0) for item in e.candidates or ids) for e in examples)
    matrix, unknown = _matrix(rows, ids)
    return matrix.astype(bool), unknown


def action_features(
    examples: list[Example], ids: np.ndarray, like: Schema | None = None
) -> tuple[FeatureTable, list[str]]:
    """The tokens of each action's line; with `like` also those that it does not have."""
    lines = {n: line for e in examples for n, line in zip(e.candidates, e.actions, strict=True)}
    matrix, names = _matrix((tokens_of(lines[n]) for n in ids), like.numeric if like else None)
    return FeatureTable(matrix, like or Schema("tokens", tuple(names))), names if like else []


def offered_actions(examples: list[Example], like: Schema) -> tuple[Offered, list[str]]:
    """Each request's own actions, and the tokens among them that training never saw."""
    ids = _action_ids(examples, examples[0].line.error)
    described, unknown = action_features(examples, ids, like)
    allowed = allowed_matrix(examples, ids)[0]
    assert allowed is not None
    return Offered(ids, described, allowed.astype(np.int32), no_features(1)), unknown


def _action_ids(examples: list[Example], error: Callable[[str], InputError]) -> np.ndarray:
    shown = {e.item for e in examples if e.item}
    names = pd.Index(sorted(shown.union(*(e.candidates for e in examples))))
    names = names[~names.str.normalize("NFC").duplicated()]
    check_catalogue(names, error)
    return names.to_numpy(str)


def _numbered_items(examples: list[Example], n_items: int | None) -> np.ndarray:
    """Actions 1 to n, as VW counts them; or from 0, if the file does."""
    first = min(1, *(min(example.line.actions) for example in examples))
    last = first + (n_items or MAX_ITEMS) - 1
    top = max((example.line for example in examples), key=lambda line: max(line.actions))
    if max(top.actions) > last:
        raise top.error(f"item id {max(top.actions)} is outside {first} to {last:,}")
    return np.arange(first, (last if n_items else max(top.actions)) + 1)


def read_vw(texts: Sequence[Text], name: str, options: ReadOptions) -> Log:
    everything, mode, n_idle = _examples(texts, VW_MODES.get(options.format or ""))
    what = f"Vowpal Wabbit --{mode}".replace("_eval", " --eval").replace("ccb", "ccb_explore_adf")
    what, has_actions = what + " --dsjson" * _is_json(texts[0]), mode in ("cb_adf", "ccb")
    options.accept_only(name, what, "item_labels", *["n_items"] * (not has_actions))
    if not (examples := [example for example in everything if example.item]):
        cause = "no example has a label action:cost:probability, with a space before the bar"
        raise InputError(f"{name}: this is no log: {cause}")
    sheet = _labels(everything, name, mode == "ccb")
    parts = {part: part for part in sheet.columns}
    notes = [f"skipped {n_idle:,} line{'s' * (n_idle > 1)} without actions"] * bool(n_idle)
    if skipped := len(everything) - len(examples):
        notes.append(f"skipped {skipped:,} unlabelled example{'s' * (skipped > 1)}")

    def read(some: Sheet, rows: np.ndarray) -> Log:
        log = _read_rows([examples[j] for j in rows.tolist()], some, parts, has_actions, options)
        return replace(log, notes=(f"format: {what}", "reward = -cost", *log.notes, *notes))

    return read_usable(sheet, parts, read)


def _labels(everything: list[Example], name: str, has_pages: bool) -> Sheet:
    """A row for each example that has a label."""
    examples = [example for example in everything if example.item]
    _, cost, propensity = np.array([example.line.outcome for example in examples]).T
    columns = {"cost": cost, "propensity": propensity}
    if (weight := np.array([example.line.weight for example in examples])).max() > 1:
        columns["weight"] = weight
    if has_pages:
        starts = np.cumsum([example.slot == 0 for example in everything])
        columns["request"] = starts[[bool(example.item) for example in everything]]
        columns["position"] = np.array([example.slot for example in examples])
    sheet = from_frame(pd.DataFrame(columns), name)
    return replace(sheet, place=lambda row: examples[row].line.place)


def _read_rows(
    examples: list[Example], sheet: Sheet, parts: Roles, has_actions: bool, options: ReadOptions
) -> Log:
    name, page = sheet.name, page_codes(sheet, parts)
    sheet.refuse(sheet["cost"].is_null().to_numpy(), "reward is missing or NaN")  # and never 0
    catalogue = None
    if has_actions:
        items = _action_ids(examples, sheet.error)
        catalogue = Catalogue(action_features(examples, items)[0], no_features(0), is_implied=True)
    elif options.item_labels:
        items = np.sort(_action_ids(examples, sheet.error).astype(np.int64))
    else:
        items = _numbered_items(examples, options.n_items)
    (contexts, tokens), (allowed, _) = token_matrix(examples), allowed_matrix(examples, items)
    if len(tokens) > MAX_TOKENS:
        raise InputError(f"{name}: {len(tokens):,} features exceed the limit of {MAX_TOKENS:,}")
    notes = [f"features: {len(tokens):,} tokens"]
    if catalogue is not None:
        notes.append(f"features of the actions: {catalogue.items.schema.width:,} tokens")
    columns = {"allowed": allowed, "items": items, **event_values(sheet, parts)}
    if page is not None:
        columns["position"] = sheet["position"].to_numpy()
    with located(name, sheet.place, sheet.origin):
        action = lookup(items.astype(str), [example.item or "" for example in examples])
        log = replace(
            Log.from_arrays(contexts, action, **columns),
            schema=Schema("tokens", tuple(tokens)),
            notes=tuple(notes),
            catalogue=catalogue,
            declared=Declared(weight_kind="sampling" if "weight" in columns else None),
        )
        return with_pages(log, page, None if page is None else "conditional", False)
