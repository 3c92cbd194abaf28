"""Simulated A/B tests.

Each arm computes the same random numbers again: they are a fifth of a step at most, and to share
them every arm would have to wait for each user's longest visit.
"""

from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from dualjax.base import parallel
from dualjax.base.backend import on_cpu
from dualjax.base.display import Table
from dualjax.base.errors import InputError, check_count
from dualjax.sim import draws, users
from dualjax.sim.exploring import check_valid
from dualjax.sim.policies import Actable, Actor, quickest_actor
from dualjax.sim.users import Lanes
from dualjax.sim.world import Hidden, World

Arms: TypeAlias = Mapping[Any, Actable] | Iterable[Actable] | Actable
Sums: TypeAlias = tuple[jax.Array, jax.Array, jax.Array]


class ABResult(NamedTuple):
    """One arm of an A/B test. Intervals are at 95%, and treat users as the independent units.

    Attributes:
        ctr: The mean true click probability of what was shown: far less noisy than clicks.
        low: The lower end of its interval.
        high: The upper end.
        sampled_ctr: Clicks over events.
        sampled_low: The lower end of its interval.
        sampled_high: The upper end.
        clicks: That were drawn.
        events: Recommendations shown.

    Example:
        >>> round(sim.ab_test(world, ["uniform"], 1000)["uniform"].ctr, 3)
        0.011
    """

    ctr: float
    low: float
    high: float
    sampled_ctr: float
    sampled_low: float
    sampled_high: float
    clicks: int
    events: int


class ABTest(Table, dict[Hashable, ABResult]):
    """The result of each arm, by the arm's name.

    Example:
        >>> sim.ab_test(world, {"mine": policy}, 1000).to_frame().policy.tolist()
        ['mine']
    """

    def _rows(self) -> list[dict[str, Any]]:
        return [{"policy": name, **result._asdict()} for name, result in self.items()]


def ab_test(world: World, policies: Arms, n_users: int = 10_000, *, seed: int = 0) -> ABTest:
    """Shows each policy to the same `n_users` new users, none of whom is in any log.

    Args:
        world: The shop.
        policies: A dict or a list of what `simulate` takes. In a list, a named policy keeps its
            name and the others are numbered.
        n_users: How many users each policy meets.
        seed: Of the users.

    Example:
        >>> test = sim.ab_test(world, ["uniform", "skyline"], 1000)
        >>> test["uniform"].high < test["skyline"].low
        True
    """
    check_count("n_users", n_users, 2, users.MAX_USERS)
    arms = name_arms(policies)
    actors = [quickest_actor(policy, world.n_items) for policy in arms.values()]
    n_lanes = users.lane_count(world.n_items)
    moments = parallel.map_members(
        _run,
        (draws.stream(seed, "test"), world.hidden, n_users),
        actors,
        static=(n_lanes, world.drift_in_bandit),
        chunk=1 if on_cpu() else 16,
    )
    results = []
    for first, second, valid in moments:
        check_valid(valid.all())
        results.append(summarise(first.sum(0, dtype=float), second.sum(0, dtype=float)))
    return ABTest(zip(arms, results, strict=True))


def name_arms(policies: Arms) -> Mapping[Hashable, Actable]:
    if isinstance(policies, Mapping):
        return policies
    if isinstance(policies, str | Actor) or not isinstance(policies, Iterable):
        policies = [policies]
    return {p if isinstance(p, str) else number: p for number, p in enumerate(policies)}


def summarise(first: np.ndarray, second: np.ndarray) -> ABResult:
    """From sums over users of v = (expected clicks, clicks, events), and of v v'."""
    if (events := first[2]) == 0:
        raise InputError("no simulated user saw a recommendation; test on more users")
    # A few active users make up most events, so they are worth fewer than their number.
    n_effective = max(events**2 / second[2, 2], 2)
    reach = special.stdtrit(n_effective - 1, 0.975) * (n_effective / (n_effective - 1)) ** 0.5

    def interval(j: int) -> tuple[float, float, float]:
        rate = first[j] / events
        residual = second[j, j] - 2 * rate * second[j, 2] + rate**2 * second[2, 2]
        # Without a click there is no spread to go by, and up to 3.7 clicks were to be expected.
        half = (reach * np.sqrt(max(residual, 0)) if first[j] else 3.7) / events
        return float(rate), float(max(rate - half, 0)), float(rate + half)

    return ABResult(*interval(0), *interval(1), int(first[1]), int(events))


def _run(
    n_lanes: int, drift_in_bandit: bool, shared: tuple[jax.Array, Hidden, int], actor: Actor
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Per lane, the sums that `summarise` takes, and whether the policy behaved."""
    key, world, n_users = shared
    step = partial(users.step, key, world, actor, drift_in_bandit=drift_in_bandit)

    def advance(state: tuple[Lanes, jax.Array, Sums]) -> tuple[Lanes, jax.Array, Sums]:
        lanes, visit, (first, second, valid) = state
        lanes, events = step(lanes)
        live = events.user < n_users
        visit += jnp.stack([events.expected_clicks, events.clicked, events.length], 1)
        done = jnp.where((events.left & live)[:, None], visit, 0)
        sums = first + done, second + done[:, None] * done[..., None], valid & events.valid
        return lanes, jnp.where(events.left[:, None], 0, visit), sums

    zeros = jnp.zeros((n_lanes, 3))
    sums = zeros, jnp.zeros((n_lanes, 3, 3)), jnp.ones(n_lanes, bool)
    initial = users.start(world, n_lanes, actor), zeros, sums
    return jax.lax.while_loop(lambda state: state[0].user.min() < n_users, advance, initial)[2]
