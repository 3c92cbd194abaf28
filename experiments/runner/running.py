"""Running one cell: simulate a log, fit its runs, A/B test them."""

import math
import os
import time
import warnings
from collections.abc import Hashable
from functools import cache, lru_cache

import jax

from dualjax import sim
from dualjax.base.errors import DualjaxWarning, InputError
from dualjax.data.examples import Examples
from dualjax.data.log import Log
from dualjax.fitting.method import Method
from dualjax.losses.compose import as_loss
from dualjax.packing.padding import longest, to_batches
from dualjax.policy import Policy
from dualjax.sim.environment import Environment, Simulator
from dualjax.workflows.fit import fit_points
from dualjax.workflows.probing import Shape
from experiments.runner import family, sources
from experiments.runner.plan import MEASURES, Cell, Point, Row, Run
from experiments.runner.study import REFERENCES, Study

PROBE_SEED = 2**40
CACHE_BYTES = 2 * 2**30


def run_cell(study: Study, cell: Cell, runs: list[Run]) -> list[Row]:
    """Each result depends on the study, the cell and its own run, and on nothing else."""
    # Test users bring new categories on purpose. A `with` would undo this for other threads.
    warnings.filterwarnings("ignore", ".*passed over what training never saw", DualjaxWarning)
    with sources.importable(study.own_code):
        environment = study.environment_of(cell.n_items, cell.world_seed, cell.task)
        learnt = [run for run in runs if run.method not in REFERENCES]
        log = _clicked_log(environment, cell) if learnt else None
        policies, seconds = ({}, {}) if log is None else _fit(study, environment, cell, log, learnt)
        distinct: dict[Hashable, Policy] = {
            id(p): p for p in policies.values() if p.status != "failed"
        }
        test = distinct and environment.ab_test(distinct, study.test_users, seed=cell.users_seed)
        results = []
        for run in runs:
            if run.method in REFERENCES:
                name = {"logging": cell.logging, "random": "uniform"}.get(run.method, run.method)
                arm = _reference(environment, name, study.test_users, cell.users_seed)
                results.append(_row(arm, "reference"))
            elif (policy := policies.get(run)) is None:
                results.append(_row(None, "no_clicks"))
            else:
                loss = policy.loss if math.isfinite(policy.loss or 0) else None
                details = {"loss": loss, "iterations": policy.iterations, "seconds": seconds[run]}
                results.append(_row(test.get(id(policy)), policy.status) | details)  # type: ignore[arg-type]
    return results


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


def _clicked_log(environment: Environment, cell: Cell) -> Log | None:
    """None if the users are so few that nothing can be learnt."""
    try:
        log = environment.simulate(cell.logging, cell.train_users, seed=cell.users_seed)
    except InputError:
        if isinstance(environment, Simulator):  # not even a recommendation
            return None
        raise
    return log if log.reward.any() else None


def _fit(
    study: Study, environment: Environment, cell: Cell, log: Log, runs: list[Run]
) -> tuple[dict[Run, Policy], dict[Run, float]]:
    """Each run's policy, and the CPU time that this process spent on it."""
    methods: dict[str, Method] = {}
    groups: dict[tuple[Method, bool], dict[Point, list[Run]]] = {}
    for run in runs:
        if run.method not in methods:
            shape = Shape(log.n_features, log.n_items)
            methods[run.method] = study.method(run.method, run.hparams, shape)
        method, hparams = methods[run.method], run.hparams
        if (shared := family.hparams_of(run)) is not None:
            method, hparams = family.FAMILY, shared
        is_plain = not any(map(method.is_option, {**study.options, **hparams}))
        groups.setdefault((method, is_plain), {}).setdefault(tuple(hparams.items()), []).append(run)
    policies: dict[Run, Policy] = {}
    seconds: dict[Run, float] = {}
    for (method, is_plain), by_point in groups.items():
        seed = {"seed": cell.users_seed} if method.is_option("seed") else {}
        points = [seed | study.settings(dict(point), method.loss is not None) for point in by_point]
        lengths = None
        shares_lengths = is_plain and method.loss and not as_loss(method.loss).reward_model
        if shares_lengths and isinstance(environment, Simulator) and cell.n_items <= 256:
            lengths = _shared_lengths(environment.world, cell.logging, cell.train_users)
        started = time.process_time()
        [fitted] = fit_points([log], method, points, lengths, strict=False)
        for group, policy in zip(by_point.values(), fitted, strict=True):
            policies |= dict.fromkeys(group, policy)
            seconds |= dict.fromkeys(group, round((time.process_time() - started) / len(points), 3))
    return policies, seconds


@cache
def _shared_lengths(world: sim.World, logging: str, n_users: int) -> list[int]:
    """Padded sizes that nearly every seed's log fits, so that all seeds share one program.

    They come from a log of their own: sizes taken from the seeds at hand would let one run's
    rounding, which a loss that is not convex amplifies, depend on which others ran.
    """
    probe = sim.simulate(world, logging, int(n_users + 6 * n_users**0.5) + 50, seed=PROBE_SEED)
    return [-(-length // 32) * 32 for length in longest(to_batches([Examples.of(probe)]))]


def _reference(
    environment: Environment, name: str, n_users: int, seed: int
) -> sim.ABResult | float:
    """The cells of one seed share their test users, so a simulated reference is tested once."""
    if isinstance(environment, Simulator):
        return _remembered_test(environment, name, n_users, seed)
    return _test(environment, name, n_users, seed)


def _test(environment: Environment, name: str, n_users: int, seed: int) -> sim.ABResult | float:
    return environment.ab_test({name: name}, n_users, seed=seed)[name]


_remembered_test = lru_cache(maxsize=4096)(_test)


def _row(arm: sim.ABResult | float | None, status: str) -> Row:
    if not isinstance(arm, sim.ABResult):
        return dict.fromkeys(MEASURES) | {
            "ctr": None if arm is None else float(arm),
            "status": status,
        }
    values = arm.ctr, status, arm.low, arm.high, arm.sampled_ctr, arm.clicks, arm.events
    return dict(zip(MEASURES, values, strict=True))
