"""Minimising one loss on encoded examples, for many settings of its hyperparameters."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from dualjax.base import devices, parallel
from dualjax.base.aliases import Array, HParams, PyTree
from dualjax.base.backend import Effort, on_cpu
from dualjax.base.errors import InputError
from dualjax.base.options import Options
from dualjax.base.trees import Parts
from dualjax.fitting.epochs import by_minibatches
from dualjax.fitting.every_event import on_every_event
from dualjax.fitting.problem import Problem
from dualjax.fitting.solvers import by_epochs, choose_solver, most_scores, optimiser_of, steps_for
from dualjax.losses.compose import LossFunction
from dualjax.packing import sections
from dualjax.packing.padding import pad_alike, stack, to_batches
from dualjax.solve.minimise import Steps, minimise
from dualjax.solve.solution import Solution

MOST_MEMBERS = 1024  # in one program on an accelerator


def train(
    problems: Sequence[Problem],
    loss: LossFunction,
    members: Sequence[HParams],
    options: Options,
    min_lengths: Sequence[int] | None = None,
    if_small: Effort = "brief",
) -> list[list[Solution]]:
    """A solution for each problem and member. `min_lengths` is passed on to `pad_alike`.

    `if_small` is the compiler's effort on small problems, unless `min_lengths` lets many share it.
    """
    if options.checkpoint and len(problems) * len(members) > 1:
        raise InputError("a checkpoint holds one fit, not a grid")
    if any(problem.parts for problem in problems):
        return [_of_large_log(problem, loss, members, options) for problem in problems]
    if choose_solver(problems, options) != "minibatch":
        # Logs may differ in their levels, items and slots, and those of pairs in their fields.
        shapes = {tuple(map(np.shape, Parts.of(problem.start).weights)) for problem in problems}
        is_alike = len(shapes) == 1 and problems[0].examples.source is None
        groups = [problems] if is_alike else [[problem] for problem in problems]
        is_small = not min_lengths and all(problem.examples.is_small for problem in problems)
        effort: Effort = if_small if is_small else "full"
        settings = loss, members, options, min_lengths, effort
        return [row for group in groups for row in _whole_batch(group, *settings)]
    return [
        by_minibatches(problem, loss, members, options, optimiser_of(options))
        for problem in problems
    ]


def _of_large_log(
    problem: Problem, loss: LossFunction, members: Sequence[HParams], options: Options
) -> list[Solution]:
    if problem.parts is not None and by_epochs(problem, options):
        return by_minibatches(problem, loss, members, options, optimiser_of(options))
    [found] = train([problem._replace(parts=None)], loss, members, options)
    if problem.parts is None:
        return found
    steps = (steps_for(problem, hparams, options) for hparams in members)
    begun = zip(found, members, steps, strict=True)
    return on_every_event(problem, loss, begun, options.max_iterations)


def _whole_batch(
    problems: Sequence[Problem],
    loss: LossFunction,
    members: Sequence[HParams],
    options: Options,
    min_lengths: Sequence[int] | None,
    effort: Effort,
) -> list[list[Solution]]:
    team = devices.team_size(options.devices, most_scores(problems), len(problems) * len(members))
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
            _Member(
                None if alone else np.int32(number),
                {name: np.float32(value) for name, value in hparams.items()},
                steps_for(problem, hparams, options),
            )
            for number, problem in enumerate(problems)
            for hparams in members
        ],
        static=(loss,),
        # A CPU is fastest with one member per core: its working set then stays in cache.
        chunk=1 if on_cpu() else MOST_MEMBERS,
        effort=effort,
        team_size=team,
        specs=((sections.specs(stacked[0]), devices.COPIED), devices.COPIED),
    )
    return [
        solutions[first : first + len(members)] for first in range(0, len(solutions), len(members))
    ]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Member:
    number: Array | np.integer | None  # of its problem, if there are several
    hparams: HParams
    steps: Steps = field(metadata={"static": True})


def _solve(loss: LossFunction, shared: PyTree, member: _Member) -> Solution:
    (problems, max_iterations), number = shared, member.number
    batch, start = problems if number is None else jax.tree.map(lambda x: x[number], problems)
    solver, precondition = member.steps
    settings = {"max_iterations": max_iterations, "solver": solver, "precondition": precondition}
    return minimise(loss, start.join(), batch, member.hparams, **settings)
