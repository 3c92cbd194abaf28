"""One request at a time, against scikit-learn's boosted trees on the same rows; and many
requests of a whole catalogue.

python -m experiments.bench.latency
"""

import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

import dualjax
from dualjax import sim
from experiments.studies import raw_columns

N_REQUESTS, N_ROUNDS = 200, 5
# `getrusage` would give the peak of the process that started it.
FIRST_ANSWER = """
import json, sys, dualjax
dualjax.load_policy(sys.argv[1]).recommend(json.loads(sys.argv[2])[0])
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def percentiles(calls: dict[str, Sequence[Callable[[], Any]]]) -> pd.DataFrame:
    """Milliseconds. The contenders take turns, so that a busy moment slows all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for number in range(N_ROUNDS + 1):
        for name, each in calls.items():
            for call in each:
                started = time.perf_counter()
                call()
                times[name] += [1000 * (time.perf_counter() - started)] * bool(number)
    table = pd.DataFrame(times).quantile([0.5, 0.99]).set_axis(["median", "99%"]).T
    return table.assign(times_as_fast=table["median"].iloc[0] / table["median"]).round(2)


def trees(rows: pd.DataFrame, reward: pd.Series) -> Callable[[np.ndarray], Any]:
    """Its default 100 trees. It is given rows that are ready, as an array."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    model = HistGradientBoostingClassifier(early_stopping=False).fit(as_numbers(rows), reward)
    return model.predict_proba


def as_numbers(rows: pd.DataFrame) -> np.ndarray:
    return np.column_stack(
        [pd.factorize(c)[0] if c.dtype.kind == "O" else c for _, c in rows.items()]
    )


def thirty_items() -> pd.DataFrame:
    random, n = np.random.default_rng(0), 20_000
    visitors = pd.DataFrame(random.normal(size=(n, 8))).add_prefix("trait")
    visitors["city"] = random.choice([f"city {j}" for j in range(20)], n)
    item = random.integers(30, size=n)
    click = random.random(n) < 0.2 * (visitors.to_numpy()[np.arange(n), item % 8] > 0)
    policy = dualjax.fit(visitors.assign(item=item, click=click, propensity=1 / 30))
    rows = visitors.assign(item=item)
    peer, table = trees(rows, click), as_numbers(rows)
    records = visitors[:N_REQUESTS].to_dict("records")
    return percentiles(
        {
            "boosted trees": [partial(peer, table[j : j + 30]) for j in range(N_REQUESTS)],
            "recommend": [partial(policy.recommend, record) for record in records],
            "thompson": [partial(policy.explore, record, method="thompson") for record in records],
        }
    )


def fifty_of_many() -> pd.DataFrame:
    shop = sim.Shop(n_items=100_000, new_share=0)
    log, items, candidates = shop.tables("retrieval", 50_000)
    policy = dualjax.fit(dualjax.read_log(log, items=items, candidates=candidates))
    rows = log.merge(items).merge(candidates)
    styles = pd.DataFrame(np.stack(rows.pop("style"))).add_prefix("style")
    click, rows = rows.pop("click"), rows.drop(columns=["request_id", "propensity"]).join(styles)
    peer, table = trees(rows, click), as_numbers(rows)
    full = candidates.groupby("request_id").filter(lambda offered: len(offered) == 50)
    visitors = log.drop(columns=["item_id", "click", "propensity"]).set_index("request_id")
    requests = [
        (visitors.loc[request].to_dict(), offered.drop(columns="request_id").to_dict("records"))
        for request, offered in list(full.groupby("request_id"))[:N_REQUESTS]
    ]
    return of_fifty(policy, requests, peer, table)


def of_fifty(
    policy: dualjax.Policy, requests: list[Any], peer: Callable[..., Any], table: np.ndarray
) -> pd.DataFrame:
    explore = partial(policy.explore, method="thompson")
    return percentiles(
        {
            "boosted trees": [partial(peer, table[j : j + 50]) for j in range(N_REQUESTS)],
            "recommend": [partial(policy.recommend, v, candidates=c) for v, c in requests],
            "thompson": [partial(explore, v, candidates=c) for v, c in requests],
        }
    )


def fifty_stories() -> pd.DataFrame:
    """With a history, titles and dates. The trees get features that were made from those."""
    world = raw_columns.feed(np.random.default_rng(0), raw_columns.N_TESTS + 20_000)
    given = raw_columns.tables(world, slice(-N_REQUESTS, None), False)
    policy = dualjax.fit(raw_columns.logged(world)).with_items(given["items"])
    random = np.random.default_rng(0)
    rows = pd.DataFrame({name: values[:, 0] for name, values in world.pairs.items()})
    peer = trees(rows, random.random(len(rows)) < special.expit(rows["cosine_"] - 2))
    offers = [random.choice(policy.items, 50, replace=False).tolist() for _ in range(N_REQUESTS)]
    requests = list(zip(given["source"].to_dict("records"), offers, strict=True))
    return of_fifty(policy, requests, peer, as_numbers(rows))


def whole_catalogue() -> pd.Series:
    log, items, _ = sim.Shop(n_items=20_000, new_share=0).tables("uniform", 30_000)
    policy, seconds = dualjax.fit(dualjax.read_log(log, items=items)), {}
    thompson = partial(policy.explore, method="thompson")
    for name, call in (("recommend", partial(policy.recommend)), ("thompson", thompson)):
        started = time.process_time()
        call(log[:1000])
        seconds[name] = time.process_time() - started
    return pd.Series(seconds).round(2)


def cold_start() -> pd.DataFrame:
    """A new process loads a shop's policy and answers one request; and the same with all loaded."""
    log, items, _ = sim.Shop().tables("uniform", 20_000)
    visitor = log.dropna()[:1].to_json(orient="records")
    with tempfile.TemporaryDirectory() as folder:
        dualjax.fit(dualjax.read_log(log, items=items)).save(path := f"{folder}/shop.policy")

        def measured(first: str) -> tuple[float, float]:
            started, command = time.perf_counter(), [sys.executable, "-c", first + FIRST_ANSWER]
            peak = subprocess.check_output([*command, path, visitor])
            return time.perf_counter() - started, float(peak) / 1000

        kinds = {"a server": "", "with JAX and the readers": "import dualjax.public"}
        found = {name: min(measured(first) for _ in range(5)) for name, first in kinds.items()}
    return pd.DataFrame(found, ["seconds", "MB"]).T.round(2)


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore", category=dualjax.DualjaxWarning):
        print("30 items, in milliseconds", thirty_items(), sep="\n")
        print("50 candidates of 100,000 items", fifty_of_many(), sep="\n")
        print("50 stories, with a history, text and dates", fifty_stories(), sep="\n")
        print("1,000 visitors and 20,000 items, in CPU seconds")
        print(whole_catalogue().to_string())
        print("the first answer", cold_start(), sep="\n")
