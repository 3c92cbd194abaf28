"""Losses as values that add, scale and mix over one forward pass."""

import math
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, overload

import jax

from dualjax.losses.scores import Scores
from dualjax.packing.batch import Batch

HParams: TypeAlias = Mapping[str, Any]
Body: TypeAlias = Callable[[Scores, HParams], Any]
LossFunction: TypeAlias = Callable[[Any, Batch, HParams], Any]


@dataclass(frozen=True, eq=False, repr=False)
class Loss:
    """A pure `loss(params, batch, hparams)`. Made by `term`, `+`, `*`, `mix` or `weighted`.

    Internal: `body`, `reward_model`, `rewards`, `whole_log`.
    """

    body: Body
    name: str
    defaults: Mapping[str, float] = field(default_factory=dict)
    rewards: tuple[float, float] = (-math.inf, math.inf)  # the range that it makes sense for
    whole_log: bool = False  # not a sum over events, and so biased on minibatches
    reward_model: bool = False  # whether it reads `scores.predicted`

    def __call__(self, params: Any, batch: Batch, hparams: HParams | None = None) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return self.of(Scores(params, batch), {} if hparams is None else hparams)

    def of(self, scores: Scores, hparams: HParams) -> jax.Array:
        """The loss from a forward pass that is already there, for use inside a `term`."""
        return self.body(scores, ChainMap(hparams, self.defaults))  # type: ignore[arg-type]

    def named(self, name: str, **defaults: float) -> "Loss":
        """The same loss under another name, with defaults for its hyperparameters."""
        return replace(self, name=name, defaults={**self.defaults, **defaults})

    def __add__(self, other: LossFunction) -> "Loss":
        second = as_loss(other)
        name = f"{self.name} + {second.name}"
        return _join(lambda s, h: self.of(s, h) + second.of(s, h), name, self, second)

    def __radd__(self, other: LossFunction) -> "Loss":
        return self if other == 0 else as_loss(other) + self  # 0 is where sum() starts

    def __mul__(self, factor: float) -> "Loss":
        factor = float(factor)
        return _join(lambda s, h: factor * self.of(s, h), f"{factor:g} * ({self.name})", self)

    __rmul__ = __mul__

    def __neg__(self) -> "Loss":
        return -1 * self

    def __sub__(self, other: LossFunction) -> "Loss":
        return self + -as_loss(other)

    def __repr__(self) -> str:
        return f"Loss({self.name})"


@overload
def term(body: Body, /) -> Loss: ...
@overload
def term(
    *, rewards: tuple[float, float] = ..., whole_log: bool = ..., reward_model: bool = ...
) -> Callable[[Body], Loss]: ...
def term(
    body: Body | None = None,
    /,
    *,
    rewards: tuple[float, float] = (-math.inf, math.inf),
    whole_log: bool = False,
    reward_model: bool = False,
) -> Any:
    """Makes a loss of a function of `(scores, hparams)`.

    >>> @term
    ... def tempered_ips(scores, hparams):
    ...     clicked = scores.clicked
    ...     return -clicked.mean(clicked.probability / clicked.propensity ** hparams["power"])
    >>> tempered_ips
    Loss(tempered_ips)
    """

    def make(body: Body) -> Loss:
        loss = Loss(body, getattr(body, "__name__", "term"), {}, rewards, whole_log, reward_model)
        object.__setattr__(loss, "__doc__", body.__doc__)
        return loss

    return make if body is None else make(body)


def weighted(loss: LossFunction, weight: str) -> Loss:
    """`hparams[weight] * loss`"""
    part = as_loss(loss)
    return _join(lambda s, h: h[weight] * part.of(s, h), f"{weight} * ({part.name})", part)


def mix(first: LossFunction, second: LossFunction, weight: str = "alpha") -> Loss:
    """`(1 - hparams[weight]) * first + hparams[weight] * second`"""
    a, b = as_loss(first), as_loss(second)

    def body(scores: Scores, hparams: HParams) -> jax.Array:
        share = hparams[weight]
        return (1 - share) * a.of(scores, hparams) + share * b.of(scores, hparams)

    return _join(body, f"mix({a.name}, {b.name}, {weight})", a, b)


def as_loss(loss: LossFunction) -> Loss:
    """A plain function composes too, at the price of a forward pass of its own."""
    if isinstance(loss, Loss):
        return loss
    if not callable(loss):
        raise TypeError(f"{loss!r} is not a function of (params, batch, hparams)")
    return Loss(lambda s, h: loss(s.params, s.batch, h), getattr(loss, "__name__", "loss"))


def _join(body: Body, name: str, *parts: Loss) -> Loss:
    return Loss(
        body,
        name,
        defaults={key: value for part in parts for key, value in part.defaults.items()},
        rewards=(max(p.rewards[0] for p in parts), min(p.rewards[1] for p in parts)),
        whole_log=any(part.whole_log for part in parts),
        reward_model=any(part.reward_model for part in parts),
    )
