"""Minimising one loss on encoded examples, for many settings of its hyperparameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import starmap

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
from dualjax.fitting.unread import unread_layouts
from dualjax.fitting.warm_starts import Job, along, find_paths
from dualjax.losses.compose import LossFunction
from dualjax.packing import sections
from dualjax.packing.padding import pad_alike, stack, to_batches
from dualjax.solve.minimise import Steps, minimise
from dualjax.solve.solution import Solution

MOST_MEMBERS = 1024  # in one program on an accelerator
FEW_FITS = 16  # more would repay a fully optimised program, however small each is


def train(
    problems: Sequence[Problem],
    loss: LossFunction,
    members: Sequence[HParams],
    options: Options,
    min_lengths: Mapping[str, int] | None = None,
    if_small: Effort = "brief",
) -> list[list[Solution]]:
    """A solution for each problem and member. `min_lengths` is passed on to `pad_alike`.

    `if_small` is the compiler's effort on a few small fits, unless `min_lengths` lets more join.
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
        effort = if_small if is_small and len(problems) * len(members) <= FEW_FITS else "full"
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
    min_lengths: Mapping[str, int] | None,
    effort: Effort,
) -> list[list[Solution]]:
    team = devices.team_size(options.devices, most_scores(problems), len(problems) * len(members))
    examples, unread = [p.examples for p in problems], unread_layouts(loss, problems[0], members[0])
    batches = to_batches(examples, linear=problems[0].is_linear, unread=unread, n_sections=team)
    batches = sections.joined(pad_alike(batches, min_lengths if team == 1 else None), team)
    alone = len(problems) == 1
    stacked = batches[0] if alone else stack(batches)
    del batches
    solve = parallel.mapper(
        _solve,
        (stacked, options.max_iterations),
        static=(loss,),
        # A CPU is fastest with one member per core: its working set then stays in cache.
        chunk=1 if on_cpu() else MOST_MEMBERS,
        effort=effort,
        team_size=team,
        specs=(sections.specs(stacked), devices.COPIED),
    )

    def member(job: Job, start: Parts | None) -> _Member:
        problem, hparams = problems[job[0]], members[job[1]]
        return _Member(
            None if alone else np.int32(job[0]),
            start or Parts.of(problem.start),
            {name: np.float32(value) for name, value in hparams.items()},
            steps_for(problem, hparams, options),
        )

    found = along(
        find_paths(problems, loss, members, options),
        parallel.n_places(team) * (1 if on_cpu() else MOST_MEMBERS),
        lambda wave: solve(list(starmap(member, wave.items()))),
    )
    return [[found[p, m] for m in range(len(members))] for p in range(len(problems))]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Member:
    number: Array | np.integer | None  # of its problem, if there are several
    start: Parts
    hparams: HParams
    steps: Steps = field(metadata={"static": True})


def _solve(loss: LossFunction, shared: PyTree, member: _Member) -> Solution:
    (batches, max_iterations), number = shared, member.number
    batch = batches if number is None else jax.tree.map(lambda x: x[number], batches)
    solver, precondition = member.steps
    settings = {"max_iterations": max_iterations, "solver": solver, "precondition": precondition}
    return minimise(loss, member.start.join(), batch, member.hparams, **settings)
