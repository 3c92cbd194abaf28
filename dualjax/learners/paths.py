"""One family of models, fitted along a path of widening priors on every fold at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dualjax.base import parallel
from dualjax.base.aliases import HParams, PyTree, Scalar
from dualjax.base.backend import on_cpu
from dualjax.base.errors import InputError, check_choice
from dualjax.data.arrays import HostMatrix
from dualjax.data.examples import Examples
from dualjax.learners.folds import Fold, click_sizes, pack_folds
from dualjax.learners.posing import Posed
from dualjax.learners.priors import PRIORS, SHARED_WIDTH, Slopes
from dualjax.losses import Loss, Scores, log_cb, term, weighted
from dualjax.models.protocol import Model, scores
from dualjax.packing.batch import Batch
from dualjax.solve.minimise import minimise

WIDTHS = tuple(
    0.125 * 2.0**k for k in range(11)
)  # deviations of a score, as inputs have variance 1
STEP_ITERATIONS = 10  # enough, as each step starts from the last and is preconditioned
PLATEAU = 1e-3  # a smaller rise of the held-out loss does not end a path
KEPT_STEPS = 3  # the best, and its neighbours
INTERCEPT_WIDTH, LEVEL_WIDTH = 1.0, 10.0


@dataclass(frozen=True, eq=False, repr=False)
class Member:
    """One fit of a path, which `blend` may give a weight.

    Attributes:
        name: The family's.
        width: Its prior's standard deviation of scores.
        policy_weight: The weight of its policy term.
        loss: The held-out likelihood loss, per event.

    Example:
        >>> min(recipe.walk(recipe.pose(log), "linear"), key=lambda member: member.loss).name
        'linear'

    Internal: `features`, `held_out`, `model`.
    """

    name: str
    width: float
    policy_weight: float
    loss: float
    features: Model | None
    model: Slopes  # fitted to the whole log
    held_out: np.ndarray  # [rows] the logged item's score, by the fit that did not see the row

    def __repr__(self) -> str:
        settings = f"width={self.width:g}, policy_weight={self.policy_weight:g}"
        return f"Member({self.name}, {settings}, loss={self.loss:.5g})"


def walk(
    posed: Posed,
    name: str,
    *,
    features: Model | None = None,
    prior: str = "normal",
    policy_weight: float = 0.0,
    policy_term: Loss = log_cb,
    widths: Sequence[float] = WIDTHS,
) -> list[Member]:
    """Fits linear models of some features under ever wider priors, until held-out users object.

        likelihood + policy_weight * policy_term + normal prior

    The first two are sums, over the events and over the clicks. The folds and the whole log are
    one grid, solved by one program. With a policy term, the best step is also fitted without it,
    so that `blend` can weigh the term.

    Args:
        posed: From `pose`.
        name: For the policy's notes.
        features: Any model, whose outputs of `posed.inputs` replace those inputs. They should have
            a total variance of about 1. It is not trained.
        prior: Of each item's own slopes: `normal`; `adapted`, which has heavy tails and so suits
            sparse inputs; `low_rank`, in 8 factors; or `very_low_rank`, whose factors fade sooner.
        policy_weight: Per click. It counts as 0 for a log without propensities.
        policy_term: A loss over the clicks, such as `losses.log_cb` or `losses.cb`. It is given
            the square roots of the propensities.
        widths: The prior's standard deviations of a score, in rising order.

    Returns:
        The last few steps, among which is the best.

    Example:
        >>> posed = recipe.pose(log)
        >>> [m.policy_weight for m in recipe.walk(posed, "dual", policy_weight=0.3, widths=[0.5])]
        [0.3, 0.0]
    """
    check_choice("prior", prior, PRIORS)
    if not (len(widths) and min(widths) > 0 and policy_weight >= 0):
        raise InputError("walk needs widths above 0, and a policy_weight of 0 or more")
    widths = [float(width) for width in widths]  # so that their type cannot change the rounding
    examples = posed.examples
    if features is not None:
        examples = replace(examples, inputs=_outputs(features, examples.inputs))
    clicks = click_sizes(posed) if policy_weight else None
    policy_weight = 0.0 if clicks is None else policy_weight
    loss = _objective(posed.fit.loss, None if clicks is None else policy_term)
    batch, folds = pack_folds(posed, examples, clicks, policy_weight)
    squares = (examples.inputs * examples.inputs).sum(axis=0) + 1e-12

    def step(last: list[_Fit], width: float, weight: float) -> tuple[Member, list[_Fit]]:
        tasks = [
            _task(fold, fit, prior, width, weight, squares / squares.sum())
            for fold, fit in zip(folds, last, strict=True)
        ]
        chunk = 1 if on_cpu() else len(tasks)
        models = parallel.map_members(_solve, batch, tasks, static=(loss,), chunk=chunk)
        held_out = _held_out(posed, examples, models[:-1])
        value = held_out_loss(posed, held_out) / examples.count.sum()
        fits = [
            _with_new_intercept_variance(*each) for each in zip(folds, last, models, strict=True)
        ]
        return Member(name, width, weight, value, features, models[-1], held_out), fits

    zeros = np.zeros((examples.n_inputs, examples.n_items + 1), np.float32)
    level = posed.fit.level if posed.offset is None else 0.0
    fits = [_Fit(Slopes(zeros[:, 1:], zeros[:, :1], np.zeros(examples.n_items), level))] * len(
        folds
    )
    best, best_fits = step(fits, widths[0], policy_weight)
    members, fits = [best], best_fits
    for width in widths[1:]:
        member, fits = step(fits, width, policy_weight)
        if member.loss < best.loss:
            best, best_fits = member, fits
        members = [*members, member][-KEPT_STEPS:]
        if not member.loss <= (1 + PLATEAU) * best.loss:
            break
    return members + ([step(best_fits, best.width, 0.0)[0]] if policy_weight else [])


def held_out_loss(posed: Posed, score: np.ndarray) -> float:
    """The likelihood loss of these scores of the rows, summed in float64."""
    score = score.astype(float) + (0 if posed.offset is None else posed.offset)
    reward = posed.examples.reward
    each = (
        np.logaddexp(0, score) - reward * score
        if posed.fit.is_logistic
        else (score - reward) ** 2 / 2
    )
    return float(posed.examples.count @ each)


class _Fit(NamedTuple):
    model: Slopes
    intercept_variance: float = INTERCEPT_WIDTH**2


@term
def _normal_prior(scores: Scores, hparams: HParams) -> Scalar:
    squares = jax.tree.map(lambda w, v: jnp.sum(w**2 / v), scores.params, hparams["variance"])
    return sum(jax.tree.leaves(squares)) / 2


@cache
def _objective(likelihood: Loss, policy_term: Loss | None) -> Loss:
    """The Dual Bandit with a prior. Equal parts give one object, and so one compiled program."""
    value = likelihood + _normal_prior
    return value if policy_term is None else value + weighted(policy_term, "policy_weight")


def _solve(loss: Loss, batch: Batch, task: PyTree) -> Slopes:
    start, hparams, scale, count, click_count = task
    clicked = batch.clicked and batch.clicked._replace(count=click_count, contexts=batch.contexts)
    batch = batch._replace(count=count, clicked=clicked)
    return minimise(loss, start, batch, hparams, max_iterations=STEP_ITERATIONS, scale=scale).params


def _task(
    fold: Fold, last: _Fit, prior: str, width: float, weight: float, usage: np.ndarray
) -> PyTree:
    own, variance, curvature = PRIORS[prior](last.model.own, width, fold.slopes, usage)
    variances = Slopes(
        variance, (SHARED_WIDTH * width) ** 2, last.intercept_variance, LEVEL_WIDTH**2
    )
    shared = fold.slopes.sum(axis=1, keepdims=True)
    curvatures = Slopes(curvature, shared, fold.intercepts, fold.intercepts.sum())
    scale = jax.tree.map(lambda v, h: (1 / v + h) ** -0.5, variances, curvatures)
    hparams = {"variance": variances} | (
        {} if fold.click_count is None else {"policy_weight": weight}
    )
    task = last.model._replace(own=own), hparams, scale, fold.count, fold.click_count
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), task)


def _with_new_intercept_variance(fold: Fold, last: _Fit, model: Slopes) -> _Fit:
    """The intercepts' variance takes one step of expectation-maximisation."""
    doubt = 1 / (fold.intercepts + 1 / last.intercept_variance)
    return _Fit(model, float(np.mean(model.intercept**2 + doubt)))


def _held_out(posed: Posed, examples: Examples, models: list[Slopes]) -> np.ndarray:
    found = np.zeros(len(examples), np.float32)
    for fold, model in enumerate(models):
        held = posed.fold == fold
        contexts, row = np.unique(examples.context[held], return_inverse=True)
        table = examples.inputs[contexts] @ model.head + model.bias
        found[held] = table[row, examples.action[held]]
    return found


def _outputs(features: Model, inputs: HostMatrix) -> np.ndarray:
    blocks = (inputs[first : first + 8192] for first in range(0, inputs.shape[0], 8192))
    return np.concatenate([scores(features, block) for block in blocks], dtype=np.float32)
