"""The figures of docs/items.md, docs/lists.md and docs/loop.md that no flagfile gives.

python -m experiments.studies.shops new_items growth coverage pages slots updates
"""

import argparse
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import dualjax
from dualjax import sim
from dualjax.sim.data_sets import TASKS
from dualjax.sim.environment import Simulator
from experiments.studies.pair_peers import pair_boosted

Rows = Iterator[dict[str, Any]]
SHOP_SEEDS = (101, 102, 103)  # nothing was developed on these


def new_items() -> Rows:
    """CTR when only the items that were never shown are candidates."""
    for seed in SHOP_SEEDS:
        shop = sim.Shop(seed=seed)
        policy = dualjax.fit(shop.simulate("retrieval", 150_000))
        arms: dict[str, Any] = {"auto": policy, "retrieval score": "top", "random": "uniform"}
        yield {"shop": seed} | shop.ab_test(arms, items="new")


def growth() -> Rows:
    """Reading and fitting 150,000 requests."""
    for n_items in (2000, 20_000):
        log, items, candidates = sim.Shop(n_items, SHOP_SEEDS[0]).tables("retrieval", 150_000)
        started = time.process_time()
        dualjax.fit(dualjax.read_log(log, items=items, candidates=candidates))
        seconds = time.process_time() - started
        tracemalloc.start()
        dualjax.fit(dualjax.read_log(log, items=items, candidates=candidates))
        yield {"items": n_items, "seconds": seconds, "MB": tracemalloc.get_traced_memory()[1] / 1e6}
        tracemalloc.stop()


def coverage() -> Rows:
    """Of the true value, over 200 logs of 10,000 requests."""
    shop = sim.Shop(300, SHOP_SEEDS[0])
    policy = dualjax.fit(shop.simulate("retrieval", 30_000))
    truth = shop.ab_test({0: policy}, 200_000, items="old")[0]
    logs = (shop.simulate("retrieval", 10_000, seed=seed) for seed in range(1, 201))
    results = [dualjax.evaluate(log, policy, estimators=()) for log in logs]
    for name in ("ips", "snips", "dr"):
        covered = [r.estimates[name].low <= truth <= r.estimates[name].high for r in results]
        yield {"estimator": name, "covered": np.mean(covered)}
    yield {
        "estimator": "logs with a finding",
        "covered": np.mean([bool(r.findings) for r in results]),
    }


def pages() -> Rows:
    """CTR of a slot, from 30,000 pages of 5 under a logger that puts its favourites on top."""
    for clicks in ("position", "cascade"):
        for seed in SHOP_SEEDS:
            shop = sim.Shop(seed=seed, n_slots=5, clicks=clicks)
            events, items, candidates = shop.tables("retrieval", 30_000)
            log, blind = (
                dualjax.read_log(events, items=items, candidates=candidates, ignore=ignored)
                for ignored in ([], ["position"])
            )
            arms = {"auto": dualjax.fit(log), "no positions": dualjax.fit(blind)}
            values = shop.ab_test(arms | {"boosted": pair_boosted(log, 0)}, 5000)
            yield {"clicks": clicks, "shop": seed} | values


def slots() -> Rows:
    """Seconds for 5,000 pages."""
    for n_slots in (1, 5, 10, 20):
        shop = sim.Shop(seed=SHOP_SEEDS[0], n_slots=n_slots)
        log, other = (shop.simulate("retrieval", 5000, seed=seed) for seed in range(2))
        times = [time.process_time()]
        policy = dualjax.fit(log)
        times.append(time.process_time())
        dualjax.evaluate(other, policy)
        times.append(time.process_time())
        yield {"slots": n_slots} | dict(zip(("fit", "evaluate"), np.diff(times), strict=True))


def updates(data_dir: str | None = None) -> Rows:
    """A fit to a seventh of a log and six updates, as a share of the value of one fit to it all."""
    places: dict[str, tuple[Any, str, int]] = {
        f"simulator, {n} items": (Simulator(sim.World(n)), "popularity", 7000) for n in (10, 50)
    }
    places["shop"] = sim.Shop(seed=SHOP_SEEDS[0]), "retrieval", 150_000
    for task in TASKS if data_dir else ():
        people = sim.Observed.read(task, data_dir or "")
        places[task] = people, "uniform", people.n_events or 0
    for name, (place, logger, size) in places.items():
        seeds = range(3 if name in TASKS else 5)
        weeks = [_week(place, place.simulate(logger, size, seed=seed)) for seed in seeds]
        yield {"where": name} | dict(pd.DataFrame(weeks).mean())


def _week(place: Any, log: dualjax.Log) -> dict[str, float]:
    day = np.arange(len(log)) * 7 // len(log) if log.views is None else log.folds(7)
    policy = first = dualjax.fit(log.select(day == 0))
    seconds, sizes = [], []
    with tempfile.TemporaryDirectory() as folder:
        for number in range(1, 7):
            started = time.process_time()
            policy.update(log.select(day == number)).save(path := Path(folder, "policy"))
            seconds.append(time.process_time() - started)
            policy = dualjax.load_policy(path)
            sizes.append(path.stat().st_size / 1e6)
    found = place.ab_test(dict(enumerate([first, policy, dualjax.fit(log)])), 10_000, seed=0)
    before, after, whole = (getattr(value, "ctr", value) for value in found.values())
    costs = {"2nd s": seconds[1], "6th s": seconds[5], "1st MB": sizes[0], "6th MB": sizes[5]}
    return {"first day": before / whole, "updated": after / whole} | costs


if __name__ == "__main__":
    studies = {each.__name__: each for each in (new_items, growth, coverage, pages, slots)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=[*studies, "updates"])
    parser.add_argument("--data_dir", help="adds the real data sets to `updates`")
    flags = parser.parse_args()
    studies["updates"] = lambda: updates(flags.data_dir)
    with warnings.catch_warnings(action="ignore", category=dualjax.DualjaxWarning):
        for name in flags.studies:
            print(
                name,
                pd.DataFrame(studies[name]()).round(4).to_string(index=False),
                sep="\n",
                flush=True,
            )
