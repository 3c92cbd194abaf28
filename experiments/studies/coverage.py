"""How often offline intervals cover a policy's true value.

python -m experiments.studies.coverage
"""

import argparse
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import dualjax
from dualjax import sim
from dualjax.evaluation.lists import ASSUMPTIONS
from dualjax.sim import draws, users
from dualjax.sim.policies import Actor, as_actor
from dualjax.sim.world import Hidden, click_probability

STUDIED_LOGGERS = ("uniform", "released_epsilon", "epsilon", "popularity")


def true_value(world: sim.World, logger: str, policy: dualjax.Policy, n_users: int) -> float:
    """The policy's click probability, by the hidden tastes, over the logger's events."""
    actors = as_actor(logger, world.n_items), as_actor(policy, world.n_items)
    key, hidden = draws.stream(0, "truth"), jax.device_put(world.hidden)
    lanes, total = users.start(hidden, users.lane_count(world.n_items), actors[0]), np.zeros(2)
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
    """The groups of `mips` and `offcem` are arbitrary, so they do not explain the rewards."""
    seeds, groups = range(1, n_logs + 1), np.arange(world.n_items) // 2
    logs = (sim.simulate(world, logger, n_users, seed=s, distributions=True) for s in seeds)
    return tally(logs, policy, truth, groups=groups)


def list_coverage(n_logs: int, n_pages: int) -> dict[str, Any]:
    """One list, on uniformly random pages whose clicks are a relevance times a slot's rate."""
    relevance, seen = np.linspace(0.5, 0.05, 6), np.array([1, 0.6, 0.3])
    page, slot = np.divmod(np.arange(n_pages * 3), 3)

    def log(seed: int) -> dualjax.Log:
        random = np.random.default_rng(seed)
        item = random.random((n_pages, 6)).argsort()[:, :3].ravel()
        click = random.random(len(item)) < relevance[item] * seen[slot]
        columns = {"request_id": page, "position": slot, "item_id": item, "click": click}
        return dualjax.read_log(pd.DataFrame(columns).assign(propensity=1 / 6))

    logs = map(log, range(n_logs))
    return tally(logs, np.eye(6)[slot], relevance[:3] @ seen / 3, estimators=[*ASSUMPTIONS])


def tally(logs: Iterable[dualjax.Log], policy: Any, truth: float, **options: Any) -> dict[str, Any]:
    """By each estimator's name, the share of intervals that hold the truth; and under `_error`,
    its mean squared error over that of `dr`."""
    with warnings.catch_warnings(action="ignore", category=dualjax.DualjaxWarning):
        results = [dualjax.evaluate(log, policy, **options) for log in logs]
    row: dict[str, Any] = {"truth": truth}
    row["logged"] = np.mean([result.logging.value for result in results])
    row["unsupported"] = np.mean([result.diagnostics.unsupported_mass for result in results])
    row["findings"] = sum(bool(result.findings) for result in results)
    verdicts = Counter(result.verdict for result in results)
    row |= {verdict: verdicts[verdict] for verdict in ("better", "cannot tell", "worse")}
    error_of_dr = np.mean([(result.estimates["dr"].value - truth) ** 2 for result in results])
    for name in results[0].estimates:
        value, low, high = np.array([result.estimates[name] for result in results]).T
        row[name] = np.mean((low <= truth) & (truth <= high))
        row[f"{name}_error"] = np.nanmean((value - truth) ** 2) / error_of_dr
    return row | {"dr_width": np.median([np.ptp(result.estimates["dr"]) for result in results])}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=200, help="for each logging policy")
    parser.add_argument("--users", type=int, default=500, help="in each log")
    parser.add_argument("--pages", type=int, default=6000, help="in each log of lists")
    parser.add_argument("--truth_users", type=int, default=400_000)
    parser.add_argument("--loggers", nargs="+", default=STUDIED_LOGGERS, choices=STUDIED_LOGGERS)
    flags = parser.parse_args(argv)
    world = sim.World(n_items=10)
    policy = dualjax.fit(sim.simulate(world, "uniform", 5000, seed=0), "pessimistic_ridge")
    rows = {}
    for logger in flags.loggers:
        truth = true_value(world, logger, policy, flags.truth_users)
        rows[logger] = coverage(world, logger, policy, truth, flags.logs, flags.users)
    rows["lists"] = list_coverage(flags.logs, flags.pages)
    print("Verdicts, the share of 95% intervals that cover the truth, and errors relative to dr's:")
    print(pd.DataFrame(rows).to_string(na_rep="", float_format="{:.4g}".format))


if __name__ == "__main__":
    main()
