"""Late outcomes: intervals on logs that are cut at any time, daily updates, and the audit.

python -m experiments.studies.late_outcomes [--only=coverage,updates,audit]
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from absl import flags

import dualjax
from dualjax import sim
from dualjax.base.errors import check_choice
from dualjax.checks.late_outcomes import ripe_rows
from dualjax.data.times import DAY
from experiments.runner import flagfiles, sweep_flags

N_LOGS, N_UPDATES = 200, 14


def read(feed: sim.Feed, start: float, stop: float, seed: int, **options: Any) -> dualjax.Log:
    shown, clicks, purchases = feed.tables(start, stop, seed=seed)
    return dualjax.read_log(shown, outcomes={"click": clicks, "purchase": purchases}, **options)


def coverage() -> Iterator[str]:
    """Of `dr`, for a policy that was learnt from another log. Logs end after 1 to 3 days."""
    feed, rows = sim.Feed(), []
    policy = dualjax.fit(read(feed, 0, 3, N_LOGS))
    ours, logger = feed.truth(policy, 400_000), feed.truth(None, 400_000)
    for seed, stop in enumerate(np.random.default_rng(0).uniform(1, 3, N_LOGS)):
        try:
            result = dualjax.evaluate(log := read(feed, 0, stop, seed), policy, estimators=())
        except dualjax.InputError:
            continue
        naive = read(feed, 0, stop, seed, until="2030-01-01")
        found = {
            "the policy's clicks": (result.estimates["dr"], ours["click"]),
            "the logger's clicks": (result.logging, logger["click"]),
            "the gain in clicks": (result.differences["dr"], ours["click"] - logger["click"]),
        }
        row = {name: low <= truth <= high for name, ((_, low, high), truth) in found.items()}
        row["all three outcomes together"] = all(
            part.difference.low <= ours[part.name] - logger[part.name] <= part.difference.high
            for part in result.outcomes
        )
        for name, each in (("", log), (", without waiting", naive)):
            row |= {f"share of {n} seen{name}": each.outcomes[n].mean() / logger[n] for n in logger}
        rows.append(row | {"share of events kept": len(log) / len(naive)})
    yield f"{len(rows)} of {N_LOGS} logs were long enough"
    yield pd.DataFrame(rows).mean().to_string(float_format="{:.1%}".format)


def updates() -> Iterator[str]:
    """Two days' fit and daily updates, against one fit to the same events when all are ripe."""
    for seed in range(3):
        feed, last = sim.Feed(seed=seed), 2 + N_UPDATES
        first, (shown, _, _) = dualjax.fit(read(feed, 0, 2, seed)), feed.tables(0, last, seed=seed)
        outcomes = dict(
            zip(("click", "purchase"), feed.tables(0, last + 7, seed=seed)[1:], strict=True)
        )
        ripe = dualjax.read_log(shown, outcomes=outcomes, until="2030-01-01")
        best = feed.truth(dualjax.fit(ripe))["click"]
        yield f"feed {seed}: the first fit has {feed.truth(first)['click'] / best:.1%} of one fit"
        for name, n_days in (("two days' files", 2), ("all files", last)):
            policy = first
            for day in range(3, last + 1):
                policy = policy.update(log := read(feed, max(day - n_days, 0), day, seed))
            seen = policy.training_hashes
            assert seen is not None and log.time is not None
            yield (
                f"  {name}: {feed.truth(policy)['click'] / best:.1%}; learnt from "
                f"{seen.n_events + seen.n_earlier:,} of {np.sum(shown['time'] <= log.time.max()):,}"
                " ripe events"
            )


def joined_elsewhere(seed: int, per_day: int, n_days: float, mean_delay: float) -> pd.DataFrame:
    """A click rate of 5% that swings by 40% in a day, and by 10% from day to day and among hours.

    It starts at any hour. The clicks that come after its end are missing.
    """
    random = np.random.default_rng([seed, per_day])
    day = np.sort(random.uniform(0, n_days, int(per_day * n_days))) + random.random()
    rate = 0.05 * (1 + 0.4 * np.sin(2 * np.pi * day))
    for period in (day.astype(int), (24 * day).astype(int)):
        rate *= random.lognormal(0, 0.1, period.max() + 1)[period]
    has_come = day + random.exponential(mean_delay / 24, len(day)) <= day[-1]
    click = (random.random(len(day)) < rate) & has_come
    item, time = random.integers(4, size=len(day)), (1.74e9 + DAY * day).astype(int)
    return pd.DataFrame({"item": item, "click": click, "propensity": 0.25, "time": time})


def audit() -> Iterator[str]:
    """How often it reports an unripe tail, without delays and with a mean delay of 6 hours."""
    for per_day, n_days in ((5000, 1), (5000, 3), (5000, 14), (50_000, 1), (50_000, 3)):
        alarms = [
            np.mean([_is_late(joined_elsewhere(s, per_day, n_days, hours)) for s in range(n)])
            for hours, n in ((0, N_LOGS), (6, N_LOGS // 4))
        ]
        yield f"{n_days} days of {per_day:,}: {alarms[0]:.1%} without delays, {alarms[1]:.0%} with"


def _is_late(table: pd.DataFrame) -> bool:
    log = dualjax.Log.from_arrays(np.zeros((len(table), 0)), table["item"], table["click"])
    return ripe_rows(replace(log, time=table["time"].to_numpy()))[0] is not None


def main(argv: Sequence[str]) -> None:
    parts, values = {"coverage": coverage, "updates": updates, "audit": audit}, flags.FlagValues()
    sweep_flags.add_flag(values, "only", [str], ",".join(parts), "which to run")
    warnings.simplefilter("ignore", dualjax.DualjaxWarning)
    for name in flagfiles.parse(values, argv, __doc__).only:
        check_choice("--only", name, parts)
        print(name, *parts[name](), sep="\n", flush=True)


if __name__ == "__main__":
    flagfiles.run(main)
