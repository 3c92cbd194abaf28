"""Adam over minibatches, with a step size that halves on a plateau, and early stopping."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from tqdm import tqdm

from dualjax.base.archive import read_archive, write_archive
from dualjax.base.errors import InputError
from dualjax.solve import CONVERGED, EARLY_STOPPED, FAILED, MAX_ITERATIONS, Solution

CHECKPOINT_VERSION = 1
MAX_IDLE_EPOCHS = 4  # epochs in a row without a gain
MIN_GAIN = 1e-5  # relative
ADAM = optax.scale_by_adam()


class Checkpoint(NamedTuple):
    path: str | os.PathLike[str]
    problem: str  # identifies the data and settings, so that no other run resumes from it


class _State(NamedTuple):
    params: Any
    moments: Any
    best: Any
    best_score: Any
    rate: Any
    epoch: Any = 0
    idle_epochs: Any = 0
    steps: Any = 0


def minimise(
    loss: Callable[[Any, Any], jax.Array],
    start: Any,
    batches: Callable[[int], Iterable[Any]],
    judge: Callable[[Any], float],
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
        state = _load(checkpoint, state)
    with tqdm(total=epochs, initial=int(state.epoch), unit="epoch", disable=not progress) as bar:
        while state.epoch < epochs and state.idle_epochs < MAX_IDLE_EPOCHS:
            state = _epoch(loss, state, batches(int(state.epoch)), judge)
            if checkpoint is not None:
                arrays = {str(j): leaf for j, leaf in enumerate(jax.tree.leaves(state))}
                header = {"problem": checkpoint.problem}
                write_archive(checkpoint.path, "checkpoint", CHECKPOINT_VERSION, header, arrays)
            bar.set_postfix(loss=f"{state.best_score:.6g}", refresh=False)
            bar.update()
    if not math.isfinite(state.best_score):
        status = FAILED
    elif state.idle_epochs < MAX_IDLE_EPOCHS:
        status = MAX_ITERATIONS
    else:
        status = EARLY_STOPPED if held_out else CONVERGED
    return Solution(jax.device_get(state.best), state.best_score, status, state.epoch, state.steps)


@partial(jax.jit, static_argnums=0)
def step(loss: Any, params: Any, moments: Any, rate: float, batch: Any) -> tuple[Any, Any]:
    direction, moments = ADAM.update(jax.grad(loss)(params, batch), moments)
    return jax.tree.map(lambda p, d: p - rate * d, params, direction), moments


def _epoch(loss: Any, state: _State, batches: Iterable[Any], judge: Any) -> _State:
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


def _load(checkpoint: Checkpoint, template: _State) -> _State:
    header, arrays = read_archive(checkpoint.path, "checkpoint", CHECKPOINT_VERSION)
    leaves, structure = jax.tree.flatten(template)
    stored: Sequence[Any] = [arrays.get(str(j)) for j in range(len(leaves))]
    if header.get("problem") != checkpoint.problem or any(
        new is None or new.shape != np.shape(old) for new, old in zip(stored, leaves, strict=True)
    ):
        raise InputError(
            f"{checkpoint.path}: the checkpoint of another log or other settings; "
            "remove it or choose another path"
        )
    return jax.tree.unflatten(structure, stored)
