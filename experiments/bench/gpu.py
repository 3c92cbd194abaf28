"""Compares a GPU's results with the CPU's, and prints the times of both.

python -m experiments.bench.gpu [--only=views,grid]
"""

import multiprocessing
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import flags
from jax.flatten_util import ravel_pytree

import dualjax
from dualjax import Log, sim
from dualjax.base.backend import on_cpu
from dualjax.base.devices import describe
from dualjax.base.errors import InputError, check_choice
from experiments.bench.kernels import KERNELS, Kernel, made_up, shop
from experiments.bench.measure import timed
from experiments.runner import cards, flagfiles, sweep_flags

WORLD = sim.World(100)
ROW = "{:<22}{:>12}{:>12}{:>12}{:>12}{:>9}  {}"


class Check(NamedTuple):
    log: Callable[[], Log]
    prepare: Callable[..., Callable[[], Any]]  # from the log to the work that is timed
    read: Callable[[Any], Sequence[Any]]  # from that work's result to the arrays to compare
    tolerance: float  # as a share of an array's largest number


class Outcome(NamedTuple):
    arrays: list[np.ndarray]
    seconds: float
    first_seconds: float  # with compilation


def checks(share: float) -> dict[str, Check]:
    """At this share of their full sizes."""

    def sized(full: int) -> int:
        return max(2, round(share * full))

    def calling(function: Callable[..., Any], *given: Any, **settings: Any) -> Any:
        return lambda log: partial(function, log, *given, **settings)

    alphas, users = np.linspace(0.5, 0.99, sized(1000)), sized(5000)
    return {
        name: Check(partial(kernel.log, sized(60_000)), partial(_gradient, kernel), _flat, 1e-3)
        for name, kernel in KERNELS.items()
    } | {
        "minibatches": Check(
            partial(made_up, sized(60_000), 300, 0.1),
            calling(dualjax.fit, "log_dual_bandit", negatives=64, epochs=2, holdout=0),
            lambda policy: [policy.loss],
            1e-2,
        ),
        "grid": Check(
            partial(made_up, sized(20_000), 10),
            calling(dualjax.fit_grid, "log_dual_bandit", alpha=alphas, l2=0.1),
            lambda grid: list(grid.loss),
            1e-3,
        ),
        # Rounding may tip one of auto's choices, so it is judged by its true CTR.
        "auto": Check(
            partial(sim.simulate, WORLD, "popularity", users),
            calling(dualjax.fit),
            lambda policy: [sim.ab_test(WORLD, [policy], users)[0].ctr],
            3e-2,
        ),
        "auto_pairs": Check(
            partial(shop, sized(250_000)),  # enough rows for Newton's passes to leave the host
            calling(dualjax.fit),
            lambda policy: [sim.Shop(n_items=100).ab_test({0: policy}, users)[0]],
            3e-2,
        ),
    }


def main(argv: Sequence[str]) -> None:
    values, names = flags.FlagValues(), list(checks(1))
    sweep_flags.add_flag(values, "only", [str], ",".join(names), "which to run")
    sweep_flags.add_flag(values, "size", float, 1.0, "as a share of the full size")
    sweep_flags.add_flag(values, "stand_in", bool, False, "let the CPU play the GPU's part")
    for name in flagfiles.parse(values, argv, __doc__).only:
        check_choice("--only", name, names)
    if not 0.001 <= values.size <= 1:
        raise InputError(f"--size must be from 0.001 to 1, not {values.size}")
    if on_cpu() and not values.stand_in:
        raise InputError(
            "JAX finds no GPU here, so nothing was checked; "
            "check the driver, and pip install -e '.[cuda]' in this environment"
        )
    print(f"{describe()} against the CPU; jax {jax.__version__}; times in seconds")
    print(ROW.format("check", "card", "first call", "CPU", "difference", "limit", ""), flush=True)
    # A process of its own packs and computes as a machine without a GPU does.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), cards.insist_on, ("cpu",)
    ) as cpu:
        failed = []
        for name in values.only:
            expected = cpu.submit(_reference, name, values.size).result()
            for label, check in _variants(name, checks(values.size)[name]).items():
                failed += [] if _agrees(label, check, expected) else [label]
    if failed:
        sys.exit(f"error: {describe()} and the CPU disagree on: {', '.join(failed)}")
    print("all agree")


def _variants(name: str, check: Check) -> dict[str, Check]:
    """With several cards, a kernel also runs with its rows split among them."""
    if name not in KERNELS or (n_devices := jax.local_device_count()) == 1:
        return {name: check}
    split = check._replace(prepare=partial(check.prepare, n_devices=n_devices))
    return {name: check, f"{name}, split in {n_devices}": split}


def _agrees(label: str, check: Check, expected: Outcome) -> bool:
    found = _run(check)
    pairs = zip(found.arrays, expected.arrays, strict=True)
    difference = np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs])
    agrees = bool(difference <= check.tolerance)  # NaN does not
    times = (f"{time:.4f}" for time in (found.seconds, found.first_seconds, expected.seconds))
    verdict = f"{difference:.1e}", f"{check.tolerance:.0e}", "ok" if agrees else "MISMATCH"
    print(ROW.format(label, *times, *verdict), flush=True)
    return agrees


def _reference(name: str, share: float) -> Outcome:
    return _run(checks(share)[name])


def _run(check: Check) -> Outcome:
    with jax.default_device(jax.devices("cpu")[0]):  # so that both sides have the same log
        log = check.log()
    work = check.prepare(log)
    first, (seconds, result) = timed(work)[0], timed(work)
    with warnings.catch_warnings(action="ignore"):  # an A/B test meets levels that no log had
        return Outcome([np.asarray(array, float) for array in check.read(result)], seconds, first)


def _gradient(kernel: Kernel, log: Log, n_devices: int = 1) -> Callable[[], Any]:
    return partial(jax.jit(jax.value_and_grad(kernel.loss)), *kernel.problem(log, n_devices))


def _flat(result: Any) -> list[Any]:
    value, gradient = jax.device_get(result)
    return [value, ravel_pytree(gradient)[0]]


if __name__ == "__main__":
    flagfiles.run(main)
