"""Minimising one loss on encoded examples, for many settings of its hyperparameters."""

from collections.abc import Sequence

import jax
import numpy as np

from dualjax.base import devices, parallel
from dualjax.base.aliases import HParams, PyTree
from dualjax.base.backend import on_cpu
from dualjax.base.errors import InputError
from dualjax.base.options import Options
from dualjax.base.trees import Parts
from dualjax.fitting.epochs import by_minibatches
from dualjax.fitting.problem import Problem
from dualjax.losses.compose import LossFunction
from dualjax.packing import sections
from dualjax.packing.padding import pad_alike, stack, to_batches
from dualjax.solve.minimise import minimise
from dualjax.solve.solution import Solution

FULL_BATCH_SCORES = 100_000_000  # contexts x items, past which minibatches are the default
MAX_SCORES = 600_000_000
MOST_MEMBERS = 1024  # in one program on an accelerator


def train(
    problems: Sequence[Problem],
    loss: LossFunction,
    members: Sequence[HParams],
    options: Options,
    min_lengths: Sequence[int] | None = None,
) -> list[list[Solution]]:
    """A solution for each problem and member. `min_lengths` is passed on to `pad_alike`."""
    if choose_solver(problems, options) == "lbfgs":
        # Logs may differ in their levels, items and slots, and those of pairs in their fields.
        shapes = {tuple(map(np.shape, Parts.of(problem.start).weights)) for problem in problems}
        is_alike = len(shapes) == 1 and problems[0].examples.source is None
        groups = [problems] if is_alike else [[problem] for problem in problems]
        settings = loss, members, options, min_lengths
        return [row for group in groups for row in _by_lbfgs(group, *settings)]
    if options.checkpoint and len(problems) * len(members) > 1:
        raise InputError("a checkpoint holds one fit, not a grid")
    return [by_minibatches(problem, loss, members, options) for problem in problems]


def choose_solver(problems: Sequence[Problem], options: Options) -> str:
    n_scores = _most_scores(problems) // (options.devices or 1)  # on each device
    sampling = bool(options.negatives or options.checkpoint)
    solver = options.solver or (
        "minibatch" if sampling or n_scores > FULL_BATCH_SCORES else "lbfgs"
    )
    if solver == "lbfgs" and sampling:
        raise InputError("negatives and checkpoint need the minibatch solver")
    if solver == "lbfgs" and n_scores > MAX_SCORES:
        raise InputError(
            f"L-BFGS would hold {n_scores:,} scores, and the limit is {MAX_SCORES:,}; "
            "use the minibatch solver"
        )
    return solver


def _most_scores(problems: Sequence[Problem]) -> int:
    return max(problem.examples.n_contexts * problem.width for problem in problems)


def _by_lbfgs(
    problems: Sequence[Problem],
    loss: LossFunction,
    members: Sequence[HParams],
    options: Options,
    min_lengths: Sequence[int] | None,
) -> list[list[Solution]]:
    team = devices.team_size(options.devices, _most_scores(problems), len(problems) * len(members))
    examples, starts = [p.examples for p in problems], [Parts.of(p.start) for p in problems]
    batches = to_batches(examples, linear=problems[0].is_linear, n_sections=team)
    batches = sections.joined(pad_alike(batches, min_lengths if team == 1 else None), team)
    alone = len(problems) == 1
    stacked = (batches[0], starts[0]) if alone else (stack(batches), stack(starts))
    del batches
    solutions = parallel.map_members(
        _solve,
        (stacked, options.max_iterations),
        [
            (None if alone else np.int32(number), {k: np.float32(v) for k, v in hparams.items()})
            for number in range(len(problems))
            for hparams in members
        ],
        static=(loss,),
        # A CPU is fastest with one member per core: its working set then stays in cache.
        chunk=1 if on_cpu() else MOST_MEMBERS,
        team_size=team,
        specs=((sections.specs(stacked[0]), devices.COPIED), devices.COPIED),
    )
    return [
        solutions[first : first + len(members)] for first in range(0, len(solutions), len(members))
    ]


def _solve(
    loss: LossFunction, shared: PyTree, member: tuple[jax.Array | None, HParams]
) -> Solution:
    (problems, max_iterations), (number, hparams) = shared, member
    batch, start = problems if number is None else jax.tree.map(lambda x: x[number], problems)
    return minimise(loss, start.join(), batch, hparams, max_iterations=max_iterations)
