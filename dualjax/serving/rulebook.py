"""A policy's rules, with what they know of its items."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dualjax.base.errors import InputError, check_choice, listing, warn_of
from dualjax.data.catalogue import FeatureTable
from dualjax.data.encoder import Encoder
from dualjax.data.log import Log
from dualjax.data.schema import Schema
from dualjax.data.usual_names import VIEWS
from dualjax.serving import rule_columns as columns
from dualjax.serving.limits import Cap, Limits
from dualjax.serving.one_request import Places
from dualjax.serving.rule_columns import Facts, coded, value_key
from dualjax.serving.rules import Rules, as_list, item_columns, of_kind, request_columns, selections


@dataclass(frozen=True, eq=False)
class Rulebook:
    """What it caches never changes, so threads may share it."""

    rules: Rules
    facts: Facts
    encoder: Encoder

    def declaring(self, rules: Rules, items: Any) -> "Rulebook":
        """With other rules, which are checked against the items. A column that the table `items`
        lacks is taken from the earlier rules, or else from the model's features."""
        encoder, wanted = self.encoder, item_columns(rules)
        facts = {name: self.facts[name] for name in wanted if name in self.facts}
        if encoder.item_features is not None:
            stored = FeatureTable(encoder.item_features, encoder.item_schema)
            facts = columns.facts_in_features(encoder.items, stored, wanted) | facts
        if (table := _opened(items, wanted)) is not None:
            facts = columns.overwritten(facts, columns.facts_in_table(table, encoder.keys, wanted))
        if lacking := [name for name in wanted if name not in facts]:
            there = listing([*(encoder.item_schema.starts if table is None else table.columns)])
            who = "the policy" if table is None else table.name
            raise InputError(
                f"rule {wanted[lacking[0]]!r} reads the items' column {lacking[0]!r}, but {who} "
                f"has {f'only {there}' if there else 'none'}; give a table with it as items="
            )
        for column, name in request_columns(rules).items():
            if encoder.schema.kind != "table":
                known = [VIEWS] if encoder.schema.kind == "views" else []
                check_choice(f"column in rule {name!r},", column, known)
        book = Rulebook(rules, facts, encoder)
        book._check_pins()
        if not book._is_open.any():
            raise InputError(f"the rules {listing([*of_kind(rules, 'exclude')])} leave no item")
        warn_of(book._doubts())
        return book

    def opened(self, items: Any) -> Any:
        """A table of items that both the model and the rules read is opened once."""
        return _opened(items, self.facts) if self.facts else items

    def facts_of(self, source: Any) -> Facts:
        """As today's table of items has them, or a log's."""
        if source is None or not self.facts:
            return self.facts
        if isinstance(source, Log):
            return columns.overwritten(self.facts, columns.facts_in_log(source, self.facts))
        new = columns.facts_in_table(source, self.encoder.keys, self.facts)
        note = "{} has no column {!r}, so the rules go by the values that it had before"
        warn_of(note.format(source.name, name) for name in self.facts if name not in new)
        return columns.overwritten(self.facts, new)

    def limits(self, items: np.ndarray, requests: Any, today: Any) -> Limits:
        """For these items, and for requests as `request_cells` takes them."""
        book, facts = self, self.facts_of(today)
        if facts is not self.facts or len(items) > len(self.encoder.items):
            book = Rulebook(self.rules, facts, replace(self.encoder, items=items))
        pairs = []
        for column, name in request_columns(self.rules).items():
            try:
                cells = columns.request_cells(requests, column, self.encoder.schema, book._places)
            except InputError as error:
                cause = f"rule {name!r} reads the column {column!r}, but {error}"
                raise InputError(cause) from None
            pairs += [(row, j) for row, ids in enumerate(cells) for j in book._places.find_all(ids)]
        return book._limits._replace(barred=np.array(sorted(pairs)).T if pairs else None)

    def limits_in(self, items: np.ndarray, log: Log, contexts: np.ndarray) -> Limits:
        """For these rows of a log's contexts."""
        if not self.rules:
            return Limits()
        return self.limits(items, FeatureTable(log.contexts[contexts], log.schema), log)

    @cached_property
    def schema(self) -> Schema:
        """The policy's, with the columns of ids that only its rules read."""
        own = self.encoder.schema
        lists = {n: "history" for n in request_columns(self.rules) if n not in own.starts}
        return replace(own, forms=own.forms | lists) if lists and own.kind == "table" else own

    @cached_property
    def _places(self) -> Places:
        return Places.of(self.encoder.items)

    @cached_property
    def _coded(self) -> dict[str, tuple[np.ndarray, list[str]]]:
        return {name: coded(column, self.encoder.items) for name, column in self.facts.items()}

    @cached_property
    def _limits(self) -> Limits:
        boost = np.zeros(len(self.encoder.items), np.float32)
        for name, selection in selections(self.rules):
            boost[self._picked(selection)] += self.rules[name].get("by", -np.inf)
        pins = sorted((self.rules[name]["slot"] - 1, j) for name, j in self._pinned.items())
        capping = of_kind(self.rules, "at_most").values()
        caps = [Cap(self._coded[rule["per"]][0], rule["at_most"]) for rule in capping]
        return Limits(boost, tuple(pins), tuple(caps))

    @cached_property
    def _pinned(self) -> dict[str, int]:
        """Each pin's item, by the rule's name."""
        found = {}
        for name, rule in of_kind(self.rules, "pin").items():
            if (item := self._places.find(str(rule["pin"]))) is None:
                cause = "which the policy does not know; add it by with_items first"
                raise InputError(f"rule {name!r} pins the item {rule['pin']!r}, {cause}")
            found[name] = item
        return found

    @property
    def _is_open(self) -> np.ndarray:
        listed = self.encoder.listed
        return np.isfinite(self._limits.boost) & (listed is None or listed)  # type: ignore[arg-type]

    def _picked(self, selection: Any) -> np.ndarray:
        """[items] whether each is among the ids, or meets all of the conditions."""
        if not isinstance(selection, dict):
            places = self._places.find_all(map(str, as_list(selection)))
            return np.isin(np.arange(len(self.encoder.items)), places)
        met = []
        for column, wanted in selection.items():
            codes, values = self._coded[column]
            met.append(np.append(_meets(column, values, wanted), False)[codes].any(axis=1))
        return np.all(met, axis=0)

    def _check_pins(self) -> None:
        """Against each other, and against the rules that no day's table of items could change."""
        holder: dict[str | int, str] = {}
        for name, item in self._pinned.items():
            what, slot = f"the item {self.rules[name]['pin']!r}", f"slot {self.rules[name]['slot']}"
            for claim, told in ((slot, slot), (item, what)):
                if (other := holder.setdefault(claim, name)) != name:
                    raise InputError(f"the rules {other!r} and {name!r} both pin {told}")
            for other, rule in of_kind(self.rules, "exclude").items():
                if not isinstance(rule["exclude"], dict) and self._picked(rule["exclude"])[item]:
                    raise InputError(f"rule {name!r} pins {what}, which rule {other!r} excludes")
        for name, rule in of_kind(self.rules, "at_most").items():
            codes, values = self._coded[rule["per"]]
            kinds = Counter(c for item in self._pinned.values() for c in codes[item] if c >= 0)
            for kind, n in kinds.items():
                if n > rule["at_most"]:
                    cause = f"{n} pinned items have the {rule['per']} {values[kind]!r}"
                    raise InputError(f"{cause}, and rule {name!r} allows {rule['at_most']}")

    def _doubts(self) -> Iterator[str]:
        """What may be a slip, or only today's state of the catalogue."""
        for name, selection in selections(self.rules):
            if isinstance(selection, dict) and not self._picked(selection).any():
                yield f"rule {name!r} matches no item today"
            ids = [] if isinstance(selection, dict) else [*map(str, as_list(selection))]
            if unknown := [each for each in ids if self._places.find(each) is None]:
                yield f"rule {name!r} names items that the policy does not know: {listing(unknown)}"
        for name in (name for name, item in self._pinned.items() if not self._is_open[item]):
            yield f"rule {name!r} pins an item that is excluded or delisted, so its slot is free"
        for column, (codes, _) in self._coded.items():
            if n_gaps := np.count_nonzero(self._is_open & (codes[:, 0] < 0)):
                yield f"{n_gaps:,} items have no {column!r}, so no rule on it applies to them"


def _opened(items: Any, wanted: Iterable[str]) -> Any:
    if items is None:  # one request does not wait for the readers to be imported
        return None
    from dualjax.io.joins import open_side

    return open_side(items, "items", [*wanted])


def _meets(column: str, values: list[str], wanted: Any) -> np.ndarray:
    if not isinstance(wanted, dict):
        return np.isin(np.array(values, str), np.array([*map(value_key, as_list(wanted))], str))
    try:
        numbers = np.array(values, float)
    except ValueError as error:
        raise InputError(f"above and below need numbers in {column!r} ({error})") from None
    return (numbers > wanted.get("above", -np.inf)) & (numbers < wanted.get("below", np.inf))
