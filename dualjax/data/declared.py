"""What is known of a log's columns besides their values, for the audit to weigh."""

from dataclasses import dataclass

WEIGHT_KINDS = ("count", "sampling")


@dataclass(frozen=True)
class Declared:
    """The defaults suit a log made of arrays, in which the user chose every column."""

    guessed: tuple[str, ...] = ()  # the columns that got their part without being asked for
    weight_column: str = "weight"
    weight_kind: str | None = None
    time_column: str = "time"
    trusted: tuple[str, ...] = ()  # columns and checks on which the user overrules the audit
    screened: bool = False  # the audit has been applied already, so a nested fit need not
