"""Running one cell: simulate a log, fit its runs, A/B test them."""

import math
import os
import time
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any, TypeVar

import jax

from dualjax import sim
from dualjax.base.errors import DualjaxWarning, InputError
from dualjax.data.examples import Examples
from dualjax.data.log import Log
from dualjax.losses.compose import as_loss
from dualjax.packing.padding import longest, padded_length, to_batches
from dualjax.policy import Policy
from dualjax.sim.environment import Environment, Simulator
from dualjax.workflows.fit import fit_points
from dualjax.workflows.probing import Shape
from experiments.runner import family, sources, versions
from experiments.runner.plan import MEASURES, Cell, Row, Run
from experiments.runner.study import REFERENCES, Study, resolved

T = TypeVar("T")
PROBE_SEED = 2**40
SHORT = 4096  # an array of a batch
CACHE_BYTES = 2 * 2**30


def run_cell(study: Study, cell: Cell, runs: list[Run]) -> list[Row]:
    """Each result depends on the study, the cell and its own run, and on nothing else."""
    with entered(study, cell) as environment:
        learnt = [run for run in runs if run.method not in REFERENCES]
        log = clicked_log(environment, cell) if learnt else None
        rows = {} if log is None else _learnt_rows(study, environment, cell, log, learnt)
        for run in runs:
            if run.method in REFERENCES:
                name = {"logging": cell.logging, "random": "uniform"}.get(run.method, run.method)
                arm = _reference(environment, name, study.test_users, cell.users_seed)
                rows[run] = row_of(arm, "reference")
    return [rows.get(run) or row_of(None, "no_clicks") for run in runs]


@contextmanager
def entered(study: Study, cell: Cell) -> Iterator[Any]:
    """The cell's environment, while the user's code can be imported."""
    # Test users bring new categories on purpose. A `with` would undo this for other threads.
    warnings.filterwarnings("ignore", ".*training never saw", DualjaxWarning)
    versions.check_loaded(study.our_code)
    with sources.importable(study.own_code):
        environment: Any = study.environment_of(
            cell.n_items, cell.world_seed, cell.task, cell.world
        )
        yield environment.validation(cell.users_seed) if cell.phase == "validate" else environment


def sparing(
    study: Study, errors: dict[Run, str], work: Callable[[list[Run]], dict[Run, T]], runs: list[Run]
) -> dict[Run, T]:
    """All runs at once; and after an error each alone, so that it costs no other its result."""
    try:
        return work(runs) if runs else {}
    except (Exception, SystemExit) as error:
        if len(runs) == 1:
            errors[runs[0]] = sources.in_one_line(error, study.own_code)
            return {}
    return {
        run: found for one in runs for run, found in sparing(study, errors, work, [one]).items()
    }


def error_rows(errors: dict[Run, str]) -> dict[Run, Row]:
    return {run: row_of(None, "error") | {"error": text} for run, text in errors.items()}


def use_compilation_cache(folder: str | None) -> None:
    """Lets workers, and later sweeps, load programs that one of them has compiled."""
    if folder is None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = os.environ.get("JAX_COMPILATION_CACHE_DIR") or home
    if folder != "none":
        # A cache with a size limit fails on others' entries, and would evict them.
        is_ours = os.path.basename(os.path.normpath(folder)) == "dualjax"
        folder = folder if is_ours else os.path.join(folder, "dualjax")
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)  # which also locks it


def clicked_log(environment: Environment, cell: Cell) -> Log | None:
    """None if the users are so few that nothing can be learnt."""
    try:
        log = environment.simulate(resolved(cell.logging), cell.train_users, seed=cell.users_seed)
    except InputError:
        if isinstance(environment, Simulator):  # not even a recommendation
            return None
        raise
    return log if log.reward.any() else None


def _learnt_rows(
    study: Study, environment: Environment, cell: Cell, log: Log, runs: list[Run]
) -> dict[Run, Row]:
    errors: dict[Run, str] = {}

    def test(some: list[Run]) -> dict[Run, sim.ABResult | float]:
        distinct: dict[Hashable, Policy] = {id(fits[run][0]): fits[run][0] for run in some}
        arms = environment.ab_test(distinct, study.test_users, seed=cell.users_seed)
        return {run: arms[id(fits[run][0])] for run in some}

    groups: dict[tuple[str, bool], list[Run]] = {}  # each shares a compiled program
    for run in runs:
        shared = family.hparams_of(run)
        is_plain = not any(map(family.FAMILY.is_option, {**study.options, **run.hparams}))
        groups.setdefault((run.method if shared is None else "", is_plain), []).append(run)
    fits: dict[Run, tuple[Policy, float]] = {}
    for group in groups.values():
        fits |= sparing(study, errors, partial(fit, study, environment, cell, log), group)
    sound = [run for run, (policy, _) in fits.items() if policy.status != "failed"]
    arms = sparing(study, errors, test, sound)
    rows = {}
    for run, (policy, seconds) in fits.items():
        loss = policy.loss if math.isfinite(policy.loss or 0) else None
        details = {"loss": loss, "iterations": policy.iterations, "seconds": seconds}
        rows[run] = row_of(arms.get(run), policy.status) | details
    return rows | error_rows(errors)


def fit(
    study: Study, environment: Environment, cell: Cell, log: Log, runs: list[Run]
) -> dict[Run, tuple[Policy, float]]:
    """Each run's policy, and the CPU time spent on it. They are of one method, or of the family."""
    method = family.FAMILY
    if family.hparams_of(runs[0]) is None:
        method = study.method(runs[0].method, runs[0].hparams, Shape(log.n_features, log.n_items))
    point_of = {run: tuple((family.hparams_of(run) or run.hparams).items()) for run in runs}
    distinct = list(dict.fromkeys(point_of.values()))
    seed = {"seed": cell.users_seed} if method.is_option("seed") else {}
    # From a neighbour's solution, a result would depend on which other runs there are.
    cold = {"warm_start": False} if method.loss and method.is_option("warm_start") else {}
    points = [
        seed | cold | study.settings(dict(point), method.loss is not None) for point in distinct
    ]
    lengths = None
    is_plain = not any(map(method.is_option, {**study.options, **dict(distinct[0])}))
    shares_lengths = is_plain and method.loss and not as_loss(method.loss).reward_model
    if shares_lengths and isinstance(environment, Simulator) and cell.n_items <= 256:
        lengths = _shared_lengths(study, environment.world, cell.logging, cell.train_users)
    started = time.process_time()
    [fitted] = fit_points([log], method, points, lengths, strict=False)
    seconds = round((time.process_time() - started) / len(points), 3)
    policies = dict(zip(distinct, fitted, strict=True))
    return {run: (policies[point], seconds) for run, point in point_of.items()}


@cache
def _shared_lengths(study: Study, world: sim.World, logging: str, n_users: int) -> dict[str, int]:
    """Padded sizes that nearly every seed's log fits, so that all seeds share one program.

    They come from a log of their own: sizes taken from the seeds at hand would let one run's
    rounding, which a loss that is not convex amplifies, depend on which others ran. The `study`
    holds the text of a user's logger, so an edited one is not remembered.
    """
    probe = sim.simulate(
        world, resolved(logging), int(n_users + 6 * n_users**0.5) + 50, seed=PROBE_SEED
    )
    lengths = longest(to_batches([Examples.of(probe)]))
    for name, n in lengths.items():
        # These vary the most between seeds, and cost the least: few losses read all contexts.
        is_cheap = n < SHORT or name.startswith(".contexts.tiled")
        lengths[name] = padded_length(n + 8 * n**0.5 if is_cheap else n, per_doubling=32)
    return lengths


def _reference(
    environment: Environment, name: str, n_users: int, seed: int
) -> sim.ABResult | float:
    """The cells of one seed share their test users, so a simulated reference is tested once."""
    if isinstance(environment, Simulator) and ":" not in name:
        return _remembered_test(environment, name, n_users, seed)
    return _test(environment, name, n_users, seed)


def _test(environment: Environment, name: str, n_users: int, seed: int) -> sim.ABResult | float:
    return environment.ab_test({name: resolved(name)}, n_users, seed=seed)[name]


_remembered_test = lru_cache(maxsize=4096)(_test)


def row_of(arm: sim.ABResult | float | None, status: str) -> Row:
    if not isinstance(arm, sim.ABResult):
        return dict.fromkeys(MEASURES) | {
            "ctr": None if arm is None else float(arm),
            "status": status,
        }
    values = arm.ctr, status, arm.low, arm.high, arm.sampled_ctr, arm.clicks, arm.events
    return dict(zip(MEASURES, values, strict=True))
