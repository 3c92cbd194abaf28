"""Running one method on several logs, with several settings of its hyperparameters."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dualjax.base.aliases import HParams
from dualjax.base.errors import InputError, check_choice, warn_of
from dualjax.base.options import Options
from dualjax.data.log import Log
from dualjax.data.side import GROUP, GROUP_CODE
from dualjax.data.slots import slot_notes
from dualjax.data.subsampling import is_sample
from dualjax.fitting import starts
from dualjax.fitting.method import Learner, Method
from dualjax.fitting.preparing import Prepared, prepare, why_sampled
from dualjax.fitting.problem import Problem
from dualjax.fitting.solvers import by_epochs, choose_solver, idle_solver_options
from dualjax.fitting.training import train
from dualjax.losses.compose import as_loss
from dualjax.models import Positioned
from dualjax.policy import Policy, provenance
from dualjax.solve.solution import Solution, Status


def fit_each(
    logs: Sequence[Log],
    method: Method,
    members: Sequence[HParams],
    options: Options,
    min_lengths: Mapping[str, int] | None = None,
    must_read: Collection[str] = (),
) -> tuple[list[list[Policy]], dict[str, str]]:
    """A policy for each log and member; and the options that had no effect, with the reason.

    One of those that is in `must_read` is refused before any training.
    """
    for log in logs:
        _check_rewards(log, method)
    idle: dict[str, str] = {}
    if method.loss is not None:
        options = starts.with_default_model(options, logs[0])
        for log in logs:
            starts.check_model(options, log.n_features, log.n_items)
        prepared = [prepare(log, options, as_loss(method.loss)) for log in logs]
        problems = [each.problem for each in prepared]
        solver = choose_solver(problems, options)
        idle = idle_options(options, None if any(p.parts for p in problems) else solver)
        for name in sorted(set(idle).intersection(must_read)):
            raise InputError(f"{name}= would have no effect: {idle[name]}")
        solutions = train(problems, method.loss, members, options, min_lengths)
        fitted = [
            [_as_policy(solution, each, method, options) for solution in row]
            for each, row in zip(prepared, solutions, strict=True)
        ]
    else:
        assert method.learner is not None
        _check_settings(method, members, options)
        settings = {name: getattr(options, name) for name in method.options}
        fitted = [[_learn(method.learner, log, {**settings, **h}) for h in members] for log in logs]
    rows = []
    for log, policies in zip(logs, fitted, strict=True):
        stamp: dict[str, Any] = provenance(log, policies[0].schema) | {"method": method.name}
        rows.append(
            [
                replace(policy, hparams=policy.hparams | _plain(h) | options.changed(), **stamp)
                for policy, h in zip(policies, members, strict=True)
            ]
        )
    return rows, idle


def idle_options(options: Options, solver: str | None) -> dict[str, str]:
    """The options that neither this model nor this solver reads, and why. None is either solver."""
    is_named = isinstance(options.model, str | None)
    model = f"the model {options.model or 'linear'}" if is_named else "the given model"
    unshaped = set(starts.MODEL_OPTIONS) - set(starts.model_options(options))
    idle = dict.fromkeys(unshaped, f"{model} does not read it")
    if starts.scores_pairs(options):
        idle |= dict.fromkeys(starts.ITEM_MODEL_OPTIONS, f"{model} does not read it")
    return idle | idle_solver_options(options, solver)


def _as_policy(solution: Solution, prepared: Prepared, method: Method, options: Options) -> Policy:
    problem, encoder, stages = prepared
    model, seen = solution.params, None
    if isinstance(model, Positioned):
        # A loss that predicts no rewards leaves the position bias where it started.
        is_learnt = not np.array_equal(model.log_seen, problem.start.log_seen)  # type: ignore[attr-defined]
        model, seen = model.model, np.asarray(model.seen) if is_learnt else None
    assert problem.log is not None
    said = slot_notes(problem.log, seen)
    warn_of(said[1:])
    if options.estimate_propensity:
        said.insert(0, "the propensities are estimates, from a model of the logging policy")
    if GROUP_CODE in problem.examples.side.names:
        said.append(f"groups of items: {problem.examples.side.per_item[GROUP].max() + 1:,}")
    if is_sample(problem.log):
        said.append(_of_sample(problem, method, options, solution))
    return Policy(
        encoder,
        model if stages is None else stages._replace(first=model),
        hparams=dict(method.defaults),
        status=Status(int(solution.status)).name.lower(),
        loss=float(solution.loss),
        iterations=int(solution.iterations),
        notes=tuple(said),
        position_bias=seen,
    )


def _of_sample(problem: Problem, method: Method, options: Options, found: Solution) -> str:
    if problem.parts is not None:
        n_passes = found.iterations if by_epochs(problem, options) else found.evaluations
        return problem.parts.note(int(n_passes))
    assert method.loss is not None
    cause = why_sampled(as_loss(method.loss), options)
    note = f"only the log's sample is learnt from, as {cause}"
    warn_of([note])
    return note


def _learn(learn: Learner, log: Log, settings: HParams) -> Policy:
    if not isinstance(policy := learn(log, **settings), Policy):
        raise InputError(
            f"a learner must return a Policy, as `fit` and `Policy.from_params` make, not a "
            f"{type(policy).__name__}"
        )
    return policy


def _plain(hparams: HParams) -> dict[str, float | str]:
    """What a policy file can record."""
    values = {n: v.item() if getattr(v, "ndim", 1) == 0 else v for n, v in hparams.items()}
    return {name: value for name, value in values.items() if isinstance(value, int | float | str)}


def _check_rewards(log: Log, method: Method) -> None:
    if not (log.reward * log.count).any():
        raise InputError("the log has no clicks (every reward is 0), so there is nothing to learn")
    if method.loss is not None:
        as_loss(method.loss).check_rewards(log.reward)


def _check_settings(method: Method, members: Sequence[HParams], options: Options) -> None:
    known = dict.fromkeys([*method.hparams, *method.options, "seed", "progress"])
    unrecorded = "model", "checkpoint", "item_features", "devices"
    objects = [name for name in unrecorded if getattr(options, name) is not None]
    for name in sorted({*options.changed(), *objects, *itertools.chain(*members)}):
        if not method.takes_any:
            check_choice(f"setting of {method.name}", name, known)
    for hparams in members:
        for name in method.required:
            if name not in hparams:
                raise InputError(f"{method.name} needs the hyperparameter {name!r}")
        for name, value in hparams.items():
            if method.hparams.get(name) and not math.isfinite(value):
                raise InputError(f"{name} must be finite, not {value}")
