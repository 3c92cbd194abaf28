"""Computing on each section of a batch by itself, so that devices need not exchange their rows."""

from collections.abc import Callable

import jax

from dualjax.base.aliases import PyTree


def by_section(n_sections: int, function: Callable[..., PyTree], *trees: PyTree) -> PyTree:
    """`function` of each of the arrays' equal sections along axis 0, with the results end to end.

    XLA cannot know that an index stays within its own section, and would send every device the
    whole table. Along the axis of a `vmap`, it does know.

    >>> by_section(2, lambda x: x - x[0], np.array([1, 2, 10, 30])).tolist()
    [0, 1, 0, 20]
    """
    if n_sections == 1:
        return function(*trees)
    apart = jax.tree.map(lambda x: x.reshape(n_sections, len(x) // n_sections, *x.shape[1:]), trees)
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), jax.vmap(function)(*apart))
