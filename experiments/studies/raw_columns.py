"""What `auto` makes of raw columns, beside features that were made of them by hand.

    python -m experiments.studies.raw_columns [genres dates feed prices revenue noise]

Every world is our own. Logs are of a uniform logger over 10 candidates, and a figure is the true
mean reward of 4,000 later requests, whose items are new unless they change or earn revenue.
"""

import sys
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

import dualjax

N_CANDIDATES, N_TESTS, N_TOPICS = 10, 4000, 8
START, HOUR = pd.Timestamp("2025-03-03"), pd.Timedelta(hours=1)
GENRES = np.array(["Action", "Comedy", "Drama", "Horror", "Sci-Fi", "Romance", "War", "Film noir"])


class World(NamedTuple):
    """Tables with their raw and their hand-made columns, of which the latter end in `_`."""

    requests: pd.DataFrame
    items: pd.DataFrame
    offered: np.ndarray  # [requests, candidates] item ids
    rate: np.ndarray  # [requests, candidates] of clicks
    pairs: Mapping[str, np.ndarray] = {}
    order: tuple[np.ndarray, np.ndarray] | None = None  # the chance of one after a click; its mean


def _offers(random: np.random.Generator, first: np.ndarray, span: int) -> np.ndarray:
    """Different ids from `first` on."""
    return first[:, None] + np.argsort(random.random((len(first), span)))[:, :N_CANDIDATES]


def _old_then_new(random: np.random.Generator, n: int) -> np.ndarray:
    return _offers(random, 400 * (np.arange(n) >= n - N_TESTS), 400)


def genres(random: np.random.Generator, n: int) -> World:
    has, segment = random.random((800, N_TOPICS)) < 0.2, random.integers(N_TOPICS, size=n)
    items = pd.DataFrame(has * 1.0, columns=GENRES + "_")
    items["genres"], offered = ["|".join(GENRES[row]) for row in has], _old_then_new(random, n)
    requests = pd.DataFrame({"segment": np.char.add("s", segment.astype(str))})
    return World(requests, items, offered, 0.05 + 0.6 * has[offered, segment[:, None]])


def dates(random: np.random.Generator, n: int) -> World:
    years, is_young = random.uniform(0, 40, 800), random.random(n) < 0.5
    released = (START - pd.to_timedelta(365 * years, "D")).strftime("%Y-%m-%d")
    items, offered = pd.DataFrame({"released": released, "years_": years}), _old_then_new(random, n)
    liked = np.exp(-np.abs(years[offered] - 25 * ~is_young[:, None]) / 6)
    return World(pd.DataFrame({"is_young": is_young}), items, offered, 0.05 + 0.6 * liked)


def feed(random: np.random.Generator, n: int) -> World:
    """Four stories an hour for three weeks. People like fresh ones of their own topics, and those
    of one topic in the evening. A history is of the last three days' stories."""
    hours, topic = np.sort(random.uniform(72, 500, n)), random.integers(N_TOPICS, size=2000)
    own = 200 + 30 * topic[:, None] + random.integers(30, size=(2000, 3))
    words = random.permuted(np.hstack([own, random.zipf(1.3, (2000, 5)) % 200]), axis=1)
    items = pd.DataFrame({"title": [" ".join(f"w{j}" for j in row) for row in words]})
    items["published"], latest = START + np.arange(2000) * HOUR / 4, (4 * hours).astype(int)
    taste = 1.2 * random.normal(size=(n, N_TOPICS))
    pool = latest[:, None] - 97 - np.arange(190)
    noisy = np.take_along_axis(taste, topic[pool], 1) + random.gumbel(size=pool.shape)
    seen = np.take_along_axis(pool, np.argsort(-noisy)[:, :12], 1)
    offered, is_evening = _offers(random, latest - 96, 96), hours % 24 >= 18
    age = hours[:, None] - offered / 4
    logit = 0.7 * np.take_along_axis(taste, topic[offered], 1) + 1.2 * np.exp(-age / 5) - 3.2
    logit += is_evening[:, None] * (topic[offered] == 0)
    tfidf = (words[:, :, None] == np.arange(440)).any(axis=1).astype(np.float32)
    tfidf *= np.log(2000 / (1 + tfidf.sum(axis=0)))
    tfidf /= np.linalg.norm(tfidf, axis=1, keepdims=True)
    cosine = (tfidf @ tfidf.T)[offered[:, :, None], seen[:, None]].mean(axis=2)
    requests = pd.DataFrame({"timestamp": START + hours * HOUR, "evening_": is_evening})
    requests["history"] = [*seen]
    pairs = {"cosine_": cosine, "log_age_": np.log(age)}
    return World(requests, items, offered, special.expit(logit), pairs)


def prices(random: np.random.Generator, n: int) -> World:
    """Each of 100 items has a new price every day."""
    hours, price = np.sort(random.uniform(0, 720, n)), np.exp(random.normal(3, 0.5, (100, 30)))
    item, day = np.divmod(np.arange(price.size), 30)
    items = pd.DataFrame({"item_id": item, "valid_from": START + 24 * day * HOUR})
    items["price"], offered = price.ravel(), _offers(random, np.zeros(n, int), 100)
    asked = price[offered, (hours // 24).astype(int)[:, None]]
    rate = special.expit(1 - np.log(asked) + 0.3 * random.normal(size=100)[offered])
    requests = pd.DataFrame({"timestamp": START + hours * HOUR})
    return World(requests, items, offered, rate, {"price_": asked})


def revenue(random: np.random.Generator, n: int) -> World:
    """One click in eight leads to an order, and dear items get fewer."""
    topic, segment = random.integers(N_TOPICS, size=400), random.integers(N_TOPICS, size=n)
    size, offered = random.normal(0, 0.8, 400), _offers(random, np.zeros(n, int), 400)
    items = pd.DataFrame({"genre": GENRES[topic], "price": (30 * np.exp(size)).round(2)})
    logit = 0.8 * random.normal(size=(N_TOPICS, N_TOPICS))[segment[:, None], topic[offered]]
    logit += 0.4 * random.normal(size=400)[offered] - 0.2 * size[offered] - 2.6
    order = special.expit(-2 - 0.3 * size[offered]), 30 * np.exp(size[offered])
    requests = pd.DataFrame({"segment": np.char.add("s", segment.astype(str))})
    return World(requests, items, offered, special.expit(logit), {}, order)


def noisy(world: World, kind: str, random: np.random.Generator) -> World:
    """With a column that says nothing, for the visitor and for the item."""

    def column(n: int) -> Any:
        if kind in ("date", "time"):
            return START - pd.to_timedelta(random.uniform(30, 900, n), "D")
        codes = random.zipf(1.3, (n, 8)) % (len(world.items) if kind == "history" else 3000)
        if kind == "history":
            return [*codes]
        return [(" " if kind == "text" else "|").join(f"w{j}" for j in row) for row in codes]

    name = {"time": "timestamp", "date": "signup_date"}.get(kind, kind)
    items = world.items.assign(**{f"its_{kind}": column(len(world.items))})
    requests = world.requests.assign(**{name: column(len(world.requests))})
    return world._replace(requests=requests, items=world.items if kind == "history" else items)


def tables(world: World, rows: slice, by_hand: bool) -> dict[str, pd.DataFrame]:
    """A raw column that has hand-made ones goes only without them."""

    def own(table: pd.DataFrame) -> pd.DataFrame:
        raw = ["genres", "released", "title", "published", "history", "timestamp", "valid_from"]
        made = [name for name in table if name.endswith("_")]
        return table.drop(columns=raw if by_hand else made, errors="ignore")

    request = np.arange(len(world.offered))
    items = (
        world.items
        if "item_id" in world.items
        else world.items.rename_axis("item_id").reset_index()
    )
    if by_hand and "valid_from" in items:
        items = items[["item_id"]].drop_duplicates()
    keys = {
        "request_id": request[rows].repeat(N_CANDIDATES),
        "item_id": world.offered[rows].ravel(),
    }
    candidates = pd.DataFrame(keys | {name: x[rows].ravel() for name, x in world.pairs.items()})
    requests = world.requests.assign(request_id=request).iloc[rows]
    return {"source": own(requests), "items": own(items), "candidates": own(candidates)}


def logged(world: World, by_hand: bool = False, seed: int = 0, **options: Any) -> dualjax.Log:
    given, random = tables(world, slice(-N_TESTS), by_hand), np.random.default_rng([seed, 1])
    n = len(events := given.pop("source"))
    shown = np.arange(n), random.integers(N_CANDIDATES, size=n)
    click = random.random(n) < world.rate[shown]
    events = events.assign(item_id=world.offered[shown], click=click, propensity=1 / N_CANDIDATES)
    if world.order is not None:
        is_bought = click & (random.random(n) < world.order[0][shown])
        events["revenue"] = is_bought * world.order[1][shown] * random.lognormal(-0.5, 1, n)
    return dualjax.read_log(events, **given, **options)


def value(world: World, policy: dualjax.Policy, by_hand: bool = False) -> float:
    given, tests = tables(world, slice(-N_TESTS, None), by_hand), slice(-N_TESTS, None)
    picked = policy.recommend(given.pop("source"), **given) == world.offered[tests]
    reward = world.rate if world.order is None else world.rate * world.order[0] * world.order[1]
    return float(reward[tests][picked].mean())


def raw_and_by_hand(world: World, seed: int) -> dict[str, float]:
    found = {"random": world.rate[-N_TESTS:].mean()}
    for name, by_hand in (("raw", False), ("by hand", True)):
        found[name] = value(world, dualjax.fit(logged(world, by_hand, seed)), by_hand)
    return found


def for_revenue(world: World, seed: int) -> dict[str, float]:
    """By hand, the chance of a click is multiplied by the price."""
    from experiments.studies.pair_peers import pair_boosted

    log = logged(world, False, seed, reward="revenue")
    clicks = dualjax.fit(logged(world, False, seed, ignore="revenue"))
    given = tables(world, slice(-N_TESTS, None), False)
    chance = special.expit(clicks.scores(given.pop("source"), **given))
    best = (chance * world.items["price"].to_numpy()).argmax(axis=1)[:, None]
    assert world.order is not None
    earned = (world.rate * world.order[0] * world.order[1])[-N_TESTS:]
    return {
        "random": earned.mean(),
        "raw": value(world, dualjax.fit(log)),
        "by hand": earned[world.offered[-N_TESTS:] == best].mean(),
        "clicks": value(world, clicks),
        "tweedie": value(world, pair_boosted(log, seed)),
    }


def with_noise(world: World, seed: int) -> dict[str, float]:
    random, kinds = np.random.default_rng(seed), ("set", "text", "date", "time", "history")
    worlds = {"raw": world} | {kind: noisy(world, kind, random) for kind in kinds}
    return {name: value(w, dualjax.fit(logged(w, False, seed))) for name, w in worlds.items()}


def _tastes(random: np.random.Generator, n: int) -> World:
    """The world of revenue with new items and clicks alone, in which no policy is near perfect."""
    world = revenue(random, n)
    offered = world.offered + 400 * (np.arange(n) >= n - N_TESTS)[:, None]
    items = pd.concat([world.items] * 2, ignore_index=True)
    return World(world.requests, items, offered, world.rate)


STUDIES: dict[str, tuple[Callable[..., World], Callable[[World, int], dict[str, float]]]] = {
    "genres": (partial(genres, n=24_000), raw_and_by_hand),
    "dates": (partial(dates, n=24_000), raw_and_by_hand),
    "feed": (partial(feed, n=44_000), raw_and_by_hand),
    "prices": (partial(prices, n=24_000), raw_and_by_hand),
    "revenue": (partial(revenue, n=64_000), for_revenue),
    "noise": (partial(_tastes, n=34_000), with_noise),
}


def main(names: list[str], n_seeds: int = 3) -> None:
    warnings.simplefilter("ignore", dualjax.DualjaxWarning)
    for name in names or STUDIES:
        make, measure = STUDIES[name]
        rows = [measure(make(np.random.default_rng(seed)), seed) for seed in range(n_seeds)]
        print(
            name,
            *(f"{k} {v:.4f}" for k, v in pd.DataFrame(rows).mean().items()),
            sep="; ",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
