"""The parts that `auto` is made of, to rearrange or to replace one by one.

>>> folded = recipe.make_folds(log)
>>> fits = recipe.fit_path(folded, "linear", prior="adapted")
>>> mine = recipe.with_posterior(recipe.blend(folded, fits), log)
"""

from dualjax.auto.blending import blend
from dualjax.auto.features import kernel_features, scaling
from dualjax.auto.folds import FoldedLog, make_folds
from dualjax.auto.paths import PathFit, fit_path
from dualjax.auto.plan import Plan, plan
from dualjax.auto.policy_term import with_policy_term, with_posterior
from dualjax.auto.regression import regression
from dualjax.auto.users import with_users

__all__ = [
    "FoldedLog",
    "PathFit",
    "Plan",
    "blend",
    "fit_path",
    "kernel_features",
    "make_folds",
    "plan",
    "regression",
    "scaling",
    "with_policy_term",
    "with_posterior",
    "with_users",
]
