"""From a log to a policy, or to a grid of them."""

import itertools
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from dualjax.base.errors import DualjaxWarning, InputError, check_choice
from dualjax.data.log import Log
from dualjax.io import read_log
from dualjax.learners import reward_model as rewards
from dualjax.learners.embedding import pretrained
from dualjax.learners.initial import check_size, initial_params
from dualjax.learners.inputs import learn_inputs
from dualjax.learners.methods import METHODS, Learner
from dualjax.learners.options import OPTION_NAMES, Options
from dualjax.learners.propensity import with_estimated_propensity
from dualjax.learners.training import Problem, train
from dualjax.losses.compose import HParams, LossFunction, as_loss
from dualjax.losses.objective import check_hparam, check_rewards
from dualjax.packing.batch import Batch, pad_alike, to_batch
from dualjax.serving.policy import Policy, Scorer
from dualjax.solve import STATUSES
from dualjax.workflows.grid import Grid

MAX_GRID = 100_000


def pack(log: Any, *, merge: bool = True, pad: bool = True, reward_model: bool = False) -> Batch:
    """Converts a log, once, into the arrays that losses read. Contexts stay as they are.

    Merging equal events and padding to one of a few sizes change no loss. The first saves
    arithmetic; the second lets logs of similar size share a compiled program. `reward_model`
    adds the cross-fitted predictions that `losses.doubly_robust` reads.

    >>> log = Log.from_arrays([[1.0]] * 3, action=[0, 0, 1], reward=[0, 0, 1])
    >>> pack(log, pad=False).count.tolist()
    [2.0, 1.0]
    """
    log = read_log(log)
    log, predicted = rewards.predictions(log) if reward_model else (log, None)
    batch = to_batch(log, merge=merge, predicted=predicted)
    return jax.device_put(pad_alike([batch])[0] if pad else batch)


def fit(log: Any, method: str | LossFunction = "auto", **settings: Any) -> Policy:
    """Learns a policy from a log, or from anything that `read_log` reads.

    `method` is a name or a loss. `settings` are its hyperparameters, the penalties `l2` and
    `prior`, and the options listed in docs/methods.md.

    >>> log = Log.from_arrays([[0], [0], [1], [1]], [0, 1, 0, 1], [1, 0, 0, 1], [0.5] * 4)
    >>> fit(log, "log_dual_bandit", alpha=0.95).recommend([[0], [1]]).tolist()
    [[0], [1]]
    """
    for name, value in settings.items():
        if _is_axis(name, value):
            raise InputError(f"{name} has several values; use fit_grid, or give one")
        if isinstance(value, float) and math.isnan(value):
            raise InputError(f"{name} is NaN")
    policy = fit_grid(read_log(log), method, **settings)[0]
    if policy.status == "failed":
        message = f"{policy.method} is not finite on this log, so the policy has learnt nothing"
        warnings.warn(message, DualjaxWarning, stacklevel=2)
    return policy


def fit_grid(logs: Any, method: str | LossFunction, **settings: Any) -> Grid:
    """`fit` for a log or a list of logs, and every combination of the settings given as lists.

    Logs and hyperparameters share one compiled program; each combination of options has its own.
    A member that fails says so in its status, and leaves the others alone.

    >>> log = Log.from_arrays([[0], [0], [1], [1]], [0, 1, 0, 1], [1, 0, 0, 1], [0.5] * 4)
    >>> fit_grid([log, log], "log_dual_bandit", alpha=[0.8, 0.9, 0.99]).loss.shape
    (2, 3)
    """
    several = isinstance(logs, list | tuple)
    logs = [read_log(log) for log in logs] if several else [read_log(logs)]
    axes = {name: list(value) for name, value in settings.items() if _is_axis(name, value)}
    axes = ({"log": list(range(len(logs)))} if several else {}) | axes
    for name, values in axes.items():
        if not values:
            raise InputError(f"the grid has no value for {name}")
    if (size := math.prod(map(len, axes.values()))) > MAX_GRID:
        raise InputError(f"the grid has {size:,} members, and the limit is {MAX_GRID:,}")

    varied = [name for name in axes if name != "log"]
    places = list(itertools.product(*(range(len(axes[name])) for name in varied)))
    by_options: dict[tuple[int, ...], dict[int, dict[str, Any]]] = {}
    for number, place in enumerate(places):
        key = tuple(j for name, j in zip(varied, place, strict=True) if name in OPTION_NAMES)
        point = settings | {name: axes[name][j] for name, j in zip(varied, place, strict=True)}
        by_options.setdefault(key, {})[number] = point
    policies: list[Any] = [None] * size
    for points in by_options.values():
        options = [Options(**{k: p[k] for k in p if k in OPTION_NAMES}) for p in points.values()]
        members = [
            {
                k: check_hparam(k, v)
                for k, v in point.items()
                if k not in OPTION_NAMES and v is not None
            }
            for point in points.values()
        ]
        for row, fitted in enumerate(fit_each(logs, method, members, options[0])):
            for number, policy in zip(points, fitted, strict=True):
                policies[row * len(places) + number] = policy
    return Grid(axes, policies)


def fit_each(
    logs: Sequence[Log],
    method: str | LossFunction,
    members: Sequence[HParams],
    options: Options,
    min_lengths: Sequence[int] | None = None,
) -> list[list[Policy]]:
    """A policy for each log and each member's hyperparameters."""
    if len({(log.n_features, log.n_items) for log in logs}) > 1:
        raise InputError("the logs of one grid must have equal numbers of items and of features")
    name = method if isinstance(method, str) else as_loss(method).name
    if isinstance(method, str):
        check_choice("method", method, METHODS)
    recipe = METHODS[method] if isinstance(method, str) else method
    for log in logs:
        is_learner = isinstance(recipe, Learner)
        check_rewards(log, name, (-math.inf, math.inf) if is_learner else as_loss(recipe).rewards)
    if isinstance(recipe, Learner):
        _check_settings(name, recipe, members, options)
        fitted = [[recipe.learn(log, options, hparams) for hparams in members] for log in logs]
    else:
        fitted = _minimise(logs, recipe, members, options, min_lengths)
    return [
        [
            replace(
                p, method=name, hparams=p.hparams | options.changed(), trained_on=log.fingerprint
            )
            for p in policies
        ]
        for log, policies in zip(logs, fitted, strict=True)
    ]


def _minimise(
    logs: Sequence[Log],
    loss: LossFunction,
    members: Sequence[HParams],
    options: Options,
    min_lengths: Sequence[int] | None,
) -> list[list[Policy]]:
    options, notes = options.resolved(logs[0]), []
    check_size(logs[0].n_features, logs[0].n_items, options)
    if options.estimate_propensity:
        logs = [with_estimated_propensity(log, options.seed) for log in logs]
        notes.append("the propensities are estimates, from a model of the logging policy")
    inputs, problems = [learn_inputs(log, options) for log in logs], []
    for log, features in zip(logs, inputs, strict=True):
        predicted = None
        if as_loss(loss).reward_model:
            log, predicted = rewards.predictions(log, options.seed)
        log = features.encode(log)
        start = initial_params(log, options)
        start = pretrained(start, log, options.seed) if options.pretrain else start
        problems.append(Problem(log, start, predicted))
    solutions = train(problems, loss, members, options, min_lengths)
    return [
        [
            Policy(
                Scorer(features, solution.params),
                log.items,
                log.schema,
                hparams={**as_loss(loss).defaults, **hparams},
                status=STATUSES[solution.status],
                loss=float(solution.loss),
                iterations=int(solution.iterations),
                notes=tuple(notes),
            )
            for hparams, solution in zip(members, row, strict=True)
        ]
        for log, features, row in zip(logs, inputs, solutions, strict=True)
    ]


def _check_settings(
    name: str, learner: Learner, members: Sequence[HParams], options: Options
) -> None:
    known = [*learner.hparams, *learner.options, "seed", "progress"]
    objects = [
        n for n in ("model", "checkpoint", "item_features") if getattr(options, n) is not None
    ]
    for setting in sorted({*options.changed(), *objects, *itertools.chain(*members)}):
        check_choice(f"setting of {name}", setting, known)
    for setting, value in itertools.chain(*(hparams.items() for hparams in members)):
        if not math.isfinite(value):
            raise InputError(f"{setting} must be finite, not {value}")


def _is_axis(name: str, value: Any) -> bool:
    if name == "item_features" or hasattr(value, "embed"):
        return False
    return isinstance(value, list | tuple | range) or np.ndim(value) == 1
