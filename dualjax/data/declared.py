"""What is known of a log's columns besides their values, for the audit to weigh."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dualjax.base.lazy import pd

WEIGHT_KINDS = ("count", "sampling")
PROPENSITY_KINDS = ("marginal", "conditional", "list")


@dataclass(frozen=True, eq=False)
class SetAside:
    """The rows that a reader could not use, and what is known of them. NaN is unknown."""

    table: pd.DataFrame  # as `Log.set_aside`
    reward: np.ndarray  # [rows]
    propensity: np.ndarray  # [rows]
    share: np.ndarray  # [rows] of all events, so that it also holds for a part of the log


@dataclass(frozen=True)
class Declared:
    """The defaults suit a log made of arrays, in which the user chose every column."""

    guessed: tuple[str, ...] = ()  # the columns that got their part without being asked for
    weight_column: str = "weight"
    weight_kind: str | None = None
    time_column: str = "time"
    trusted: tuple[str, ...] = ()  # columns and checks on which the user overrules the audit
    screened: bool = False  # the audit has been applied already, so a nested fit need not
    enriched: bool = False  # likewise, it has the implied features that are of any use
    propensity_kind: str = "marginal"  # of the item in its slot; given the slots above; of the list
    reward_per_page: bool = False  # each row then holds an equal share of its page's one reward
    set_aside: SetAside | None = None
    held_from: float | None = None  # if the reader waited for outcomes: the first event too young
    reward: str | dict[str, float] | None = None  # as it was asked for
    unlisted: tuple[str, ...] = ()  # the log's items that its table of items lacks
