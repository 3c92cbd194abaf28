"""Recommendation policies from logged bandit feedback.

The examples in the docstrings use these names:

>>> import jax, jax.numpy as jnp, numpy as np, pandas as pd
>>> import dualjax
>>> from dualjax import losses, models, ope, recipe, sim
>>> world = sim.World(n_items=10)
>>> log = sim.simulate(world, "uniform", 100)
>>> batch = dualjax.pack(log)
>>> params = models.Linear(weights=np.zeros((10, 10), np.float32), bias=0.0)
>>> policy = dualjax.Policy.from_params(params._replace(weights=np.eye(10)), log)
>>> feedback = ope.Feedback(
...     reward=[1, 0, 0, 1], propensity=[0.5] * 4, target=[1, 0, 1, 0.5],
...     predicted=[0.5, 0.25, 0.5, 0.5], expected=[0.5, 0.5, 0.5, 0.4],
... )
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from dualjax.base.errors import DualjaxWarning as DualjaxWarning
from dualjax.base.errors import InputError as InputError
from dualjax.policy import Policy as Policy
from dualjax.policy import load_policy as load_policy

if TYPE_CHECKING:
    from dualjax.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if importlib.util.find_spec(f"{__name__}.{name}"):  # as in `from dualjax import sim`
            return importlib.import_module(f"{__name__}.{name}")
        if name.startswith("_") and name != "__all__":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.public"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__getattr__("__all__")]
