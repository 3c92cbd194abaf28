"""How time and memory grow with users and with items."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import dualjax
from dualjax import losses, sim
from dualjax.data.examples import Examples
from dualjax.losses.objective import Objective
from dualjax.packing import shards
from dualjax.solve import minibatch
from experiments.bench.measure import apart, peak_gb, timed
from experiments.studies import raw_columns


def users() -> Iterator[str]:
    times = []
    for n_users in (16_000, 160_000):
        events, simulating, fitting, memory = apart(_simulate_and_fit, n_users)
        times.append([simulating + fitting, fitting])
        yield (
            f"{n_users:,} users, {events:,} events: {simulating:.1f} s to simulate, "
            f"{fitting:.1f} s to pack and fit log_dual_bandit, {memory:.2f} GB at the peak"
        )
    whole, fit = np.divide(times[1], times[0])
    yield f"ten times the users take {whole:.1f} times the time; the fit alone {fit:.1f} times"


def _simulate_and_fit(n_users: int) -> tuple[int, float, float, float]:
    """Warm times."""
    simulate = partial(sim.simulate, sim.World(100), "popularity")
    simulate(10)
    simulating, log = timed(partial(simulate, n_users))
    dualjax.fit(log, "log_dual_bandit", max_iterations=1)
    return len(log), simulating, timed(partial(dualjax.fit, log, "log_dual_bandit"))[0], peak_gb()


def items() -> Iterator[str]:
    """One Adam step of a low-rank `log_dual_bandit` on 8,192 events."""
    for n_items in (1000, 10_000, 100_000):
        log = sim.simulate(sim.World(n_items, swaps=0), "popularity", 110).select(slice(8192))
        params = jax.device_put(dualjax.models.LowRank.start(n_items, n_items))
        examples = Examples.of(log)
        whole = shards.to_shards(examples, len(log), False, 0)
        parts = []
        for name, negatives in (("full softmax", 0), ("256 negatives", 256)):
            batch = jax.device_put(
                next(shards.shuffled(whole, shards.proposal(examples), negatives, [0]))
            )
            arguments: tuple[Any, ...] = params, minibatch.ADAM.init(params), 0.01, (batch, {})
            step = minibatch.step.lower(Objective(losses.log_dual_bandit), *arguments).compile()
            sizes, seconds = step.memory_analysis(), timed(partial(step, *arguments), 10)[0]
            memory = sum(
                getattr(sizes, f"{k}_size_in_bytes") for k in ("temp", "argument", "output")
            )
            parts.append(f"{name} {1e3 * seconds:.1f} ms, {memory / 1e6:.1f} MB")
        yield f"{n_items:,} items: {'; '.join(parts)}"


def worlds() -> Iterator[str]:
    """With the default number of swaps, which pair items by their inner products."""
    for n_items in (1000, 10_000, 100_000):
        seconds, memory = apart(_build_world, n_items)
        yield f"{n_items:,} items: {seconds:.1f} s, {memory:.2f} GB at the peak"


def _build_world(n_items: int) -> tuple[float, float]:
    return timed(lambda: sim.World(n_items).hidden)[0], peak_gb()


def negatives() -> Iterator[str]:
    """What a sampled softmax costs in CTR, at 1,000 items and 20,000 users, over three logs."""
    world, counts = sim.World(1000), (0, 256, 32)
    ctrs, seconds = np.zeros((2, 3, len(counts)))
    settings: dict[str, Any] = {"model": "low_rank", "scale": "sqrt", "intercept": True}
    for seed in range(len(ctrs)):
        log = sim.simulate(world, "uniform", 20_000, seed=seed)
        fit = partial(dualjax.fit, log, "log_cb", solver="minibatch", seed=seed, **settings)
        seconds[seed], arms = zip(*(timed(partial(fit, negatives=n)) for n in counts), strict=True)
        ctrs[seed] = [100 * arm.ctr for arm in sim.ab_test(world, arms, 5000, seed=seed).values()]
    for n, ctr, time in zip(counts, ctrs.T, seconds.mean(axis=0), strict=True):
        name = f"{n} negatives" if n else "full softmax"
        yield f"{name}: CTR {ctr.mean():.3f}% (by log: {ctr.round(3)}), {time:.1f} s a fit"


def serving() -> Iterator[str]:
    """The ten best of 10,000 items for 5,000 users; the peer sorts every row of the same scores."""
    log = sim.simulate(sim.World(10_000, swaps=0), "uniform", 100)
    policy = dualjax.fit(log, "log_cb", model="low_rank", max_iterations=2)
    contexts = log.contexts[log.context[:5000]]
    ours = timed(partial(policy.recommend, contexts, 10), 3)[0]
    peer = timed(lambda: np.argsort(-policy.scores(contexts), axis=1)[:, :10], 3)[0]
    yield f"{contexts.shape[0] / ours:,.0f} lists a second, {peer / ours:.1f} times NumPy's argsort"


def auto() -> Iterator[str]:
    """Cold: selection and compilation included."""
    for logging in ("popularity", "uniform"):
        yield f"16,000 users, 100 items, {logging} logging: {apart(_time_auto, logging):.1f} s"


def _time_auto(logging: str) -> float:
    return timed(partial(dualjax.fit, sim.simulate(sim.World(100), logging, 16_000)))[0]


def columns() -> Iterator[str]:
    """To read and fit a news feed of 20,000 requests, with ten times the words or the history."""
    for name, sizes in (("title", (8, 80)), ("history", (12, 120))):
        short, long = (apart(_time_feed, name, size) for size in sizes)
        yield f"ten times the {name}: {short:.1f} s and {long:.1f} s, {long / short:.1f} times"


def _time_feed(name: str, size: int) -> float:
    world = raw_columns.feed(random := np.random.default_rng(0), 24_000)
    if name == "title":
        words = random.zipf(1.3, (len(world.items), size)) % 20_000
        world.items["title"] = [" ".join(f"w{j}" for j in row) for row in words]
    else:
        world.requests["history"] = [*random.integers(2000, size=(len(world.requests), size))]
    return timed(lambda: dualjax.fit(raw_columns.logged(world)))[0]
