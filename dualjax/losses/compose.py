"""Losses as values that add, scale and mix over one forward pass."""

import difflib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np

from dualjax.base.aliases import HParams, PyTree, Range, Scalar
from dualjax.base.errors import InputError, check_count
from dualjax.base.options import OPTION_NAMES
from dualjax.data.log import Log
from dualjax.losses.hparams import Reads, Scope, depends_on, freshly_set, inherited
from dualjax.losses.scores import Scores
from dualjax.losses.shrinkage import PENALTIES
from dualjax.packing.batch import Batch

Body: TypeAlias = Callable[[Scores, HParams], Scalar]
AddsSide: TypeAlias = Callable[[Log], Log]

UNBOUNDED = (-math.inf, math.inf)


class LossFunction(Protocol):
    """Any pure function of `(params, batch, hparams)` that gives one number to minimise.

    `minimise`, `fit` and the sweep take one, and it composes with a `Loss`.

    Example:
        >>> def squared_bias(params, batch, hparams):
        ...     return hparams["weight"] * params.bias**2
        >>> losses.cb + squared_bias
        Loss(cb + squared_bias)
    """

    def __call__(self, params: PyTree, batch: Batch, hparams: HParams, /) -> Scalar: ...


@dataclass(frozen=True, eq=False, repr=False)
class Loss:
    """A pure `loss(params, batch, hparams)`. Made by `term`, `+`, `-`, `*`, `mix` or `weighted`.

    `params` is a model, `batch` comes from `pack`, and `hparams` maps names to numbers, which may
    be traced. The names `l2` and `prior` add their penalties, unless a term reads them itself. A
    name that nothing reads is refused, unless it is an option of `fit`, such as `scale`.

    Attributes:
        name: What a policy records as its method.
        defaults: The hyperparameters' values where the caller gives none. Each part of a sum keeps
            its own; one on which two parts disagree is not listed.

    Example:
        >>> loss = losses.dual_bandit + 0.1 * losses.imitation
        >>> round(float(loss(params, batch, {"alpha": 0.5})), 3)
        -0.153

    Internal: `body`, `check_rewards`, `clashes`, `convex`, `groups`, `has_needs`, `own_defaults`,
    `ranges`, `reward_model`, `rewards`, `side`, `two_stage`, `whole_log`, `with_its_side`.
    """

    body: Body
    name: str
    defaults: Mapping[str, float] = field(default_factory=dict)
    own_defaults: Mapping[str, float] = field(default_factory=dict)  # those set by `named`
    clashes: frozenset[str] = frozenset()  # names with different defaults in different parts
    ranges: Mapping[str, Range] = field(default_factory=dict)  # of the hyperparameters it declares
    rewards: Range = UNBOUNDED  # the rewards that it makes sense for
    whole_log: bool = False  # not a sum over events, and so biased on minibatches
    convex: bool = False  # in the scores, if no hyperparameter is negative
    reward_model: Any = False  # these four as in `term`
    groups: int = False
    side: tuple[AddsSide, ...] = ()
    two_stage: bool = False

    def __call__(self, params: PyTree, batch: Batch, hparams: HParams | None = None) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return self.of(Scores(params, batch), {} if hparams is None else hparams)

    def of(self, scores: Scores, hparams: HParams) -> jax.Array:
        """The loss from a forward pass that is already there, for use inside a `term`.

        Args:
            scores: What the enclosing term was given.
            hparams: Likewise, or values of your own.

        Example:
            >>> @losses.term
            ... def squared_likelihood(scores, hparams):
            ...     return losses.likelihood.of(scores, hparams) ** 2
            >>> round(float(squared_likelihood(params, batch)), 3)
            0.48
        """
        if isinstance(hparams, Scope):  # within another loss, which sees to penalties and names
            scope = hparams.entering(self.own_defaults, self.defaults)
            return _penalised(self.body, scores, scope, self.own_defaults)
        reads = Reads()
        value, unread = run(self, scores, hparams, reads)
        if unknown := unread.difference(PENALTIES, OPTION_NAMES, inherited(hparams)):
            raise InputError(unread_message(self, min(unknown), reads))
        return value

    def named(self, name: str, **defaults: float) -> "Loss":
        """The same loss under another name, with defaults for its hyperparameters.

        Args:
            name: The new name.
            defaults: They override those of its parts. `l2` and `prior` add their penalties.

        Example:
            >>> losses.poem.named("careful_poem", svp=2.0, l2=0.01).defaults
            {'svp': 2.0, 'l2': 0.01}
        """
        return replace(
            self,
            name=name,
            defaults={**self.defaults, **defaults},
            own_defaults={**self.own_defaults, **defaults},
            clashes=self.clashes - set(defaults),
        )

    def given(
        self, *, reward_model: Any = False, groups: int = False, side: AddsSide | None = None
    ) -> "Loss":
        """The same loss, for which `fit` supplies these in place of the usual ones.

        Args:
            reward_model, groups, side: As in `term`.

        Example:
            >>> coarse = dualjax.pack(log, loss=losses.mips.given(groups=3))
            >>> len(np.unique(losses.Scores(params, coarse).groups))
            3
        """
        is_policy = hasattr(reward_model, "recommend")
        if not (isinstance(reward_model, bool) or callable(reward_model) or is_policy):
            raise InputError(
                "a loss's reward_model is True, a Policy or a learner; a table of predictions is "
                "side data of its log: log.with_side(pairs={'predicted': table})"
            )
        if not isinstance(groups, bool):
            check_count("groups", groups)
        if not (side is None or callable(side)):
            raise InputError("side= is a function that returns its log, with_side")
        needs = {"reward_model": reward_model or self.reward_model, "groups": groups or self.groups}
        return replace(self, side=self.side if side is None else (*self.side, side), **needs)

    @property
    def has_needs(self) -> bool:
        """Whether it reads what is worked out from the whole log."""
        return bool(self.reward_model or self.groups or self.side)

    def with_its_side(self, log: Log) -> Log:
        """Of the rows in memory. A log is left as it is by a loss that has no needs."""
        log = replace(log, parts=None) if self.has_needs else log
        for add in self.side:
            if not isinstance(found := add(log), Log) or len(found) != len(log):
                raise InputError(
                    f"side= of {self.name} must return the log that it is given, with_side"
                )
            log = found
        return log

    def check_rewards(self, reward: np.ndarray) -> None:
        lowest, highest = self.rewards
        low, high = reward.min(), reward.max()
        if low < lowest or high > highest:
            raise InputError(
                f"{self.name} takes rewards from {lowest:g} to {highest:g}, and the log's run from "
                f"{low:g} to {high:g}; use auto, cb, snips or doubly_robust, which take any"
            )

    def __add__(self, other: LossFunction) -> "Loss":
        second = as_loss(other)
        name = f"{self.name} + {second.name}"
        return _join(lambda s, h: self.of(s, h) + second.of(s, h), name, self, second)

    def __radd__(self, other: LossFunction) -> "Loss":
        return self if other == 0 else as_loss(other) + self  # 0 is where sum() starts

    def __mul__(self, factor: float) -> "Loss":
        factor = float(factor)
        scaled = _join(lambda s, h: factor * self.of(s, h), f"{factor:g} * ({self.name})", self)
        return replace(scaled, convex=self.convex and factor >= 0)

    __rmul__ = __mul__

    def __neg__(self) -> "Loss":
        return -1 * self

    def __sub__(self, other: LossFunction) -> "Loss":
        return self + -as_loss(other)

    def __repr__(self) -> str:
        return f"Loss({self.name})"


def weighted(loss: LossFunction, weight: str) -> Loss:
    """`hparams[weight] * loss`

    Args:
        loss: Any loss.
        weight: The name of the hyperparameter that scales it.

    Example:
        >>> losses.cb + losses.weighted(losses.imitation, "iml")
        Loss(cb + iml * (imitation))
    """
    part = as_loss(loss)
    return _join(lambda s, h: h[weight] * part.of(s, h), f"{weight} * ({part.name})", part)


def mix(first: LossFunction, second: LossFunction, weight: str = "alpha") -> Loss:
    """`(1 - hparams[weight]) * first + hparams[weight] * second`

    Args:
        first: Any loss.
        second: Likewise.
        weight: The name of the hyperparameter that is the second's share.

    Example:
        >>> losses.mix(losses.snips, losses.likelihood)
        Loss(mix(snips, likelihood, alpha))
    """
    a, b = as_loss(first), as_loss(second)

    def body(scores: Scores, hparams: HParams) -> jax.Array:
        share = hparams[weight]
        return (1 - share) * a.of(scores, hparams) + share * b.of(scores, hparams)

    mixed = _join(body, f"mix({a.name}, {b.name}, {weight})", a, b)
    if weight != "alpha":  # which alone is known to be at most 1
        return replace(mixed, convex=False)
    return replace(mixed, ranges={"alpha": (0, 1), **mixed.ranges})


def as_loss(loss: LossFunction) -> Loss:
    """A plain function composes too, at the price of a forward pass of its own."""
    if isinstance(loss, Loss):
        return loss
    if not callable(loss):
        raise TypeError(f"{loss!r} is not a function of (params, batch, hparams)")
    return Loss(lambda s, h: loss(s.params, s.batch, h), getattr(loss, "__name__", "loss"))


def run(
    loss: Loss, scores: Scores, hparams: HParams, reads: Reads, penalise: bool = True
) -> tuple[jax.Array, set[str]]:
    """The loss with its penalties, and the names given or defaulted in vain. It fills `reads`."""
    scope, given = Scope(hparams, records=(reads,), penalise=penalise), freshly_set(hparams)
    with jax.default_matmul_precision("highest"):
        value = _penalised(loss.of, scores, scope, given)
        _resolve_copies(loss.of, scores, scope, reads, {**loss.defaults, **hparams})
    return value, given.union(loss.defaults) - reads.asked


def unread_message(loss: Loss, name: str, reads: Reads) -> str:
    near = difflib.get_close_matches(name.lower(), [*reads.asked, *PENALTIES], n=1)
    hint = f"; did you mean {near[0]!r}?" if near else ""
    return f"{loss.name} does not read the hyperparameter {name!r}{hint}"


def _penalised(body: Body, scores: Scores, scope: Scope, names: Iterable[str]) -> jax.Array:
    """The body, plus each penalty among `names` whose hyperparameter it has not used itself."""
    reads, wanted = Reads(), {name: scope.given[name] for name in PENALTIES if name in names}
    value = body(scores, replace(scope, records=(*scope.records, reads)))
    _resolve_copies(body, scores, scope, reads, wanted)
    for name, strength in wanted.items():
        if name not in reads.asked and strength is not None:
            scope.note(name, "asked", "penalties")  # so that no enclosing loss adds it again
            value = value + PENALTIES[name](scores, strength) if scope.penalise else value
    return value  # type: ignore[return-value]


def _resolve_copies(
    body: Body, scores: Scores, scope: Scope, reads: Reads, values: HParams
) -> None:
    """A term that copies all hyperparameters has read those that its result depends on."""
    for name in sorted(reads.copied.intersection(values) - reads.asked):

        def varied(value: Scalar, name: str = name) -> Scalar:
            fresh = Scores(scores.whole, scores.batch)  # its cache must not outlive this trace
            return body(fresh, replace(scope, given={**scope.given, name: value}, records=()))

        reads.copied.remove(name)
        if not isinstance(values[name], str | None) and depends_on(varied, values[name]):
            reads.asked.add(name)


def _join(body: Body, name: str, *parts: Loss) -> Loss:
    defaults = {key: value for part in parts for key, value in part.defaults.items()}
    clashes = {
        key for p in parts for key, value in p.defaults.items() if np.any(value != defaults[key])
    }
    clashes = clashes.union(*(part.clashes for part in parts))
    return Loss(
        body,
        name,
        defaults={key: value for key, value in defaults.items() if key not in clashes},
        clashes=frozenset(clashes),
        ranges={key: bounds for part in parts for key, bounds in part.ranges.items()},
        rewards=(max(p.rewards[0] for p in parts), min(p.rewards[1] for p in parts)),
        whole_log=any(part.whole_log for part in parts),
        convex=all(part.convex for part in parts),
        reward_model=_shared_need("reward_model", parts),
        groups=_shared_need("groups", parts),
        side=tuple(dict.fromkeys(add for part in parts for add in part.side)),
        two_stage=any(part.two_stage for part in parts),
    )


def _shared_need(name: str, parts: tuple[Loss, ...]) -> Any:
    """One batch serves all parts, so one that takes the usual gets another's own."""
    needs = [getattr(part, name) for part in parts]
    if len(own := {need for need in needs if not isinstance(need, bool)}) > 1:
        raise InputError(f"the parts of a loss must agree on their {name}=")
    return own.pop() if own else any(needs)
