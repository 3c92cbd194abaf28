"""How often offline intervals cover a policy's true value.

python -m experiments.studies.coverage
"""

import argparse
import warnings
from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import dualjax
from dualjax import sim
from dualjax.sim import draws, users
from dualjax.sim.policies import Actor, as_actor
from dualjax.sim.world import Hidden, click_probability

COVERED = ("ips", "snips", "dr", "dm")
STUDIED_LOGGERS = ("uniform", "released_epsilon", "epsilon", "popularity")


def true_value(world: sim.World, logger: str, policy: dualjax.Policy, n_users: int) -> float:
    """The policy's click probability, by the hidden tastes, over the logger's events."""
    actors = as_actor(logger, world.n_items), as_actor(policy, world.n_items)
    key, hidden = draws.stream(0, "truth"), jax.device_put(world.hidden)
    lanes, total = users.start(hidden, users.lane_count(world.n_items)), np.zeros(2)
    while np.asarray(lanes.user).min() < n_users:
        lanes, sums = _advance(key, hidden, *actors, lanes, n_users)
        total += np.asarray(sums, float).sum(0)
    return float(total[0] / total[1])


@jax.jit
def _advance(
    key: jax.Array, world: Hidden, logger: Actor, target: Actor, lanes: users.Lanes, n_users: int
) -> tuple[users.Lanes, jax.Array]:
    def step(lanes: users.Lanes, _: None) -> tuple[users.Lanes, jax.Array]:
        # The lanes that a step returns still hold the counts and tastes that it showed items to.
        lanes, events = users.step(key, world, logger, lanes, False)
        item = target.choose(lanes.counts, lanes.taste.T, world)
        affinity = (world.bandit[item] * lanes.taste.T).sum(1) + world.bandit_bias[item]
        shown = events.length * (events.user < n_users)
        return lanes, jnp.stack([(shown * click_probability(affinity)).sum(), shown.sum()])

    return jax.lax.scan(step, lanes, length=256)


def coverage(
    world: sim.World, logger: str, policy: dualjax.Policy, truth: float, n_logs: int, n_users: int
) -> dict[str, Any]:
    results = []
    for seed in range(1, n_logs + 1):
        log = sim.simulate(world, logger, n_users, seed=seed)
        with warnings.catch_warnings(action="ignore", category=dualjax.DualjaxWarning):
            results.append(dualjax.evaluate(log, policy, estimators=()))
    row: dict[str, Any] = {"logger": logger, "truth": truth}
    row["logged"] = np.mean([result.logging.value for result in results])
    row["unsupported"] = np.mean([result.diagnostics.unsupported_mass for result in results])
    row["findings"] = sum(bool(result.findings) for result in results)
    for name in COVERED:
        value, low, high = np.array([result.estimates[name] for result in results]).T
        row[name] = np.mean((low <= truth) & (truth <= high))
        row[f"{name}_bias"] = np.nanmean(value) / truth - 1
    verdicts = Counter(result.verdict for result in results)
    return row | {verdict: verdicts[verdict] for verdict in ("better", "cannot tell", "worse")}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=200, help="for each logging policy")
    parser.add_argument("--users", type=int, default=500, help="in each log")
    parser.add_argument("--truth_users", type=int, default=400_000)
    parser.add_argument("--loggers", nargs="+", default=STUDIED_LOGGERS, choices=STUDIED_LOGGERS)
    flags = parser.parse_args(argv)
    world = sim.World(n_items=10)
    policy = dualjax.fit(sim.simulate(world, "uniform", 5000, seed=0), "pessimistic_ridge")
    rows = []
    for logger in flags.loggers:
        truth = true_value(world, logger, policy, flags.truth_users)
        rows.append(coverage(world, logger, policy, truth, flags.logs, flags.users))
    print("Share of 95% intervals that cover the truth, relative bias, and verdicts:")
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.4g}".format))


if __name__ == "__main__":
    main()
