"""A batching rule under which the members of a `vmap` run one after another."""

from collections.abc import Callable

import jax
from jax.custom_batching import sequential_vmap
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from dualjax.base.aliases import PyTree


def in_turn(work: Callable[[], PyTree]) -> PyTree:
    """`work()`. Under `vmap`, each member has the cache to itself, and its loops end with it.

    `work` may close over what is mapped, as a user's loss may: tracing makes that an argument.
    """
    traced, shapes = jax.make_jaxpr(work, return_shape=True)()
    run = sequential_vmap(lambda found: jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, found))())
    return jax.tree.unflatten(jax.tree.structure(shapes), run(list(traced.consts)))
