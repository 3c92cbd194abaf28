"""One entrance to every format of log."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import pandas as pd

from dualjax.base.aliases import FilePath
from dualjax.base.errors import check_choice
from dualjax.data.declared import WEIGHT_KINDS
from dualjax.data.log import Log
from dualjax.io.containers.files import open_source, reading
from dualjax.io.layouts.obp import read_feedback
from dualjax.io.layouts.stream import read_stream, stream_roles
from dualjax.io.layouts.table import read_table
from dualjax.io.layouts.vw import read_vw
from dualjax.io.roles import ReadOptions
from dualjax.io.sheet import Text

LogSource: TypeAlias = FilePath | pd.DataFrame | Mapping[str, Any] | Log


def read_log(
    source: LogSource,
    *,
    action: str | None = None,
    reward: str | None = None,
    propensity: str | None = None,
    user: str | None = None,
    weight: str | None = None,
    allowed: str | None = None,
    view: str | None = None,
    features: Sequence[str] | None = None,
    ignore: Sequence[str] | None = None,
    categorical: Sequence[str] | None = None,
    n_items: int | None = None,
    item_labels: bool = False,
    time: str | None = None,
    weight_kind: str | None = None,
    trust: Sequence[str] | None = None,
) -> Log:
    """Reads a log, whose format is told from its content. `Log.notes` says what was used.

    Args:
        source: A path, a DataFrame, Open Bandit Pipeline's feedback dict, or a `Log`, to which
            only `weight_kind` and `trust` apply.
        action, reward, propensity, user, weight, allowed: The names of these columns, where
            they are not the usual ones.
        view: The column of viewed items, in a stream of views and recommendations.
        features: The feature columns. By default all others, except ids and timestamps.
        ignore: Columns to leave out.
        categorical: Columns whose values are names, even if they look like numbers or ids.
        n_items: Says that item ids are positions in a catalogue of this size.
        item_labels: Says that item ids are only labels, however large or far apart.
        time: The column that orders the events, where it is not a usual timestamp.
        weight_kind: `count` if a row's weight counts separate events, or `sampling` if the row is
            one event that stands in for others. By default the audit decides.
        trust: Columns, or names of the audit's checks, whose findings you overrule.

    Raises:
        InputError: With one line that names the file, the row and the cause.

    Example:
        >>> frame = pd.DataFrame({"item": ["007", "7"], "click": [1, 0], "age": [30, 40]})
        >>> dualjax.read_log(frame).items.tolist()
        ['007', '7']
    """
    columns = [action, reward, propensity, user, weight, allowed, view, time]
    action, reward, propensity, user, weight, allowed, view, time = (
        None if name is None else str(name) for name in columns
    )
    options = ReadOptions(
        *(action, reward, propensity, user, weight, allowed, view),
        features=None if features is None else _names(features),
        ignore=_names(ignore),
        categorical=_names(categorical),
        n_items=n_items,
        item_labels=bool(item_labels),
        time=time,
    )
    told: dict[str, Any] = {} if trust is None else {"trusted": _names(trust)}
    if weight_kind is not None:
        check_choice("weight_kind", weight_kind, WEIGHT_KINDS)
        told["weight_kind"] = weight_kind
    wanted = [*filter(None, columns), *(options.features or ()), *options.categorical]
    log = source if isinstance(source, Log) else _read(source, options, map(str, wanted))
    return replace(log, declared=replace(log.declared, **told)) if told else log


def _read(source: LogSource, options: ReadOptions, wanted: Iterable[str]) -> Log:
    with reading(source):
        if isinstance(source, Mapping):
            return read_feedback(source, options)
        opened = open_source(source, wanted)
        if isinstance(opened, Text):
            return read_vw(opened, options)
        parts = stream_roles(opened, options)
        return read_table(opened, options) if parts is None else read_stream(opened, parts, options)


def _names(given: Any) -> tuple[str, ...]:
    """Column names from a list, or from one name alone."""
    if given is None:
        return ()
    return tuple(map(str, given)) if pd.api.types.is_list_like(given) else (str(given),)
