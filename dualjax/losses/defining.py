"""The decorators that make a `Loss` of a function of the scores."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, overload

from dualjax.base.aliases import HParams, Range, Scalar
from dualjax.losses.compose import UNBOUNDED, AddsSide, Body, Loss
from dualjax.losses.scores import Scores
from dualjax.losses.two_stage import TwoStageScores


@overload
def term(body: Body, /) -> Loss: ...
@overload
def term(
    *,
    rewards: Range = ...,
    whole_log: bool = ...,
    convex: bool = ...,
    reward_model: Any = ...,
    groups: int = ...,
    side: AddsSide | None = ...,
    two_stage: bool = ...,
    ranges: Mapping[str, Range] | None = ...,
) -> Callable[[Body], Loss]: ...
def term(
    body: Body | None = None,
    /,
    *,
    rewards: Range = UNBOUNDED,
    whole_log: bool = False,
    convex: bool = False,
    reward_model: Any = False,
    groups: int = False,
    side: AddsSide | None = None,
    two_stage: bool = False,
    ranges: Mapping[str, Range] | None = None,
) -> Loss | Callable[[Body], Loss]:
    """Makes a loss of a function of `(scores, hparams)`. Use it as a decorator.

    Args:
        body: Takes a `Scores` and the hyperparameters, and gives one number.
        rewards: The lowest and highest reward that it makes sense for; `fit` refuses other logs.
        whole_log: Says that it is no sum over events, so that minibatch fits warn of their bias.
        convex: Says that it is convex in the scores, so that a penalised grid's members may start
            from each other's solutions.
        reward_model: Says that it reads `scores.predicted`, so that `fit` supplies that. True
            takes the log's own `predicted`, or else a cross-fitted regression. A `Policy` of
            rewards is used as it is. A learner is cross-fitted: it takes a log, and returns such a
            policy, or a function from a log to its [events, items] predictions.
        groups: Says that it reads `scores.groups` or `group_weight`. True takes the items' `group`,
            from the side data or their features, or else finds some. A number finds so many.
        side: A function that returns the log that it is given, with what `scores.side` is to hold.
        two_stage: Makes the policy one that picks a group, and in it the item of highest predicted
            reward, in its `scores` and in what `fit` returns. Implies `reward_model` and `groups`.
        ranges: The lowest and highest value of its hyperparameters, by name; `fit` refuses others.

    Example:
        >>> @losses.term(ranges={"power": (0, 1)})
        ... def tempered_ips(scores, hparams):
        ...     clicked = scores.clicked
        ...     return -clicked.mean(clicked.probability / clicked.propensity ** hparams["power"])
        >>> round(float(tempered_ips(params, batch, {"power": 0.5})), 3)
        -0.316
    """

    def make(body: Body) -> Loss:
        def in_two_stages(scores: Scores, hparams: HParams) -> Scalar:
            return body(TwoStageScores(scores.whole, scores.batch), hparams)

        loss = Loss(in_two_stages if two_stage else body, getattr(body, "__name__", "term"))
        loss = replace(loss, ranges=dict(ranges or {}), rewards=rewards, whole_log=whole_log)
        loss = replace(loss, convex=convex and not two_stage)
        loss = replace(loss, reward_model=two_stage, groups=two_stage, two_stage=two_stage)
        return described(loss.given(reward_model=reward_model, groups=groups, side=side), body)

    return make if body is None else make(body)


def described(loss: Loss, source: object) -> Loss:
    """The loss with the docstring and the module of the function that defines it."""
    vars(loss).update(__doc__=inspect.getdoc(source), __module__=source.__module__)
    return loss


def with_defaults(**defaults: float) -> Callable[[Loss], Loss]:
    """A decorator that gives a term defaults, and keeps its name and docstring."""
    return lambda loss: described(loss.named(loss.name, **defaults), loss)
