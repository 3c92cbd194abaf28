"""Users in motion: one step of many users at once.

Each lane holds one user, and takes the next when that one leaves, so no user is cut short. A
step is an organic view and, if the user then turns to recommendations, up to `RUN` of them: the
context and the taste stay the same throughout. A user's random numbers depend on the seed, the
user's number and the step alone, so every policy meets the same people.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dualjax.base.aliases import Array
from dualjax.base.backend import matmul, on_cpu, take
from dualjax.base.unfused import beside_reduction
from dualjax.sim import draws
from dualjax.sim.policies import Actor
from dualjax.sim.world import Hidden, click_probability

RUN = 16
MAX_USERS = 100_000_000


class Lanes(NamedTuple):
    user: jax.Array  # [lanes]; numbers past the last user only keep the lane busy
    step: jax.Array  # [lanes] steps that this user has taken
    taste: jax.Array  # [latent, lanes]
    counts: jax.Array  # [lanes, items] of the views; or their sum of `Actor.per_view`
    in_run: jax.Array  # [lanes] whether the next event is a recommendation
    drifts: jax.Array  # [lanes] whether the taste moves before the next event


class Events(NamedTuple):
    """What one step did in each lane."""

    user: Array  # [lanes]
    view: Array  # [lanes] the item, or -1
    length: Array  # [lanes] recommendations shown
    clicked: Array  # [lanes] whether the last of them was clicked
    action: Array  # [lanes, run or 1]
    propensity: Array  # [lanes, run or 1]
    expected_clicks: Array  # [lanes]
    left: Array  # [lanes]
    valid: Array  # [lanes] whether the policy gave a distribution


def lane_count(n_items: int) -> int:
    """Few enough for a CPU's cache, or enough to keep an accelerator busy."""
    return max(16, min(256, 2**20 // n_items) if on_cpu() else min(4096, 2**25 // n_items))


def start(world: Hidden, n_lanes: int, actor: Actor) -> Lanes:
    n_items, latent = world.organic.shape
    width = n_items if actor.per_view is None else actor.per_view.shape[1]
    lanes = {
        "user": np.arange(n_lanes, dtype=np.int32),
        "step": np.zeros(n_lanes, np.int32),
        "taste": np.zeros((latent, n_lanes), np.float32),
        "counts": np.zeros((n_lanes, width), np.float32),
        "in_run": np.zeros(n_lanes, bool),
        "drifts": np.zeros(n_lanes, bool),
    }
    return Lanes(**jax.device_put(lanes))  # made by NumPy, as JAX would compile a program for each


def step(
    key: jax.Array, world: Hidden, actor: Actor, lanes: Lanes, drift_in_bandit: bool
) -> tuple[Lanes, Events]:
    latent, run = len(lanes.taste), 1 if drift_in_bandit else RUN
    uniform = partial(draws.uniform, key, lanes.user, lanes.step)
    u_state, u_length, u_click, u_exit = uniform(np.arange(4))
    u_view, u_action = uniform(4 + np.arange(2)), uniform(6 + np.arange(2 * run))
    noise = jax.scipy.special.ndtri(uniform(6 + 2 * run + np.arange(latent)))

    is_new = lanes.step == 0
    spread = jnp.where(is_new, world.taste_spread, world.drift * lanes.drifts)
    taste = lanes.taste * ~is_new + spread * noise

    views = ~lanes.in_run
    logits = beside_reduction(matmul(world.organic, taste) + world.organic_bias[:, None])
    weights = beside_reduction(jnp.exp(logits - beside_reduction(logits.max(0))))
    [view] = draws.categorical(weights, u_view[None])
    kept = jnp.where(is_new, 0.0, jnp.where(views, actor.decay, 1.0))
    is_viewed = jnp.arange(len(logits)) == view[:, None]
    added = is_viewed if actor.per_view is None else take(actor.per_view, view)
    counts = lanes.counts * kept[:, None] + jnp.where(views[:, None], added, 0)
    turns = views & (u_state < world.organic_to_bandit)
    leaves = views & (u_state >= 1 - world.leave_organic) & ~turns
    shows = lanes.in_run if drift_in_bandit else lanes.in_run | turns

    choice = actor.choose(counts, taste.T, world)
    action, propensity, valid = _act(choice, u_action)
    chance = click_probability(_affinity(world, taste, action))
    # A run ends at the first click or the first change of state, each drawn by inverse CDF.
    p_exit = world.bandit_to_organic + world.leave_bandit
    until_exit = jnp.floor(jnp.log(u_length) / jnp.log1p(-p_exit)) + 1
    until_click = _until_click(chance, u_click)
    length = shows * jnp.minimum(jnp.minimum(until_exit, until_click), run).astype(jnp.int32)
    clicked, exits = until_click == length, until_exit == length
    drew_organic = exits & (u_exit * p_exit < world.bandit_to_organic)
    left = leaves | (exits & ~drew_organic & ~clicked)  # a click brings even a leaver back

    following = Lanes(
        user=jnp.where(left, lanes.user.max() + jnp.cumsum(left, dtype=jnp.int32), lanes.user),
        step=jnp.where(left, 0, lanes.step + 1),
        taste=taste,
        counts=counts,
        in_run=jnp.where(shows, ~clicked & ~exits, turns),
        drifts=drift_in_bandit | drew_organic | (views & ~turns),
    )
    times_shown = length if len(chance) == 1 else jnp.arange(run)[:, None] < length
    expected = beside_reduction(chance * times_shown).sum(0)
    view = jnp.where(views, view, -1)
    return following, Events(
        lanes.user, view, length, clicked, action.T, propensity.T, expected, left, valid
    )


def _act(choice: jax.Array, uniform: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """[run or 1, lanes] actions and propensities, from one item or one distribution per lane."""
    if choice.ndim == 1:
        return choice[None], jnp.ones((1, len(choice))), jnp.ones(len(choice), bool)
    action = draws.categorical(choice.T, uniform.reshape(-1, 2, len(choice)))
    valid = (jnp.abs(choice.sum(1) - 1) < 1e-2) & (choice.min(1) >= 0)
    return action, jnp.take_along_axis(choice.T, action, axis=0, mode="clip"), valid


def _affinity(world: Hidden, taste: jax.Array, action: jax.Array) -> jax.Array:
    """Of each lane's user for its [run or 1, lanes] items."""
    bias, n_lanes = take(world.bandit_bias, action), taste.shape[1]
    if len(action) == 1:
        return beside_reduction(take(world.bandit, action[0]).T * taste).sum(0) + bias
    # To score every item is quicker than to fetch the factors of a whole run.
    return take(matmul(world.bandit, taste).ravel(), action * n_lanes + jnp.arange(n_lanes)) + bias


def _until_click(chance: jax.Array, uniform: jax.Array) -> jax.Array:
    """[lanes] which showing is the first to be clicked. One row of chances holds for them all."""
    if len(chance) == 1:
        return jnp.ceil(jnp.log(uniform) / jnp.log1p(-chance[0]))
    return (draws.cumsum(jnp.log1p(-chance)) > jnp.log(uniform)).sum(0) + 1
