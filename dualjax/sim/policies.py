"""The logging policies, the skyline, and how any policy is made to act in the simulator."""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from dualjax.base.aliases import Array
from dualjax.base.backend import VECTOR, matmul
from dualjax.base.errors import InputError, check_choice
from dualjax.base.trees import Parts
from dualjax.base.unfused import beside_reduction
from dualjax.models import Linear
from dualjax.models.protocol import predict
from dualjax.policy import Policy
from dualjax.serving.rules import request_columns
from dualjax.sim.exploring import Exploring, Function, OwnPolicy, as_exploring, called
from dualjax.sim.world import Hidden

EPSILON = 0.01
SUMS_FROM = 48  # items; fewer are scored anew more quickly


class Actor(NamedTuple):
    """A policy as a pytree, so that policies of one shape share one compiled simulator."""

    choose: Partial  # (counts, taste, world) -> [lanes] items or [lanes, items] probabilities
    decay: float = 1.0  # what a view does to the weight of earlier views in `counts`
    per_view: Array | None = None  # [items, width] what it adds to them, if not 1 for its item


Actable: TypeAlias = str | OwnPolicy | Actor


def uniform(counts: jax.Array) -> jax.Array:
    # Not a constant, which XLA would spend seconds folding, and complain of, in a large catalogue.
    return 0 * counts + 1 / counts.shape[1]


def popularity(counts: jax.Array) -> jax.Array:
    return counts / counts.sum(axis=1, keepdims=True)


def epsilon(counts: jax.Array) -> jax.Array:
    """Popularity, but uniform with probability 0.01: what the KDD paper describes."""
    return (1 - EPSILON) * popularity(counts) + EPSILON * uniform(counts)


def released_epsilon(counts: jax.Array) -> jax.Array:
    """Nearly uniform over the viewed items: what the KDD paper's code does."""
    return popularity((1 - EPSILON) * (counts > 0).astype(counts.dtype) + EPSILON)


LOGGERS = {
    "popularity": popularity,
    "epsilon": epsilon,
    "released_epsilon": released_epsilon,
    "uniform": uniform,
}


def as_actor(policy: Actable, n_items: int) -> Actor:
    """From a name, a learnt policy, or a function of the counts."""
    if isinstance(policy, Actor):
        return policy
    if isinstance(policy, Policy | Exploring):
        return _learnt(as_exploring(policy), n_items)
    if not isinstance(policy, str):
        return Actor(Partial(_from_counts, _traceable(policy, n_items)))
    check_choice("policy", policy, [*LOGGERS, "skyline"])
    if policy == "skyline":
        return Actor(Partial(_skyline))
    return Actor(Partial(_logger, list(LOGGERS).index(policy)))


def quickest_actor(policy: Actable, n_items: int) -> Actor:
    """A linear model of the raw counts keeps its scores up to date, view by view. Such an actor
    chooses from those scores, and so acts only within `users.step`."""
    actor = as_actor(policy, n_items)
    if actor.choose.func is not _greedy or n_items < SUMS_FROM:
        return actor
    scaling, model = actor.choose.args[0].join()
    if type(model) is not Linear or not scaling.is_identity:
        return actor
    spare = 0, -n_items % VECTOR
    bias = np.pad(np.broadcast_to(np.float32(model.bias), n_items), spare, constant_values=-np.inf)
    return Actor(Partial(_of_sums, bias), actor.decay, np.pad(model.weights, ((0, 0), spare)))


def _learnt(exploring: Exploring, n_items: int) -> Actor:
    policy, how, ids = exploring.policy, exploring.how, np.arange(n_items)
    if not np.array_equal(policy.items, ids) or policy.schema.width != n_items:
        raise InputError(
            f"this world needs a policy over the view counts of items 0 to {n_items - 1}; "
            f"this one has {policy.n_items} items and {policy.schema.width} features"
        )
    is_traceable = isinstance(policy.params, tuple) or hasattr(policy.params, "embed")
    if request_columns(policy.rules):
        raise InputError("this world must always show an item, so it takes no exclude_ids_in rule")
    scaling = policy.encoder.visitor
    if policy.encoder.reads_items or policy.rules or not is_traceable or how.method != "epsilon":
        # Another tool's model, rules, and all else that is made on the host are called back.
        def chances(counts: np.ndarray) -> np.ndarray:
            return exploring.chances(np.asarray(counts), ids, np.broadcast_to(ids, counts.shape))

        return as_actor(chances, n_items)._replace(decay=scaling.decay)
    choose = Partial(_greedy, Parts.of((scaling, policy.params)))
    return Actor(
        Partial(_explore, choose, float(how.epsilon)) if how.epsilon else choose, scaling.decay
    )


def _traceable(function: Function, n_items: int) -> Partial:
    """The function itself if JAX can trace it, else a call back into Python."""

    def in_python(counts: jax.Array) -> jax.Array:
        return jax.pure_callback(
            lambda counts: np.asarray(function(np.array(counts)), np.float32),
            jax.ShapeDtypeStruct(counts.shape, jnp.float32),
            counts,
            vmap_method="sequential",
        )

    def in_jax(counts: jax.Array) -> jax.Array:
        return jnp.asarray(function(counts), jnp.float32)

    example = np.ones((n_items + 1 if n_items < 3 else 2, n_items), np.float32)
    called(function, example.copy(), example.shape)
    try:
        jax.eval_shape(in_jax, example)
    except (TypeError, AttributeError, IndexError, ValueError):
        return Partial(in_python)
    return Partial(in_jax)


def _from_counts(function: Partial, counts: jax.Array, *_: object) -> jax.Array:
    return function(counts)


def _logger(number: jax.Array, counts: jax.Array, *_: object) -> jax.Array:
    """The number is data, so that all logging policies share one compiled simulator."""
    return jax.lax.switch(number, list(LOGGERS.values()), counts)


def _greedy(scorer: Parts, counts: jax.Array, *_: object) -> jax.Array:
    scaling, model = scorer.join()
    with jax.default_matmul_precision("highest"):
        return _best(predict(model, scaling(counts)))


def _of_sums(bias: Array, sums: jax.Array, *_: object) -> jax.Array:
    return _best(sums + bias)


def _explore(greedy: Partial, epsilon: float, counts: jax.Array, *hidden: object) -> jax.Array:
    best = jax.nn.one_hot(greedy(counts, *hidden), counts.shape[1])
    return (1 - epsilon) * best + epsilon * uniform(counts)


def _skyline(_: jax.Array, taste: jax.Array, world: Hidden) -> jax.Array:
    return _best(matmul(taste, world.bandit.T) + world.bandit_bias)


def _best(scores: Array) -> jax.Array:
    """Each row's argmax, by two plain maxima, which XLA vectorises on a CPU."""
    n_items, scores = scores.shape[1], beside_reduction(scores)
    from_end = jnp.arange(n_items, 0, -1, dtype=jnp.float32)
    is_beaten = scores < beside_reduction(scores.max(1))[:, None]
    return n_items - jnp.where(is_beaten, 0, from_end).max(1).astype(jnp.int32)
