"""Running one cell: simulate a log, fit its runs, A/B test them."""

import math
import os
from functools import cache, lru_cache
from typing import Any

import jax

from dualjax import sim
from dualjax.base.errors import InputError
from dualjax.data.log import Log
from dualjax.learners.methods import METHODS
from dualjax.learners.options import OPTION_NAMES, Options
from dualjax.losses import Loss
from dualjax.packing.batch import lengths, to_batch
from dualjax.serving.policy import Policy
from dualjax.workflows.fitting import fit_each
from experiments.runner import family
from experiments.runner.plan import MEASURES, Cell, Run
from experiments.runner.sweep_flags import REFERENCES, Protocol
from experiments.studies import rivals

PROBE_SEED = 2**40
CACHE_BYTES = 2 * 2**30

_world = cache(sim.World)


def run_cell(protocol: Protocol, cell: Cell, runs: list[Run]) -> list[dict[str, Any]]:
    """Each result depends on the protocol, the cell and its own run, and on nothing else."""
    world = _world(cell.n_items, **protocol.world)
    simulator = sim.recogym if protocol.simulator == "recogym" else sim
    learnt = [run for run in runs if run.method not in REFERENCES]
    log = _clicked_log(simulator, world, cell) if learnt else None
    policies = {} if log is None else _fit(protocol, world, cell, log, learnt)
    distinct = {id(policy): policy for policy in policies.values() if policy.status != "failed"}
    test = simulator.ab_test(world, distinct, protocol.test_users, seed=cell.users_seed)
    results = {}
    for run in runs:
        if run.method in REFERENCES:
            name = cell.logging if run.method == "logging" else run.method
            arm = _reference(simulator, world, name, protocol.test_users, cell.users_seed)
            results[run] = _row(arm, "reference")
        elif (policy := policies.get(run)) is None:
            results[run] = _row(None, "no_clicks")
        else:
            loss = policy.loss if math.isfinite(policy.loss or 0) else None
            details = {"loss": loss, "iterations": policy.iterations}
            results[run] = _row(test.get(id(policy)), policy.status) | details
    return [results[run] for run in runs]


def use_compilation_cache(folder: str | None) -> None:
    """Lets workers, and later sweeps, load programs that one of them has compiled."""
    if folder is None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = os.environ.get("JAX_COMPILATION_CACHE_DIR") or os.path.join(home, "dualjax")
    if folder != "none":
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)  # which also locks it


def _clicked_log(simulator: Any, world: sim.World, cell: Cell) -> Log | None:
    """None if the users are so few that nothing can be learnt."""
    try:
        log = simulator.simulate(world, cell.logging, cell.train_users, seed=cell.users_seed)
    except InputError:  # not even a recommendation
        return None
    return log if log.reward.any() else None


def _fit(
    protocol: Protocol, world: sim.World, cell: Cell, log: Log, runs: list[Run]
) -> dict[Run, Policy]:
    structure = {k: v for k, v in protocol.options.items() if k in OPTION_NAMES}
    penalties = {k: v for k, v in protocol.options.items() if k not in OPTION_NAMES}
    policies, by_method = {}, dict[Any, dict[Any, list[Run]]]()
    for run in runs:
        if run.method in rivals.RIVALS:
            policies[run] = rivals.RIVALS[run.method](log, cell.users_seed)
        elif setting := family.setting(run):
            key = tuple(setting._asdict().items())
            by_method.setdefault(family.family, {}).setdefault(key, []).append(run)
        else:
            by_method.setdefault(run.method, {})[tuple(run.hparams.items())] = [run]
    for method, groups in by_method.items():
        members, options, sizes = list(map(dict, groups)), Options(seed=cell.users_seed), None
        if isinstance(recipe := METHODS.get(method, method), Loss):
            members = [hparams | penalties for hparams in members]
            options = Options(seed=cell.users_seed, **structure)
            if not (structure or recipe.reward_model) and cell.n_items <= 256:
                sizes = _shared_sizes(world, cell.logging, cell.train_users)
        fitted = fit_each([log], method, members, options, sizes)[0]
        for group, policy in zip(groups.values(), fitted, strict=True):
            policies |= dict.fromkeys(group, policy)
    return policies


@cache
def _shared_sizes(world: sim.World, logging: str, n_users: int) -> list[int]:
    """Padded sizes that nearly every seed's log fits, so that all seeds share one program.

    They come from a log of their own: sizes taken from the seeds at hand would let one run's
    rounding, which a loss that is not convex amplifies, depend on which others ran.
    """
    probe = sim.simulate(world, logging, int(n_users + 8 * n_users**0.5) + 50, seed=PROBE_SEED)
    return [-(-length // 32) * 32 for length in lengths(to_batch(probe))]


@lru_cache(maxsize=4096)
def _reference(simulator: Any, world: sim.World, name: str, n_users: int, seed: int) -> Any:
    return simulator.ab_test(world, [name], n_users, seed=seed)[name]


def _row(arm: sim.ABResult | None, status: str) -> dict[str, Any]:
    if arm is None:
        return dict.fromkeys(MEASURES) | {"status": status}
    values = arm.ctr, status, arm.low, arm.high, arm.sampled_ctr, arm.clicks, arm.events
    return dict(zip(MEASURES, values, strict=True))
