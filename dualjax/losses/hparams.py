"""Where a term's hyperparameters come from, and a record of which ones it read."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import starmap
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from dualjax.base.aliases import HParams, PyTree, Scalar


class MissingHParam(KeyError):
    """A term asked for a hyperparameter that has no value."""


@dataclass
class Reads:
    """The names that a loss looked up while it ran."""

    asked: set[str] = field(default_factory=set)
    required: set[str] = field(default_factory=set)  # as `hparams[name]`, with no fallback
    absent: set[str] = field(default_factory=set)  # a term did without them
    copied: set[str] = field(default_factory=set)  # as by `dict(hparams)`, and perhaps never used
    penalties: set[str] = field(default_factory=set)  # read by us, to add `l2` or `prior`


class _Listed(str):
    """A name that came from going through all of them, and not from a term's own code."""

    value: object

    @classmethod
    def of(cls, name: str, value: object) -> "_Listed":
        listed = cls(name)
        listed.value = value
        return listed


def freshly_set(hparams: HParams) -> set[str]:
    """The names in a plain dict, but for those copied unchanged from an enclosing loss's."""
    return {str(n) for n in hparams if not (isinstance(n, _Listed) and n.value is hparams[n])}


def inherited(hparams: HParams) -> set[str]:
    """The names in a plain dict that came from an enclosing loss, which checks them itself."""
    return {str(name) for name in hparams if isinstance(name, _Listed)}


@dataclass(frozen=True, eq=False)
class Scope(Mapping[str, Any]):
    """The hyperparameters as one part of a composed loss sees them.

    A part's defaults do not reach its siblings, so that a sum is the sum of its parts. The one
    exception is a sibling that could not run otherwise, which borrows them.
    """

    given: HParams  # the caller's, over the defaults of each loss that encloses this part
    borrowed: HParams = field(default_factory=dict)
    records: tuple[Reads, ...] = ()  # one for each enclosing loss that wants to know
    penalise: bool = True  # False measures the fit alone, without `l2` and `prior`

    def entering(self, own: HParams, of_parts: HParams) -> "Scope":
        return replace(self, given={**own, **self.given}, borrowed={**self.borrowed, **of_parts})

    def __getitem__(self, name: str) -> Any:
        if isinstance(name, _Listed):
            self.note(str(name), "copied")
        else:
            self.note(name, "asked", "required")
        for values in (self.given, self.borrowed):
            if name in values:
                return values[name]
        raise MissingHParam(name)

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, _Listed):
            self.note(str(name), "asked", *([] if name in self.given else ["absent"]))
        return name in self.given

    def get(self, name: str, default: Any = None) -> Any:
        if isinstance(name, _Listed):
            return self[name]
        return self.given[name] if name in self else default

    def __iter__(self) -> Iterator[str]:
        return starmap(_Listed.of, {**self.borrowed, **self.given}.items())

    def __len__(self) -> int:
        return len({**self.borrowed, **self.given})

    def note(self, name: str, *kinds: str) -> None:
        for record in self.records:
            for kind in kinds:
                getattr(record, kind).add(name)


# So that a plain loss may be jitted or checkpointed. It then gets a copy, as an ordinary dict.
jax.tree_util.register_pytree_node(
    Scope, lambda scope: ([dict(scope)], None), lambda _, copies: next(iter(copies))
)


def depends_on(function: Callable[[Scalar], Scalar], value: Scalar) -> bool:
    """Whether the result of `function` is computed from its argument."""
    try:
        return any(jax.tree.leaves(used_inputs(function, value)))
    except jax.errors.JAXTypeError:  # it branched on the value
        return True


def used_inputs(function: Callable[..., Scalar], *inputs: PyTree) -> PyTree:
    """The inputs, with True for each array that the result is computed from, and else False."""
    program = jax.make_jaxpr(function)(*inputs).jaxpr
    is_used = dce_jaxpr(program, [True] * len(program.outvars))[1]
    return jax.tree.unflatten(jax.tree.structure(inputs), is_used)
