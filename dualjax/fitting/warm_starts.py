"""Starting a grid's members from their neighbours' solutions.

Only where a linear model's loss is convex and penalised, so that its minimum is one point, which
every start leads to. Elsewhere the start, and how far 200 steps get from it, are part of a method.
"""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from dualjax.base.aliases import HParams
from dualjax.base.options import Options
from dualjax.base.trees import Parts
from dualjax.fitting.problem import Problem
from dualjax.fitting.solvers import is_penalised
from dualjax.losses.compose import LossFunction, as_loss
from dualjax.models import Linear
from dualjax.solve.solution import Solution

Job = tuple[int, int]  # the numbers of a problem and of a member


def find_paths(
    problems: Sequence[Problem], loss: LossFunction, members: Sequence[HParams], options: Options
) -> list[dict[Job, float]]:
    """Every job once. Those of a path differ in one hyperparameter, and come in order, each with
    its place along that. The strongest penalty is first, since it is the quickest to fit."""
    # A lower cap on the iterations may be meant to stop early, at the point where `fit` would.
    is_wanted = options.max_iterations >= Options.max_iterations and options.has_our_solver
    is_wanted = is_wanted if options.warm_start is None else options.warm_start
    is_wanted = is_wanted and not any(map(np.ndim, members[0].values()))  # a table has no order
    n_values = {name: len(np.unique([h[name] for h in members])) for name in members[0]}
    axis = max(n_values, key=lambda name: n_values[name], default="")
    paths: dict[Hashable, dict[Job, float]] = {}
    for p, problem in enumerate(problems):
        is_convex = as_loss(loss).convex and type(problem.start) is Linear
        for m, hparams in enumerate(members):
            if is_wanted and is_convex and is_penalised(hparams) and min(hparams.values()) >= 0:
                others = (float(value) for name, value in hparams.items() if name != axis)
                paths.setdefault((p, *others), {})[p, m] = _place(axis, float(hparams[axis]))
            else:
                paths[p, m, "alone"] = {(p, m): 0.0}
    return [dict(sorted(path.items(), key=lambda item: item[1])) for path in paths.values()]


def along(
    paths: Sequence[dict[Job, float]],
    n_at_once: int,
    solve: Callable[[dict[Job, Parts | None]], list[Solution]],
) -> dict[Job, Solution]:
    """`solve` takes a wave of jobs, each with its start, or None for the usual one."""
    stride, found = -(-n_at_once // len(paths)), dict[Job, Solution]()
    for first in range(0, max(map(len, paths)), stride):
        wave = {}
        for path in paths:
            jobs = list(path)
            for j in range(first, min(first + stride, len(jobs))):
                before = [jobs[k] for k in (j - 2 * stride, j - stride) if k >= 0]
                wave[jobs[j]] = _ahead([(path[job], found[job]) for job in before], path[jobs[j]])
        found.update(zip(wave, solve(wave), strict=True))
    return found


def _place(name: str, value: float) -> float:
    """Solutions move about evenly with the logarithm of a penalty."""
    with np.errstate(divide="ignore"):
        return float({"l2": -np.log(value), "prior": 2 * np.log(value)}.get(name, value))


def _ahead(before: Sequence[tuple[float, Solution]], place: float) -> Parts | None:
    """On the line through the last two solutions, but no farther on than they are apart."""
    if not before:
        return None
    (first_place, first), (last_place, last) = before[0], before[-1]
    gap = last_place - first_place
    reach = min((place - last_place) / gap, 1) if 0 < gap < math.inf else 0
    pairs = zip(first.parts.weights, last.parts.weights, strict=True)
    return last.parts.having([np.asarray(b + reach * (b - a)) for a, b in pairs])
