"""What the columns of a context matrix mean, so that a policy can read another log's."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Schema:
    """The meaning of a context's columns. Values are raw: scaling is the policy's business.

    Attributes:
        kind: `views`: column j counts the user's views of the item named `numeric[j]`.
            `table`: the `numeric` columns, then a 0/1 column for each level of each
            `categorical` column. `tokens`: named sparse features, where absent means 0.
        user: The name of the last categorical column, if that holds the ids of returning users.
            A request may do without it.
    """

    kind: Literal["views", "table", "tokens"]
    numeric: tuple[str, ...] = ()
    categorical: dict[str, tuple[str, ...]] = field(default_factory=dict)
    user: str | None = None

    @property
    def columns(self) -> list[tuple[str, str | None]]:
        """(name, level) of each column of the matrix; the level of a number is None."""
        numbers: list[tuple[str, str | None]] = [(name, None) for name in self.numeric]
        return numbers + [
            (name, level) for name, levels in self.categorical.items() for level in levels
        ]

    @property
    def width(self) -> int:
        return len(self.numeric) + sum(map(len, self.categorical.values()))

    @property
    def unnamed(self) -> list[str]:
        """x0, x1 and so on, if the features came as an array; without a position or a user."""
        given = {*self.numeric, *self.categorical} - {"position", self.user}
        names = [f"x{j}" for j in range(len(given))]
        return names if self.kind == "table" and given == set(names) else []

    @property
    def n_users(self) -> int:
        return 0 if self.user is None else len(self.categorical[self.user])
