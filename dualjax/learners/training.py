"""Minimising one loss on encoded logs, for many settings of its hyperparameters."""

import hashlib
import json
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dualjax.base import parallel
from dualjax.base.backend import on_cpu
from dualjax.base.errors import DualjaxWarning, InputError
from dualjax.data.log import Log
from dualjax.learners.options import Options
from dualjax.losses.compose import HParams, LossFunction, as_loss
from dualjax.losses.objective import Objective
from dualjax.models import Linear
from dualjax.packing import shards
from dualjax.packing.batch import Batch, Predicted, pad_alike, to_batch
from dualjax.solve import Solution, lbfgs, minibatch

FULL_BATCH_SCORES = 100_000_000  # contexts x items, past which minibatches are the default
MAX_SCORES = 600_000_000
PARALLEL_BYTES = 3e9  # what the members that run side by side on a CPU may take together


class Problem(NamedTuple):
    log: Log  # with the model's inputs as contexts
    start: Any
    predicted: Predicted | None = None


def train(
    problems: Sequence[Problem],
    loss: LossFunction,
    members: Sequence[HParams],
    options: Options,
    min_lengths: Sequence[int] | None = None,
) -> list[list[Solution]]:
    """A solution for each problem and member. `min_lengths` is passed on to `pad_alike`."""
    n_scores = max(problem.log.contexts.shape[0] * problem.log.n_items for problem in problems)
    sampling = bool(options.negatives or options.checkpoint)
    solver = options.solver or (
        "minibatch" if sampling or n_scores > FULL_BATCH_SCORES else "lbfgs"
    )
    if solver == "minibatch":
        if options.checkpoint and len(problems) * len(members) > 1:
            raise InputError("a checkpoint holds one fit, not a grid")
        return [_by_minibatches(problem, loss, members, options) for problem in problems]
    if sampling:
        raise InputError("negatives and checkpoint need the minibatch solver")
    if n_scores > MAX_SCORES:
        raise InputError(
            f"L-BFGS would hold {n_scores:,} scores, and the limit is {MAX_SCORES:,}; "
            "use the minibatch solver"
        )
    return _by_lbfgs(problems, loss, members, options.max_iterations, min_lengths)


def _by_lbfgs(
    problems: Sequence[Problem],
    loss: LossFunction,
    members: Sequence[HParams],
    max_iterations: int,
    min_lengths: Sequence[int] | None,
) -> list[list[Solution]]:
    batches = [to_batch(log, linear=isinstance(s, Linear), predicted=p) for log, s, p in problems]
    if len({jax.tree.structure(batch) for batch in batches}) > 1:
        raise InputError("the logs of one grid must hold the same kinds of columns")
    batches = pad_alike(batches, min_lengths)
    starts = [problem.start for problem in problems]
    size = _member_bytes(batches[0], starts[0], problems[0].log.n_items)
    alone = len(problems) == 1
    stacked = jax.tree.map(
        lambda *xs: xs[0] if alone else np.stack(xs), *zip(batches, starts, strict=True)
    )
    del batches
    solutions = parallel.map_members(
        _solve,
        (stacked, max_iterations),
        [
            (None if alone else np.int32(number), {k: np.float32(v) for k, v in hparams.items()})
            for number in range(len(problems))
            for hparams in members
        ],
        static=(Objective(loss),),
        # A CPU is fastest with one member per core: its working set then stays in cache.
        chunk=1 if on_cpu() else parallel.members_per_device(size),
        threads=max(1, int(PARALLEL_BYTES / size)),
    )
    return [
        solutions[first : first + len(members)] for first in range(0, len(solutions), len(members))
    ]


def _solve(objective: Objective, shared: Any, member: tuple[Any, HParams]) -> Solution:
    (problems, max_iterations), (number, hparams) = shared, member
    batch, start = problems if number is None else jax.tree.map(lambda x: x[number], problems)
    return lbfgs.minimise(lambda params: objective(params, (batch, hparams)), start, max_iterations)


def _member_bytes(batch: Batch, params: Any, n_items: int) -> float:
    data, weights = (sum(np.size(x) for x in jax.tree.leaves(tree)) for tree in (batch, params))
    return 4 * (2 * data + 5 * lbfgs.HISTORY * weights + 4 * len(batch.contexts.block) * n_items)


_judge = jax.jit(Objective.__call__, static_argnums=0)


def _by_minibatches(
    problem: Problem, loss: LossFunction, members: Sequence[HParams], options: Options
) -> list[Solution]:
    log, start, predicted = problem
    name, seed, negatives = as_loss(loss).name, options.seed, options.negatives
    if as_loss(loss).whole_log:
        message = f"{name} is not a sum over events, so its minibatch gradient is biased"
        warnings.warn(message, DualjaxWarning, stacklevel=2)
    if negatives and log.allowed is not None:
        raise InputError("a sampled softmax (negatives) cannot respect allowed items")
    held = log.folds(1000, seed) < options.holdout * min(1000, log.n_users)
    if not (log.reward[held].any() and log.reward[~held].any()):
        held[:] = False  # too small a log to stop early on
    size = options.batch_size or shards.default_size(log, negatives)

    def deal(mask: np.ndarray) -> list[Batch]:
        linear = isinstance(start, Linear)
        return shards.to_shards(log, np.flatnonzero(mask), size, linear, predicted, seed)

    training, chance = deal(~held), shards.proposal(log)
    judged = deal(held) if held.any() else training
    measure = Objective(loss, penalise=not held.any())

    def solve(hparams: HParams) -> Solution:
        traced = {key: np.float32(value) for key, value in hparams.items()}

        def epoch(batches: list[Batch], number: int) -> Any:
            return (
                (b, traced) for b in shards.shuffled(batches, chance, negatives, [seed, number])
            )

        checkpoint = None
        if options.checkpoint:
            settings = {k: v for k, v in options.changed().items() if k != "epochs"}
            text = json.dumps([log.fingerprint, name, dict(hparams), settings], sort_keys=True)
            digest = hashlib.sha256(text.encode()).hexdigest()
            checkpoint = minibatch.Checkpoint(options.checkpoint, digest)
        return minibatch.minimise(
            Objective(loss),
            start,
            lambda number: epoch(training, number + 1),
            lambda params: float(np.mean([_judge(measure, params, d) for d in epoch(judged, 0)])),
            epochs=options.epochs,
            learning_rate=options.learning_rate,
            held_out=bool(held.any()),
            checkpoint=checkpoint,
            progress=options.progress,
        )

    return [solve(hparams) for hparams in members]
