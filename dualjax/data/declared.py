"""What is known of a log's columns besides their values, for the audit to weigh."""

from dataclasses import dataclass

WEIGHT_KINDS = ("count", "sampling")
PROPENSITY_KINDS = ("marginal", "conditional", "list")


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
