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

from dualjax import losses, models, ope, recipe, sim
from dualjax.base.errors import DualjaxWarning, InputError
from dualjax.data.log import Log
from dualjax.evaluation.auditing import audit
from dualjax.evaluation.comparison import compare
from dualjax.evaluation.evaluate import evaluate
from dualjax.explaining.explanation import Explanation, explain
from dualjax.explaining.importance import Importance, importance
from dualjax.io import read_log, write_log
from dualjax.policy import Policy, load_policy
from dualjax.solve.minimise import minimise
from dualjax.solve.newton import newton
from dualjax.solve.solution import Solution, Status
from dualjax.workflows.fit import fit, fit_grid
from dualjax.workflows.pack import pack
from dualjax.workflows.reporting import write_report
from dualjax.workflows.tune import tune

__all__ = [
    "DualjaxWarning",
    "Explanation",
    "Importance",
    "InputError",
    "Log",
    "Policy",
    "Solution",
    "Status",
    "audit",
    "compare",
    "evaluate",
    "explain",
    "fit",
    "fit_grid",
    "importance",
    "load_policy",
    "losses",
    "minimise",
    "models",
    "newton",
    "ope",
    "pack",
    "read_log",
    "recipe",
    "sim",
    "tune",
    "write_log",
    "write_report",
]
