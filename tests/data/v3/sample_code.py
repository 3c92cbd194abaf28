"""The user's model that own.policy holds."""

from collections.abc import Callable
from typing import NamedTuple

import jax


class Squashed(NamedTuple):
    head: jax.Array
    bias: jax.Array
    activation: Callable

    def embed(self, contexts):
        return self.activation(contexts)
