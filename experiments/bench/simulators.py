"""Our simulator against RecoGym, at 100 items."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import dualjax
from dualjax import sim
from experiments.bench.measure import on_one_core, peak_gb, timed

STEPPED_WORLD = sim.World(100)


def simulator() -> Iterator[str]:
    on_one_core()

    def log(simulator: Any, n_users: int) -> int:
        return len(simulator.simulate(STEPPED_WORLD, "popularity", n_users))

    def test(simulator: Any, n_users: int) -> int:
        return simulator.ab_test(STEPPED_WORLD, [policy], n_users)[0].events

    yield f"logging: {_rates(log, 5000)}"  # first, as the policy's log would compile its program
    policy = dualjax.fit(sim.simulate(STEPPED_WORLD, "uniform", 300), "log_cb")
    yield f"A/B test of one policy: {_rates(test, 10_000)}"
    yield f"peak memory: {peak_gb():.2f} GB"


def _rates(work: Callable[[Any, int], int], n_users: int) -> str:
    """`work` runs so many users in a simulator, and counts their recommendations."""
    cold = timed(partial(work, sim, n_users))[0]
    seconds, events = timed(partial(work, sim, n_users), 3)
    work(sim.recogym, 5)  # numba compiles too
    their_seconds, their_events = timed(partial(work, sim.recogym, 300))
    ours, theirs = events / seconds, their_events / their_seconds
    return (
        f"{ours:,.0f} recommendations a second; RecoGym {theirs:,.0f}; "
        f"{ours / theirs:.0f} times as many; compilation {cold - seconds:.1f} s"
    )
