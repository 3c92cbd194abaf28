"""Logs as they really come, each with a policy that gains nothing, or whose value is known.

Every case is a function of a random generator. The sizes, the names of the columns and the numbers
of items vary from draw to draw, so that no check can lean on them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import special

import dualjax


class Case(NamedTuple):
    log: Any
    policy: Any
    truth: float | None = None  # the policy's value, where the intervals should hold it
    options: dict[str, Any] | None = None  # of `evaluate`


def shop(random: Generator, n: int, rate: np.ndarray, logger: np.ndarray | None = None) -> Any:
    """Clicks at each item's rate, and two features that tell nothing."""
    logger = np.full(len(rate), 1 / len(rate)) if logger is None else logger
    item = random.choice(len(rate), n, p=logger)
    columns = {"item": item, "click": 1 * (random.random(n) < rate[item])}
    features = {"age": random.normal(40, 10, n), "device": random.choice(["app", "web"], n)}
    return pd.DataFrame(columns | {"propensity": logger[item]} | features)


def level(random: Generator, rate: float = 0.1) -> np.ndarray:
    """The rates of 3, 5 or 10 equal items."""
    return np.full(random.choice([3, 5, 10]), rate)


def first(rate: np.ndarray) -> np.ndarray:
    return np.eye(len(rate))[0]


def learn(log: Any) -> dualjax.Policy:
    return dualjax.fit(log, "pessimistic_ridge", ridge=1.0, pessimism=0.0)


def size(random: Generator) -> int:
    return int(random.choice([2000, 5000, 10_000]))


def scaled_propensities(random: Generator) -> Case:
    """The policy is worse, and puts a little mass on an item that is never shown."""
    rate = np.array([0.09, 0.11, 0.1, 0.1])
    log = shop(random, size(random), rate, np.array([0.4, 0.4, 0.2, 0]))
    log["propensity"] *= random.choice([0.1, 0.5, 0.8])
    return Case(dualjax.read_log(log, n_items=4), [0.6, 0.2, 0.19, 0.01])


def _with_outcome(random: Generator, rate: np.ndarray, name: str, kind: int) -> pd.DataFrame:
    log = shop(random, 4000, rate)
    click, amount = log.click, (1 + 10 * log.item) * random.lognormal(0, 0.3, len(log))
    log[name] = [
        click * amount,
        amount.where(click > 0),
        click * amount * (random.random(len(log)) < 0.3),
        click * amount * 10 + random.exponential(2, len(log)),
        np.where(click > 0, "page" + (log.item % 3).astype(str), "none"),
    ][kind]
    return log


def later_outcome(random: Generator) -> Case:
    rate, name = level(random), random.choice(["dwell_time", "revenue", "q7"])
    kind = int(random.integers(5))
    policy = learn(_with_outcome(random, rate, name, kind))
    return Case(_with_outcome(random, rate, name, kind), policy, rate[0])


def outcome_asked_for(random: Generator) -> Case:
    """The policy was made to read it."""
    rate, kind = level(random), int(random.integers(5))
    trained = dualjax.read_log(_with_outcome(random, rate, "q7", kind), features=["age", "q7"])
    return Case(_with_outcome(random, rate, "q7", kind), learn(trained))


def item_columns(random: Generator) -> Case:
    rate = level(random)
    price, noise = random.uniform(5, 50, len(rate)), random.choice([0, 0.05, 0.5])

    def joined() -> pd.DataFrame:
        log = shop(random, size(random), rate)
        paid = price[log.item] * random.lognormal(0, noise, len(log))
        return log.assign(price=paid, brand="b" + (log.item % 2).astype(str))

    return Case(joined(), learn(joined()))


def shared_rows(random: Generator) -> Case:
    """The test log is the training log less a row, with new rows, or half of it with new rows."""
    rate = np.full(10, 0.1)
    old, new = shop(random, 3000, rate), shop(random, 1000, rate)
    old, new = (log.drop(columns=["age"] * (random.random() < 0.5)) for log in (old, new))
    new = new.reindex(columns=old.columns, fill_value=40.0)
    parts = [[old[1:]], [old, new], [old[1500:], new]][kind := random.integers(3)]
    log = pd.concat(parts)
    is_shuffled = random.random() < 0.5 and (kind < 2 or "age" in old)
    return Case(log.sample(frac=1, random_state=random) if is_shuffled else log, learn(old))


def kilograms(random: Generator) -> Case:
    rate = level(random)
    log = shop(random, size(random), rate)
    parcel = random.uniform(1, 30, len(rate))[log.item] if random.random() < 0.3 else 15
    kilos = parcel * random.lognormal(0, 0.3, len(log))
    log["weight"] = np.ceil(kilos) if random.random() < 0.5 else kilos
    return Case(log.drop(columns=["age"] * (random.random() < 0.5)), first(rate), rate[0])


def sampled_misses(random: Generator) -> Case:
    rate, one_in = level(random, 0.01), random.choice([20, 100])
    log = shop(random, 100_000, rate)
    log = log[(log.click > 0) | (random.random(len(log)) < 1 / one_in)]
    name = random.choice(["sample_weight", "weight"])
    return Case(log.assign(**{name: np.where(log.click, 1, one_in)}), first(rate), rate[0])


def visits(random: Generator, n_events: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """Each visitor has their own rate for each of four items, of mean 0.1."""
    who = random.permutation(np.repeat(np.arange(len(n_events)), n_events))
    log, taste = shop(random, len(who), np.zeros(4)), random.beta(1, 9, (len(n_events), 4))
    return log.assign(click=1 * (random.random(len(who)) < taste[who, log.item])), who


def unnamed_visitors(random: Generator) -> Case:
    log, who = visits(random, np.full(100, 100))
    name = random.choice(["customer_id", "shopper", "acct"])
    log[name] = who + 5000 if random.random() < 0.5 else [f"c{w:04x}" for w in who]
    return Case(log, first(np.zeros(4)), 0.1)


def uneven_visitors(random: Generator) -> Case:
    log, who = visits(random, np.ceil(random.lognormal(1, 2, 300)).astype(int))
    return Case(log.assign(user=who), first(np.zeros(4)), 0.1)


def rare_large_rewards(random: Generator) -> Case:
    price = np.append(10.0, np.full(random.choice([2, 4, 9]), 500.0))
    log = shop(random, random.choice([1500, 1500, 6000]), random.choice([0.5, 1]) / price)
    return Case(log.assign(click=log.click * price[log.item]), first(price))


def revenue(random: Generator) -> Case:
    """The policy shows the item that earns most, so it does gain."""
    rate = level(random, 0.05) * 0.2
    price, spread = random.lognormal(3, 1, len(rate)), random.choice([0.5, 1, 1.5])
    log = shop(random, 30_000, rate)
    log["click"] = log.click * price[log.item] * random.lognormal(0, spread, len(log))
    truth = rate[0] * price.max() * np.exp(spread**2 / 2)
    return Case(log, np.eye(len(rate))[price.argmax()], truth)


def improving_logger(random: Generator) -> Case:
    """It moves from the worst item to the best, and the policy is a little below its last state."""
    rate, n = np.array([0.05, 0.1, 0.2]), 4 * size(random)
    best = np.linspace(0.1, 0.9, n)
    logger = np.column_stack([(1 - best) / 2, (1 - best) / 2, best])
    item = (random.random((n, 1)) > logger.cumsum(axis=1)[:, :2]).sum(axis=1)
    log = pd.DataFrame({"item": item, "click": 1 * (random.random(n) < rate[item])})
    log["propensity"] = logger[np.arange(n), item]
    if random.random() < 0.5:
        log["timestamp"] = pd.date_range("2024-01-01", periods=n, freq="min")
        log = log.sample(frac=1, random_state=random)
    return Case(log, [0.1, 0.1, 0.8])


def hidden_score(random: Generator) -> Case:
    """The logger shows the worse item to those who click most, by a score that it did not log."""
    score = random.normal(size=size(random))
    item = 1 * (random.random(len(score)) < special.expit(2 * score))
    click = 1 * (random.random(len(score)) < special.expit(score - 2 - 0.2 * item))
    log = pd.DataFrame({"item": item, "click": click, "age": random.normal(size=len(score))})
    return Case(log, [0, 1], options={"estimate_propensity": True})


def few_explored_clicks(random: Generator) -> Case:
    """Both items are clicked 1% of the time, and one is rarely shown."""
    logger = np.array([0.975, 0.025])
    return Case(shop(random, size(random), np.full(2, 0.01), logger), [0, 1])


def repeated_rows(random: Generator) -> Case:
    """A join has fanned each event out into several rows."""
    rate = level(random)
    log = shop(random, 2000, rate)
    return Case(log.loc[log.index.repeat(random.integers(2, 7, len(log)))], first(rate), rate[0])


def repeated_clicks(random: Generator) -> Case:
    """A join with purchases has doubled the first item's clicked rows."""
    rate = level(random)
    log = shop(random, size(random), rate)
    return Case(pd.concat([log, log[(log["item"] == 0) & (log.click > 0)]]), first(rate))


def resaved_rows(random: Generator) -> Case:
    """The test log is the training log with its numbers rounded, and perhaps shuffled."""
    log = shop(random, 3000, np.full(10, 0.1))
    saved = log.round(random.choice([1, 3]))
    return Case(
        saved.sample(frac=1, random_state=random) if random.random() < 0.5 else saved, learn(log)
    )


def counted_rows(random: Generator) -> Case:
    """A row for each item, device and outcome, with its count."""
    rate = level(random)
    log = shop(random, 10 * size(random), rate).drop(columns="age")
    return Case(log.value_counts().rename("weight").reset_index(), first(rate), rate[0])


def averaged_rows(random: Generator) -> Case:
    """A row for each item and day, with its impressions and its click rate."""
    rate = level(random)
    log = shop(random, 10 * size(random), rate).assign(day=lambda f: f.index % 30)
    rows = log.groupby(["item", "day", "propensity"]).click.agg(click="mean", weight="size")
    return Case(rows.reset_index(), first(rate), rate[0])


def fallback_traffic(random: Generator) -> Case:
    """Keen visitors often got the first item whatever was drawn, and the propensity stayed."""
    rate = level(random)
    log = shop(random, size(random), rate)
    is_keen = random.random(len(log)) < 0.3
    log["click"] = 1 * (random.random(len(log)) < np.where(is_keen, 0.25, 0.04))
    log.loc[is_keen & (random.random(len(log)) < 0.5), "item"] = 0
    return Case(log, first(rate))


def lost_misses(random: Generator) -> Case:
    """One item's impressions are lost half of the time, unless it was clicked."""
    rate = level(random)
    log = shop(random, size(random), rate)
    return Case(
        log[(log.item > 0) | (log.click > 0) | (random.random(len(log)) < 0.5)], first(rate)
    )


def sticky_items(random: Generator) -> Case:
    """The item was drawn once for each visitor, and not for each event."""
    who, rate = np.repeat(np.arange(300), 20), np.full(3, 0.1)
    item, keenness = random.integers(3, size=300), random.beta(1, 9, 300)
    click = 1 * (random.random(len(who)) < keenness[who])
    columns = {"cookie_id": [f"k{w}" for w in who], "item": item[who], "click": click}
    return Case(pd.DataFrame(columns | {"propensity": 1 / 3}), first(rate), 0.1)


def one_bot(random: Generator) -> Case:
    """One visitor clicks on the first item all day."""
    rate = level(random, 0.05)
    log = shop(random, 5000, rate).assign(device_id=lambda f: f.index)
    is_bot = random.random(len(log)) < 0.05
    log.loc[is_bot, "device_id"] = -1
    log.loc[is_bot & (log.item == 0), "click"] = 1
    return Case(log, first(rate))


def fading_novelty(random: Generator) -> Case:
    """The first item starts at three times the others' rate, and ends just below it."""
    rate = np.full(4, 0.1)
    log = shop(random, 4 * size(random), rate)
    chance = np.where(log.item == 0, np.maximum(np.linspace(0.3, 0, len(log)), 0.09), 0.1)
    return Case(log.assign(click=1 * (random.random(len(log)) < chance)), first(rate))


def clean(random: Generator) -> Case:
    """No flaw: a logger that reads the features, which matter, among them a wide category."""
    n, n_items = size(random), random.choice([2, 5, 30])
    x, city = random.normal(size=(n, 3)), random.integers(random.choice([8, 60]), size=n)
    tastes = x @ random.normal(0, 0.5, (3, n_items)) + random.normal(0, 0.3, (60, n_items))[city]
    logger = special.softmax(random.choice([0, 1, 2]) * tastes + x[:, :1] * np.eye(n_items)[0], 1)
    item = (random.random((n, 1)) > logger.cumsum(axis=1)[:, :-1]).sum(axis=1)
    rate, shown = special.expit(tastes - random.choice([1, 3])), (np.arange(n), item)
    log = pd.DataFrame(x, columns=["a", "b", "c"]).assign(
        age=lambda f: (40 + 10 * f.pop("c")).round(),
        city=[f"city{c}" for c in city],
        event_id=np.arange(n),
        timestamp=pd.date_range("2024-01-01", periods=n, freq="min"),
        item=item,
        click=1 * (random.random(n) < rate[shown]),
        propensity=logger[shown],
    )
    return Case(log, np.eye(n_items)[rate.argmax(axis=1)])


def _spoilt(random: Generator, column: str, odds: Callable[[Any], Any]) -> Case:
    """1% of the rows, drawn by these odds, have no value in the column."""
    rate = level(random)
    log = shop(random, size(random), rate)
    rows = np.argsort(random.random(len(log)) / (odds(log) + 1e-9))[: len(log) // 100]
    log[column] = log[column].mask(log.index.isin(rows))
    return Case(log, first(rate), rate[0])


def gaps_at_random(random: Generator) -> Case:
    return _spoilt(random, random.choice(["propensity", "click", "item"]), lambda log: 1)


def gaps_in_clicks(random: Generator) -> Case:
    """Of the items that the policy does not show."""
    return _spoilt(random, "propensity", lambda log: (log.item > 0) & (log.click > 0))


def gaps_in_misses(random: Generator) -> Case:
    """Of the policy's item."""
    column = random.choice(["propensity", "click"])
    return _spoilt(random, column, lambda log: (log.item == 0) & (log.click == 0))


def gaps_in_both(random: Generator) -> Case:
    """In the policy's misses and the others' clicks, so that their mean reward is as usual."""

    def odds(log: Any) -> Any:
        is_ours = log.item == 0
        return np.where(log.click > 0, ~is_ours / np.mean(~is_ours), is_ours / np.mean(is_ours))

    return _spoilt(random, "propensity", odds)


def clean_with_gaps(random: Generator) -> Case:
    """The policy does gain, and 1% of the propensities are missing at random."""
    log, table = clean(random)[:2]
    has_gap = random.random(len(log)) < 0.01
    return Case(log.assign(propensity=log.propensity.mask(has_gap)), table[~has_gap])


NULLS: tuple[Callable[[Generator], Case], ...] = (
    scaled_propensities,
    later_outcome,
    outcome_asked_for,
    item_columns,
    shared_rows,
    kilograms,
    sampled_misses,
    unnamed_visitors,
    uneven_visitors,
    rare_large_rewards,
    improving_logger,
    hidden_score,
    few_explored_clicks,
    repeated_rows,
    repeated_clicks,
    resaved_rows,
    counted_rows,
    averaged_rows,
    fallback_traffic,
    lost_misses,
    sticky_items,
    one_bot,
    fading_novelty,
)
GAPS = (gaps_at_random, gaps_in_clicks, gaps_in_misses, gaps_in_both)
GAINS = (revenue, clean, clean_with_gaps)
