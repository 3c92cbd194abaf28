"""One request at a time, against scikit-learn's boosted trees on the same rows.

python -m experiments.bench.latency
"""

import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import dualjax
from dualjax import sim

N_REQUESTS, N_ROUNDS = 200, 5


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
    explore = partial(policy.explore, method="thompson")
    return percentiles(
        {
            "boosted trees": [partial(peer, table[j : j + 50]) for j in range(N_REQUESTS)],
            "recommend": [partial(policy.recommend, v, candidates=c) for v, c in requests],
            "thompson": [partial(explore, v, candidates=c) for v, c in requests],
        }
    )


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore", category=dualjax.DualjaxWarning):
        print("30 items, in milliseconds", thirty_items(), sep="\n")
        print("50 candidates of 100,000 items", fifty_of_many(), sep="\n")
