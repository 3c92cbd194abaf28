"""Which column plays which part: by option, or else by its usual names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dualjax.base.errors import InputError, check_count
from dualjax.data.declared import Declared
from dualjax.data.log import MAX_ITEMS
from dualjax.io import cells
from dualjax.io.sheet import Sheet, key, listing, show

NAMES = {  # in order of preference
    "action": ("action", "action_id", "item_id", "item", "arm"),
    "reward": ("reward", "click", "clicked"),
    "propensity": (
        "propensity",
        "propensity_score",
        "pscore",
        "action_prob",
        "probability",
        "prob",
    ),
    "user": ("user", "user_id", "uid"),
    "weight": ("weight", "sample_weight", "row_weight"),
    "allowed": ("allowed", "allowed_items", "allowed_actions", "candidates"),
    "position": ("position",),
}
STREAM_NAMES = {
    "view": ("view", "viewed", "viewed_item", "v"),
    "kind": ("z", "event", "event_type", "kind", "type"),
    "time": ("t", "time", "timestamp", "ts", "datetime", "event_time", "date"),
    "logging": ("ps-a",),
    "n_items": ("n_items",),
}
_RECOGYM_NAMES = {"action": "a", "reward": "c", "propensity": "ps", "user": "u"}

Roles = dict[str, str]  # part -> column


@dataclass(frozen=True)
class ReadOptions:
    """The keyword arguments of `read_log`."""

    action: str | None = None
    reward: str | None = None
    propensity: str | None = None
    user: str | None = None
    weight: str | None = None
    allowed: str | None = None
    view: str | None = None
    features: Sequence[str] | None = None
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    n_items: int | None = None
    item_labels: bool = False
    time: str | None = None

    def __post_init__(self) -> None:
        if self.n_items is not None:
            check_count("n_items", self.n_items, 1, MAX_ITEMS)
            if self.item_labels:
                raise InputError("n_items= says that item ids are positions, item_labels= labels")

    def accept_only(self, source: str, what: str, *names: str) -> None:
        """Refuses an option that this kind of log would silently pass over."""
        for name, value in vars(self).items():
            if name not in names and value != getattr(ReadOptions, name):
                raise InputError(f"{source}: {name}= does not apply to {what}")


def usual_names() -> set[str]:
    """The keys of the names by which a header is told from a title above it."""
    groups = (*NAMES.values(), *STREAM_NAMES.values(), _RECOGYM_NAMES.values())
    return {key(name) for names in groups for name in names}


def first_of(sheet: Sheet, names: Sequence[str]) -> str | None:
    return next(filter(None, map(sheet.find, names)), None)


def named(sheet: Sheet, option: str, names: Sequence[str]) -> list[str]:
    """The columns that an option names."""
    found = []
    for name in names:
        if (column := sheet.find(name)) is None:
            there = listing(sheet.columns)
            raise sheet.error(f"{option}= names {show(name)}, but the columns are {there}")
        found.append(column)
    return list(dict.fromkeys(found))


def assign(sheet: Sheet, options: ReadOptions, stream: bool) -> Roles:
    """The column of each part that the sheet has."""
    usual = NAMES | {"time": ()}  # a table's clock is found among its timestamps
    if stream:
        usual = {part: (*NAMES[part], short) for part, short in _RECOGYM_NAMES.items()}
        usual = NAMES | usual | STREAM_NAMES
    given = {part: name for part in usual if isinstance(name := getattr(options, part, None), str)}
    roles = {part: named(sheet, part, [name])[0] for part, name in given.items()}
    if len(set(roles.values())) < len(roles):
        raise sheet.error(f"one column is named twice by {listing([p + '=' for p in roles])}")
    taken = {*roles.values(), *named(sheet, "ignore", options.ignore)}
    claimed = named(sheet, "features", options.features or ())
    claimed += named(sheet, "categorical", options.categorical)
    for part, names in usual.items():
        if part in roles:
            continue
        # Asking for `weight` as a feature says that it is in kilograms.
        busy = taken if part in ("action", "reward", "user", "position") else taken.union(claimed)
        found = (column for name in names if (column := sheet.find(name)) and column not in busy)
        if column := next(found, None):
            roles[part] = column
            taken.add(column)
    return roles


def require(sheet: Sheet, roles: Roles, *parts: str) -> None:
    if missing := [part for part in parts if part not in roles]:
        raise sheet.error(
            f"this is no log: it has no {' or '.join(missing)} column, only "
            f"{listing(sheet.columns)}; if it has another name, give it as {missing[0]}="
        )


def event_values(sheet: Sheet, roles: Roles) -> dict[str, Any]:
    """The numbers that the rows have, under the names by which `Log.from_arrays` takes them."""
    parts = [part for part in ("reward", "propensity", "weight") if part in roles]
    return {part: cells.numbers(sheet, roles[part]) for part in parts}


def declared(roles: Roles, options: ReadOptions, features: Sequence[str] = ()) -> Declared:
    """`features` are those that nobody asked for."""
    weight = [roles["weight"]] if "weight" in roles and options.weight is None else []
    return Declared(
        guessed=(*features, *weight),
        weight_column=roles.get("weight", "weight"),
        time_column=roles.get("time", "time"),
    )


def describe(roles: Roles) -> list[str]:
    used = [part if key(column) == part else f"{part} = {column}" for part, column in roles.items()]
    notes = [f"columns: {', '.join(used)}"]
    if "propensity" not in roles:
        notes.append("no propensity column: methods and estimators that need one will refuse")
    return notes
