"""Logging a policy in the simulator."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
from scipy import sparse

from dualjax.base.errors import InputError, check_count
from dualjax.data.log import MAX_EVENTS, Log
from dualjax.data.schema import Schema
from dualjax.data.views import Views
from dualjax.sim import draws, users
from dualjax.sim.exploring import check_valid
from dualjax.sim.policies import Actable, Actor, as_actor
from dualjax.sim.users import Events, Lanes
from dualjax.sim.world import Hidden, World

STEPS_PER_CALL = 64


def simulate(
    world: World, policy: Actable, n_users: int, *, seed: int = 0, distributions: bool = False
) -> Log:
    """The log of `n_users` new users, of whom the first k are the same for any `n_users`.

    Args:
        world: The shop.
        policy: A logging policy's name, `"skyline"`, a `Policy`, an `Exploring` one, or any
            function from [rows, items] view counts to [rows, items] probabilities.
        n_users: How many users to log, each from first view to leaving.
        seed: Of the users.
        distributions: Also keeps the probabilities of the items that were not shown, which
            `losses.exact_imitation` and CAB need.

    Example:
        >>> sim.simulate(world, "popularity", 100, seed=1).n_items
        10
    """
    check_count("n_users", n_users, 1, users.MAX_USERS)
    if (expected := n_users * world.recommendations_per_user) > MAX_EVENTS:
        raise InputError(
            f"{n_users:,} users give {expected:.3g} events; the limit is {MAX_EVENTS:,}"
        )
    actor, key = as_actor(policy, world.n_items), draws.stream(seed, "log")
    hidden = jax.device_put(world.hidden)
    lanes, chunks = users.start(hidden, users.lane_count(world.n_items), actor), []
    while np.asarray(lanes.user).min() < n_users:
        lanes, events = _advance(key, hidden, actor, lanes, world.drift_in_bandit)
        chunks.append(_compact(jax.device_get(events), n_users))
    log = _to_log(Events(*map(np.concatenate, zip(*chunks, strict=True))), world.n_items)
    return with_distributions(log, policy) if distributions else log


@partial(jax.jit, static_argnames="drift_in_bandit")
def _advance(
    key: jax.Array, world: Hidden, actor: Actor, lanes: Lanes, drift_in_bandit: bool
) -> tuple[Lanes, Events]:
    def step(lanes: Lanes, _: None) -> tuple[Lanes, Events]:
        return users.step(key, world, actor, lanes, drift_in_bandit)

    return jax.lax.scan(step, lanes, length=STEPS_PER_CALL)


def _compact(events: Events, n_users: int) -> Events:
    """Real users' steps in a row; `action` and `propensity` get an entry per recommendation."""
    live = events.user < n_users
    check_valid(events.valid[live].all())
    shown = (np.arange(users.RUN) < events.length[..., None]) & live[..., None]
    steps = Events(*(field[live] if field.ndim == 2 else field for field in events))
    return steps._replace(
        action=np.broadcast_to(events.action, shown.shape)[shown],
        propensity=np.broadcast_to(events.propensity, shown.shape)[shown],
    )


def _to_log(steps: Events, n_items: int) -> Log:
    order = np.argsort(steps.user, kind="stable")
    user, view, length = (np.asarray(a)[order] for a in (steps.user, steps.view, steps.length))
    if not length.any():
        raise InputError("no simulated user saw a recommendation; simulate more users")
    ends = np.cumsum(length)
    event = np.repeat(np.cumsum(steps.length)[order] - ends, length) + np.arange(ends[-1])
    reward = np.zeros(len(event))
    reward[ends[steps.clicked[order]] - 1] = 1
    is_view, is_run = view >= 0, length > 0
    stop, context = np.unique(np.cumsum(is_view)[is_run], return_inverse=True)
    viewer = user[is_view]
    views = Views(viewer, view[is_view], np.searchsorted(viewer, viewer[stop - 1]), stop)
    log = Log.from_arrays(
        views.counts(n_items),
        steps.action[event],
        reward,
        np.minimum(steps.propensity[event], 1),
        context=np.repeat(context.astype(np.int32), length[is_run]),
        user=np.repeat(user, length),
        items=n_items,
    )
    return replace(log, schema=Schema("views", tuple(map(str, range(n_items)))), views=views)


def with_distributions(log: Log, policy: Actable) -> Log:
    assert log.views is not None
    if policy == "skyline":
        raise InputError("the skyline's choice does not follow from the context")
    actor = as_actor(policy, log.n_items)
    if log.contexts.shape[0] * log.n_items > 2**29:
        raise InputError("whole logging distributions would take too much memory at this size")
    counts, size = log.views.counts(log.n_items, actor.decay), max(1, 2**22 // log.n_items)
    blocks = []
    for first in range(0, counts.shape[0], size):
        choice = actor.choose(jax.numpy.asarray(counts[first : first + size].toarray()), None, None)
        table = jax.nn.one_hot(choice, log.n_items) if choice.ndim == 1 else choice
        blocks.append(sparse.csr_array(np.asarray(table)))
    return replace(log, logging=sparse.vstack(blocks, format="csr"))
