"""The CTR lost by tuning offline instead of by A/B test.

python -m experiments.studies.offline_tuning
"""

import argparse
import warnings
from typing import Any

import numpy as np
import pandas as pd

import dualjax
from dualjax import sim
from dualjax.sim.policies import LOGGERS


def compare(world: sim.World, logger: str, n_users: int, seed: int) -> dict[str, Any]:
    """Both ways choose among the same policies, which a second A/B test then measures."""
    log = sim.simulate(world, logger, n_users, seed=seed)
    with warnings.catch_warnings(action="ignore", category=dualjax.DualjaxWarning):
        tuning = dualjax.tune(log, seed=seed)
    others = [dualjax.fit(log, c.method, seed=seed, **c.settings) for c in tuning.candidates[1:]]
    policies = [tuning.policy, *others]
    choosing = sim.ab_test(world, policies, 10_000, seed=2 * seed)
    online = int(np.argmax([arm.sampled_ctr for arm in choosing.values()]))
    final = sim.ab_test(world, [*policies, logger], 10_000, seed=2 * seed + 1)
    *ctr, logged = (arm.ctr for arm in final.values())
    return {
        "logger": logger,
        "logging": logged,
        "mean_candidate": np.mean(ctr),
        "offline": ctr[0],
        "ab_test": ctr[online],
        "best": max(ctr),
        "lost": 1 - ctr[0] / ctr[online],
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--users", type=int, default=3000, help="in each log")
    parser.add_argument("--items", type=int, default=10)
    parser.add_argument("--loggers", nargs="+", default=list(LOGGERS), choices=LOGGERS)
    flags = parser.parse_args(argv)
    world = sim.World(n_items=flags.items)
    runs = pd.DataFrame(
        compare(world, logger, flags.users, seed)
        for logger in flags.loggers
        for seed in range(flags.seeds)
    ).groupby("logger", sort=False)
    table = runs.mean().assign(least_lost=runs.lost.min(), most_lost=runs.lost.max())
    print(f"CTR, and the share of the A/B test's choice that is lost, over {flags.seeds} seeds:")
    print(table.to_string(float_format="{:.2%}".format))


if __name__ == "__main__":
    main()
