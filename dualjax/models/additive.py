"""A sum of named terms, of which any model can be one."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from dualjax.base.aliases import Array, Scalar
from dualjax.base.feature_rows import FeatureRows
from dualjax.base.lazy import is_jax, jnp, pytree
from dualjax.models.crosses import Crosses
from dualjax.models.protocol import Inputs, hidden, score_pairs, scores
from dualjax.models.terms import Term, static
from dualjax.models.towers import Towers


@pytree
@dataclass(frozen=True, eq=False)
class Additive:
    """`scale * the sum of the terms' scores`: the model of `auto`, and of every update.

    Any `Model` or `PairModel` is a term. In `fit`, a term may also be a model's name or class,
    which is then started for the log. Beside a model of pairs, a `Model` has a column of `head` for
    each input of an item, of which its id is one.

    Attributes:
        terms: By their names.
        scale: A constant.

    Example:
        >>> both = models.Additive({"lines": "linear", "curves": models.MLP})
        >>> sorted(dualjax.fit(log, "likelihood", model=both, prior=0.1).params.terms)
        ['curves', 'lines']

    Internal: `bias`, `embed`, `head`, `of`, `parts`, `penalised`, `score_pairs`, `scores`,
    `weights`, `with_weights`.
    """

    terms: dict[str, Any]
    scale: float = static(default=1.0)

    @classmethod
    def of(cls, model: Any, widths: tuple[int, int, int]) -> "Additive":
        """The same scores from terms that go on working when the inputs and items grow."""
        if isinstance(model, Crosses | Towers):
            return cls(model.terms)
        if isinstance(model, cls) and all(isinstance(t, Term | Fixed) for t in model.parts):
            return model
        return cls({"fixed": Fixed(model, widths)})

    @property
    def parts(self) -> list[Any]:
        return [self.terms[name] for name in sorted(self.terms)]  # as JAX orders a dict

    def weights(self, names: Any) -> dict[str, Array]:
        return {name: self.terms[name].weights for name in names if name in self.terms}

    def with_weights(self, weights: dict[str, Array]) -> "Additive":
        moved = {n: replace(t, weights=weights[n]) for n, t in self.terms.items() if n in weights}
        return replace(self, terms=self.terms | moved)

    def scores(self, inputs: Inputs) -> Array:
        return self.scale * sum(scores(term, inputs) for term in self.parts)  # type: ignore[return-value]

    def score_pairs(self, *inputs: FeatureRows) -> Array:
        return self.scale * sum(score_pairs(term, *inputs) for term in self.parts)  # type: ignore[return-value]

    def embed(self, contexts: Inputs) -> Inputs:
        parts = (hidden(term, contexts) for term in self.parts)
        found = [x.toarray() if sparse.issparse(x) else x for x in parts]
        return (jnp if any(map(is_jax, found)) else np).hstack(found)

    @property
    def head(self) -> Array:
        return self.scale * jnp.vstack([term.head for term in self.parts])

    @property
    def bias(self) -> Scalar:
        return self.scale * sum(getattr(term, "bias", 0.0) for term in self.parts)

    @property
    def penalised(self) -> tuple[Array, ...]:
        return tuple(array for term in self.parts for array in term.penalised)


@pytree
@dataclass(frozen=True, eq=False)
class Fixed:
    """Any model as a term. It reads the inputs that it was made for, and gives later items 0."""

    model: Any
    widths: tuple[int, int, int] = static()  # as `Encoder.widths` were
    factor: float = static(default=1.0)
    n_later: int = static(default=0)

    @property
    def parts(self) -> list[Any]:
        return [self.model]

    def times(self, factor: float) -> "Fixed":
        return replace(self, factor=self.factor * float(factor))

    def scores(self, inputs: Inputs) -> Array:
        return self._of_all_items(scores(self.model, self._own(inputs)))

    def score_pairs(self, *inputs: FeatureRows) -> Array:
        own = (rows.first(width) for rows, width in zip(inputs, self.widths, strict=True))
        return self.factor * score_pairs(self.model, *own)

    def embed(self, contexts: Inputs) -> Inputs:
        return hidden(self.model, self._own(contexts))

    @property
    def head(self) -> Array:
        return self._of_all_items(self.model.head)

    @property
    def bias(self) -> Array:
        return self._of_all_items(getattr(self.model, "bias", 0.0) + np.zeros(self.widths[1], "f"))

    @property
    def penalised(self) -> tuple[Array, ...]:
        return tuple(self.model.penalised)

    def _own(self, inputs: Inputs) -> Inputs:
        return inputs if inputs.shape[1] == self.widths[0] else inputs[:, : self.widths[0]]

    def _of_all_items(self, table: Array) -> Array:
        padding = [(0, 0)] * (table.ndim - 1) + [(0, self.n_later)]
        table = table.__array_namespace__().pad(table, padding) if self.n_later else table
        return self.factor * table
