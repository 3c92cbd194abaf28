"""From a log to a policy, or to a grid of them."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dualjax.base.errors import InputError, warn_of
from dualjax.base.options import Options, is_optimiser
from dualjax.data.log import Log
from dualjax.evaluation.auditing import screened
from dualjax.fitting.method import Method
from dualjax.io import LogSource, read_log
from dualjax.losses.compose import as_loss
from dualjax.models.protocol import is_model
from dualjax.policy import Policy
from dualjax.workflows.grid import Grid, combinations
from dualjax.workflows.members import fit_each
from dualjax.workflows.probing import MethodLike, Shape, as_method

MAX_GRID = 100_000


def fit(log: LogSource, method: MethodLike = "auto", **settings: Any) -> Policy:
    """Learns a policy from a log, without the columns that its audit finds to be leaks.

    Args:
        log: A `Log`, or anything that `read_log` reads.
        method: A method's name, a loss, or a learner: a function that returns a `Policy`, and
            whose first argument is named `log`.
        settings: The method's hyperparameters, the penalties `l2` and `prior`, and the options in
            docs/methods.md. A name that your own loss or learner reads is its own. A loss that
            reads a reward model takes yours as `reward_model`, as in `losses.term`.

    Returns:
        A `Policy`. Its `status` says how the solver ended.

    Example:
        >>> dualjax.fit(log, "log_dual_bandit", alpha=0.9, l2=10)
        Policy(log_dual_bandit, alpha=0.9, l2=10; 10 items; converged)
    """
    for name, value in settings.items():
        if _is_axis(name, value):
            raise InputError(f"{name} has several values; use fit_grid, or give one")
        if isinstance(value, float) and math.isnan(value):
            raise InputError(f"{name} is NaN")
    policy = fit_grid(_read(log, settings), method, **settings)[0]
    if policy.status == "failed":
        message = f"{policy.method} is not finite on this log, so the policy has learnt nothing"
        warn_of([message])
    return policy


def fit_grid(logs: LogSource | Sequence[LogSource], method: MethodLike, **settings: Any) -> Grid:
    """`fit` for every combination of the logs and of the settings that are given as lists.

    Hyperparameters, and logs of equal widths, share one compiled program;
    each combination of options has its own.
    A member that fails says so in its status, and leaves the others alone.

    Args:
        logs: A log, or a list of logs. They may differ in their levels and items.
        method: As in `fit`.
        settings: As in `fit`. Each list is an axis of the grid.

    Returns:
        A `Grid` of policies, of shape [logs, values of the first list, ...].

    Example:
        >>> dualjax.fit_grid([log, log], "log_dual_bandit", alpha=[0.8, 0.9, 0.99]).loss.shape
        (2, 3)
    """
    sources = logs if isinstance(logs, list | tuple) else [logs]
    read = screened([_read(source, settings) for source in sources])
    varied = {name: list(value) for name, value in settings.items() if _is_axis(name, value)}
    axes = ({"log": list(range(len(read)))} if sources is logs else {}) | varied
    for name, values in axes.items():
        if not values:
            raise InputError(f"the grid has no value for {name}")
    if (size := math.prod(map(len, axes.values()))) > MAX_GRID:
        raise InputError(f"the grid has {size:,} members, and the limit is {MAX_GRID:,}")
    points = [settings | point for point in combinations(varied)]
    record = as_method(method, points[0], Shape(read[0].n_features, read[0].n_items))
    own = settings.get("reward_model")
    if own is not None and record.loss and (loss := as_loss(record.loss)).reward_model:
        record = replace(record, loss=loss.given(reward_model=own))
        points = [point | {"reward_model": None} for point in points]
    policies = list(itertools.chain(*fit_points(read, record, points)))
    for parts in filter(None, (log.parts for log in read)):
        parts.forget_passes()
    return Grid(axes, policies)


def fit_points(
    logs: Sequence[Log],
    method: Method,
    points: Sequence[Mapping[str, Any]],
    min_lengths: Mapping[str, int] | None = None,
    strict: bool = True,
) -> list[list[Policy]]:
    """[logs, points] policies. If `strict`, an option that no point reads is refused."""
    groups: dict[tuple[object, ...], list[int]] = {}
    for number, point in enumerate(points):
        options, hparams = method.split(point)
        key = *hparams, *((name, v if np.isscalar(v) else id(v)) for name, v in options.items())
        groups.setdefault(key, []).append(number)
    policies: list[dict[int, Policy]] = [{} for _ in logs]
    given = dict.fromkeys(n for point in points for n, v in point.items() if v is not None)
    idle = {name for name in given if method.is_option(name) and strict}
    for place, numbers in enumerate(groups.values(), 1):
        options, members = zip(*(method.split(points[number]) for number in numbers), strict=True)
        shared = Options(**options[0])
        must_read = idle if place == len(groups) else ()  # the last group is their last chance
        fitted, unread = fit_each(logs, method, members, shared, min_lengths, must_read)
        idle &= set(unread)
        for by_number, row in zip(policies, fitted, strict=True):
            by_number.update(zip(numbers, row, strict=True))
    return [[row[number] for number in range(len(points))] for row in policies]


def _read(log: LogSource, settings: Mapping[str, Any]) -> Log:
    return read_log(log, parts=True, progress=settings.get("progress"))


def _is_axis(name: str, value: object) -> bool:
    if name == "item_features" or is_model(value) or is_optimiser(value):
        return False
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1
