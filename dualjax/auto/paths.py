"""One family of models, fitted along a path of widening priors on every fold at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dualjax.auto.fold_batches import Fold, pack_folds
from dualjax.auto.folds import FoldedLog, click_sizes
from dualjax.auto.priors import PRIORS, SHARED_WIDTH, SharedSlopes
from dualjax.base import parallel
from dualjax.base.aliases import HParams, PyTree, Scalar
from dualjax.base.backend import on_cpu
from dualjax.base.errors import InputError, check_choice
from dualjax.data.arrays import HostMatrix
from dualjax.data.examples import Examples
from dualjax.losses import Loss, Scores, log_cb, term, weighted
from dualjax.losses.objective import Objective
from dualjax.models.protocol import Model, scores
from dualjax.packing.batch import Batch
from dualjax.solve import lbfgs

# Deviations of a score, as inputs have variance 1.
WIDTHS = tuple(0.125 * 2.0**k for k in range(11))
STEP_ITERATIONS = 10  # enough, as each step starts from the last and is preconditioned
PLATEAU = 1e-3  # a smaller rise of the held-out loss does not end a path
KEPT_STEPS = 3  # the best, and its neighbours
INTERCEPT_WIDTH, LEVEL_WIDTH = 1.0, 10.0


@dataclass(frozen=True, eq=False, repr=False)
class PathFit:
    """One fit of a path, which `blend` may give a weight.

    Attributes:
        name: The family's.
        width: Its prior's standard deviation of scores.
        policy_weight: The weight of its policy term.
        loss: The held-out likelihood loss, per event.

    Example:
        >>> min(recipe.fit_path(recipe.make_folds(log), "linear"), key=lambda fit: fit.loss).name
        'linear'

    Internal: `features`, `held_out`, `model`.
    """

    name: str
    width: float
    policy_weight: float
    loss: float
    features: Model | None
    model: SharedSlopes  # fitted to the whole log
    held_out: np.ndarray  # [rows] the logged item's score, by the fit that did not see the row

    def __repr__(self) -> str:
        settings = f"width={self.width:g}, policy_weight={self.policy_weight:g}"
        return f"PathFit({self.name}, {settings}, loss={self.loss:.5g})"


def fit_path(
    folded: FoldedLog,
    name: str,
    *,
    features: Model | None = None,
    prior: str = "normal",
    policy_weight: float = 0.0,
    policy_term: Loss = log_cb,
    widths: Sequence[float] = WIDTHS,
) -> list[PathFit]:
    """Fits linear models of some features under widening priors, until the validation loss rises.

        likelihood + policy_weight * policy_term + normal prior

    The first two are sums, over the events and over the clicks. The folds and the whole log are
    one grid, solved by one program. With a policy term, the best step is also fitted without it,
    so that `blend` can weigh the term.

    Args:
        folded: From `make_folds`.
        name: For the policy's notes.
        features: Any model, whose outputs of `folded.inputs` replace those inputs. They should have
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
        >>> folded = recipe.make_folds(log)
        >>> fits = recipe.fit_path(folded, "dual", policy_weight=0.3, widths=[0.5])
        >>> [fit.policy_weight for fit in fits]
        [0.3, 0.0]
    """
    check_choice("prior", prior, PRIORS)
    if not (len(widths) and min(widths) > 0 and policy_weight >= 0):
        raise InputError("fit_path needs widths above 0, and a policy_weight of 0 or more")
    return FoldGrid(folded, features, policy_weight, policy_term).path(name, prior, widths)


class FoldGrid:
    """The fits of every fold and of the whole log, packed once for any prior."""

    def __init__(
        self,
        folded: FoldedLog,
        features: Model | None = None,
        policy_weight: float = 0.0,
        policy_term: Loss = log_cb,
    ) -> None:
        examples = folded.examples
        if features is not None:
            examples = replace(examples, inputs=_outputs(features, examples.inputs))
        gain = click_sizes(examples.reward, folded.likelihood)
        has_clicks = examples.propensity is not None and (gain * examples.count).any()
        clicks, weight = (gain, policy_weight) if policy_weight and has_clicks else (None, 0.0)
        self.folded, self.examples, self.features, self.weight = folded, examples, features, weight
        self.batch, self.folds = pack_folds(folded, examples, clicks, weight)
        loss = _objective(folded.likelihood.loss, None if clicks is None else policy_term)
        effort = "least" if examples.is_small else "brief"
        self.program: dict[str, Any] = {"static": (loss,), "effort": effort}
        squares = (examples.inputs * examples.inputs).sum(axis=0) + 1e-12
        self.usage = squares / squares.sum()
        zeros = np.zeros((examples.n_inputs, examples.n_items + 1), np.float32)
        level = folded.likelihood.level if folded.offset is None else 0.0
        blank = SharedSlopes(zeros[:, 1:], zeros[:, :1], np.zeros(examples.n_items), level)
        self.start = _Fit(blank)

    def compile_ahead(self, prior: str) -> None:
        if on_cpu():
            task = _task(self.folds[0], self.start, prior, 1.0, self.weight, self.usage)
            parallel.compile_ahead(_solve, self.batch, task, **self.program)

    def path(self, name: str, prior: str, widths: Sequence[float]) -> list[PathFit]:
        step = partial(self._step, name, prior)
        widths = [float(width) for width in widths]  # so that their type cannot change the rounding
        best, best_ends = step([self.start] * len(self.folds), widths[0], self.weight)
        fits, ends = [best], best_ends
        for width in widths[1:]:
            fit, ends = step(ends, width, self.weight)
            if fit.loss < best.loss:
                best, best_ends = fit, ends
            fits = [*fits, fit][-KEPT_STEPS:]
            if not fit.loss <= (1 + PLATEAU) * best.loss:
                break
        return fits + ([step(best_ends, best.width, 0.0)[0]] if self.weight else [])

    def _step(
        self, name: str, prior: str, last: list["_Fit"], width: float, weight: float
    ) -> tuple[PathFit, list["_Fit"]]:
        folded, folds = self.folded, self.folds
        tasks = [
            _task(fold, start, prior, width, weight, self.usage)
            for fold, start in zip(folds, last, strict=True)
        ]
        chunk = 1 if on_cpu() else len(tasks)
        models = parallel.map_members(_solve, self.batch, tasks, chunk=chunk, **self.program)
        held_out = _held_out(folded, self.examples, models[:-1])
        offset = 0 if folded.offset is None else folded.offset
        value = folded.row_loss(held_out + offset).value / self.examples.count.sum()
        ends = [*map(_with_new_intercept_variance, folds, last, models)]
        return PathFit(name, width, weight, value, self.features, models[-1], held_out), ends


class _Fit(NamedTuple):
    model: SharedSlopes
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


def _solve(loss: Loss, batch: Batch, task: PyTree) -> SharedSlopes:
    start, hparams, scale, count, click_count = task
    clicked = batch.clicked and batch.clicked._replace(count=click_count)
    batch = batch._replace(count=count, clicked=clicked)
    # Not the public `minimise`, whose gradient rules make the tracing half as long again.
    value = partial(Objective(loss), data=(batch, hparams))
    return lbfgs.minimise(value, start, STEP_ITERATIONS, scale).params


def _task(
    fold: Fold, last: _Fit, prior: str, width: float, weight: float, usage: np.ndarray
) -> PyTree:
    own, variance, curvature = PRIORS[prior](last.model.own, width, fold.slopes, usage)
    variances = SharedSlopes(
        variance, (SHARED_WIDTH * width) ** 2, last.intercept_variance, LEVEL_WIDTH**2
    )
    shared = fold.slopes.sum(axis=1, keepdims=True)
    curvatures = SharedSlopes(curvature, shared, fold.intercepts, fold.intercepts.sum())
    scale = jax.tree.map(lambda v, h: (1 / v + h) ** -0.5, variances, curvatures)
    hparams: dict[str, PyTree] = {"variance": variances}
    if fold.click_count is not None:
        hparams["policy_weight"] = weight
    task = last.model._replace(own=own), hparams, scale, fold.count, fold.click_count
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), task)


def _with_new_intercept_variance(fold: Fold, last: _Fit, model: SharedSlopes) -> _Fit:
    """The intercepts' variance takes one step of expectation-maximisation."""
    variance = 1 / (fold.intercepts + 1 / last.intercept_variance)
    return _Fit(model, float(np.mean(model.intercept**2 + variance)))


def _held_out(folded: FoldedLog, examples: Examples, models: list[SharedSlopes]) -> np.ndarray:
    found = np.zeros(len(examples), np.float32)
    for fold, model in enumerate(models):
        held = folded.fold == fold
        contexts, row = np.unique(examples.context[held], return_inverse=True)
        table = examples.inputs[contexts] @ model.head + model.bias
        found[held] = table[row, examples.action[held]]
    return found


def _outputs(features: Model, inputs: HostMatrix) -> np.ndarray:
    blocks = (inputs[first : first + 8192] for first in range(0, inputs.shape[0], 8192))
    return np.concatenate([scores(features, block) for block in blocks], dtype=np.float32)
