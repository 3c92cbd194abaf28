"""What a solver is given for one log."""

from typing import NamedTuple

from scipy import sparse

from dualjax.data.examples import Examples
from dualjax.data.log import Log
from dualjax.models import Linear
from dualjax.models.protocol import Model, accepts_sparse


class Problem(NamedTuple):
    examples: Examples
    start: Model
    log: Log | None = None  # where the examples came from, by which a checkpoint knows them

    @property
    def is_linear(self) -> bool:
        return type(self.start) is Linear

    @property
    def width(self) -> int:
        """How many numbers a forward pass holds for each context."""
        fills_in = sparse.issparse(self.examples.inputs) and not accepts_sparse(self.start)
        return max(self.examples.n_items, self.examples.n_inputs * fills_in)
