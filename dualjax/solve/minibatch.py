"""Adam over minibatches, with a step size that halves on a plateau, and early stopping."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
import optax
from tqdm import tqdm

from dualjax.base.aliases import Array, FilePath, PyTree
from dualjax.base.archive import read_archive, write_archive
from dualjax.base.errors import InputError
from dualjax.base.trees import Parts
from dualjax.solve.solution import Solution, Status

CHECKPOINT_VERSION = 2
MAX_IDLE_EPOCHS = 4  # epochs in a row without a gain
MIN_GAIN = 1e-5  # relative
ADAM = optax.scale_by_adam()


Weights: TypeAlias = list[Array]
StepLoss: TypeAlias = Callable[[Weights, Any], jax.Array]
Judge: TypeAlias = Callable[[Weights], float]


class Checkpoint(NamedTuple):
    path: FilePath
    problem: Mapping[int, str]  # by the file's version: what no other data or settings share
    untrained: Sequence[int] = ()  # the weights that training never moves


class _State(NamedTuple):
    params: Weights
    moments: PyTree
    best: Weights
    best_score: float
    rate: float
    epoch: int = 0
    idle_epochs: int = 0
    steps: int = 0


def minimise(
    loss: StepLoss,
    start: Weights,
    batches: Callable[[int], Iterable[PyTree]],
    judge: Judge,
    *,
    epochs: int,
    learning_rate: float,
    held_out: bool,
    checkpoint: Checkpoint | None = None,
    progress: bool = False,
) -> Solution:
    """Returns the parameters that `judge` scored lowest after an epoch.

    `loss(params, batch)` is a static argument of the compiled step, and `batches(epoch)` must
    depend on the epoch alone, so that a resumed run repeats an undisturbed one.
    """
    state = _State(start, ADAM.init(start), start, math.inf, learning_rate)
    if checkpoint is not None and os.path.exists(checkpoint.path):
        state = _load(checkpoint, state, judge)
    with tqdm(total=epochs, initial=int(state.epoch), unit="epoch", disable=not progress) as bar:
        while state.epoch < epochs and state.idle_epochs < MAX_IDLE_EPOCHS:
            state = _epoch(loss, state, batches(int(state.epoch)), judge)
            if checkpoint is not None:
                arrays = {str(j): leaf for j, leaf in enumerate(jax.tree.leaves(state))}
                header = {"problem": checkpoint.problem[CHECKPOINT_VERSION]}
                write_archive(checkpoint.path, "checkpoint", CHECKPOINT_VERSION, header, arrays)
            bar.set_postfix(loss=f"{state.best_score:.6g}", refresh=False)
            bar.update()
    if not math.isfinite(state.best_score):
        status = Status.FAILED
    elif state.idle_epochs < MAX_IDLE_EPOCHS:
        status = Status.MAX_ITERATIONS
    else:
        status = Status.EARLY_STOPPED if held_out else Status.CONVERGED
    best = Parts.of(jax.device_get(state.best))
    return Solution(best, state.best_score, status, state.epoch, state.steps)


@partial(jax.jit, static_argnums=0)
def step(
    loss: StepLoss, params: Weights, moments: PyTree, rate: float, batch: PyTree
) -> tuple[Weights, PyTree]:
    direction, moments = ADAM.update(jax.grad(loss)(params, batch), moments)
    return jax.tree.map(lambda p, d: p - rate * d, params, direction), moments


def _epoch(loss: StepLoss, state: _State, batches: Iterable[PyTree], judge: Judge) -> _State:
    params, moments, steps = state.params, state.moments, state.steps
    for batch in batches:
        params, moments = step(loss, params, moments, float(state.rate), batch)
        steps = steps + 1
    score = judge(params)
    state = state._replace(params=params, moments=moments, steps=steps, epoch=state.epoch + 1)
    if score + MIN_GAIN * abs(score) < state.best_score:
        return state._replace(best=params, best_score=score, idle_epochs=0)
    if not math.isfinite(score):
        state = state._replace(params=state.best, moments=ADAM.init(state.best))
    return state._replace(rate=state.rate / 2, idle_epochs=state.idle_epochs + 1)


def _load(checkpoint: Checkpoint, fresh: _State, judge: Judge) -> _State:
    header, arrays = read_archive(checkpoint.path, "checkpoint", CHECKPOINT_VERSION)
    leaves, structure = jax.tree.flatten(fresh)
    stored = [arrays.get(str(j)) for j in range(len(leaves))]
    if header.get("problem") == checkpoint.problem.get(header["version"], "") and all(
        new is not None and new.shape == np.shape(old)
        for new, old in zip(stored, leaves, strict=True)
    ):
        state: _State = jax.tree.unflatten(structure, stored)
        unmoved = all(np.array_equal(state.best[j], fresh.best[j]) for j in checkpoint.untrained)
        if unmoved and _scores_as_before(state, judge):
            return state
    raise InputError(
        f"{checkpoint.path}: the checkpoint of another log or other settings, or of a loss that "
        "has since changed; remove it or choose another path"
    )


def _scores_as_before(state: _State, judge: Judge) -> bool:
    """What a digest cannot see, such as a loss's code, shows in the best parameters' score."""
    then = float(state.best_score)
    return math.isinf(then) or math.isclose(judge(state.best), then, rel_tol=1e-4, abs_tol=1e-6)
