"""What `update` makes of clean days, of broken ones and of flawed ones, in a shop of six items.

python -m experiments.studies.broken_days
"""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

import dualjax
from dualjax.sim.environment import Simulator
from experiments.loop.agents import Ours
from experiments.loop.arenas import WorldArena

Change = Callable[[pd.DataFrame], pd.DataFrame]
ANGLES = np.arange(6) * np.pi / 3


def visitors(seed: int, n: int) -> pd.DataFrame:
    random = np.random.default_rng([seed, 0])
    age, income = random.integers(18, 80, n), random.lognormal(10.7, 0.4, n).round()
    device = random.choice(["phone", "desktop", "app"], n)
    return pd.DataFrame({"age": age.astype(float), "income": income, "device": device})


def rates(table: pd.DataFrame) -> np.ndarray:
    """[visitors, items]"""
    age, income = (table["age"] - 49) / 18, (np.log(table["income"]) - 10.7) / 0.4
    return special.expit(
        0.8 * (np.outer(age, np.cos(ANGLES)) + np.outer(income, np.sin(ANGLES))) - 2.4
    )


def day(seed: int, n: int, policy: dualjax.Policy | None = None) -> pd.DataFrame:
    """Served at random, or by a policy that explores."""
    table, random = visitors(seed, n), np.random.default_rng([seed, 1])
    item, chance = random.integers(6, size=n), np.full(n, 1 / 6)
    if policy is not None:
        item, chance = (each[:, 0] for each in policy.explore(table, seed=seed))
    click = random.random(n) < rates(table)[np.arange(n), item]
    return table.assign(item=item, propensity=chance, click=1 * click)


def value(policy: dualjax.Policy) -> float:
    table = visitors(999, 5000)
    return float(np.take_along_axis(rates(table), policy.recommend(table), 1).mean())


def _clicks_only(is_kept: Callable[[pd.DataFrame], pd.Series]) -> Change:
    return lambda table: table.assign(click=table["click"] * is_kept(table))


def _every(step: int, **values: float) -> Change:
    return lambda t: t.assign(**{n: t[n].mask(t.index % step == 0, v) for n, v in values.items()})


BROKEN: dict[str, tuple[Change, str]] = {  # and what the refusal says
    "no clicks": (_clicks_only(lambda t: 0), r"reward is 0, where the policy expects 0\.2"),
    "none in the last three quarters": (_clicks_only(lambda t: t.index < len(t) / 4), "expects"),
    "none in the first third": (_clicks_only(lambda t: t.index > len(t) / 3), "of its length"),
    "none for one item": (_clicks_only(lambda t: t["item"] != 2), "for item = 2"),
    "none in the app": (_clicks_only(lambda t: t["device"] != "app"), "for device = app"),
    "only the clicks": (lambda t: t[t["click"] > 0], "reward is 1, where"),
    "income in cents": (lambda t: t.assign(income=100 * t["income"]), "'income' was mostly"),
    "income in thousands": (lambda t: t.assign(income=t["income"] / 1000), "'income' was mostly"),
    "the year of birth": (lambda t: t.assign(age=2026 - t["age"]), "'age' was mostly"),
    "no ages": (lambda t: t.assign(age=np.nan), "'age' .* it is empty"),
}
HARMLESS: dict[str, Change] = {
    "-999 in 1% of ages": _every(100, age=-999),
    "-999 in 1% of incomes": _every(100, income=-999),
    "one age of 1.7e9": _every(10**6, age=1.7e9),
    "a third of the clicks lost": _clicks_only(lambda t: t.index % 3 > 0),
}


def refusals(policy: dualjax.Policy, logs: Iterable[Callable[[dualjax.Policy], Any]]) -> int:
    """Each log is served by the policy that has learnt from those before it."""
    n_refused = 0
    for served in logs:
        try:
            policy = policy.update(served(policy))
        except dualjax.InputError:
            n_refused += 1
    return n_refused


def _drifting(arena: WorldArena, agent: Ours, seed: int, policy: dualjax.Policy) -> dualjax.Log:
    """A round of `--flagfile=drift`."""
    agent.policy = policy
    arena.drift(0.2, 10, np.random.default_rng(seed))
    return arena.serve(agent, seed, seed).log


def main() -> None:
    warnings.simplefilter("ignore", dualjax.DualjaxWarning)
    n_refused, shares = {"clean": 0, "drifting": 0}, []
    arena = WorldArena(Simulator(dualjax.sim.World(10)), "uniform", 1000, 2)
    agent = Ours("", "epsilon", 0.2, 0, 0)
    for seed in range(0, 1000, 100):
        policy = dualjax.fit(day(seed, 6000))
        table = day(seed + 50, 4000, policy)
        clean = value(policy.update(table))
        shares.append({n: value(policy.update(f(table))) / clean for n, f in HARMLESS.items()})
        sizes = enumerate([30, 300, 3000, 10_000] * 5, seed + 1)
        n_refused["clean"] += refusals(policy, (partial(day, *each) for each in sizes))
        rounds = (partial(_drifting, arena, agent, seed + j) for j in range(1, 21))
        n_refused["drifting"] += refusals(dualjax.fit(arena.start(seed)), rounds)
    print("refused, of 200 days:", n_refused)
    print(pd.DataFrame(shares).agg(["mean", "min"]).T)


if __name__ == "__main__":
    main()
