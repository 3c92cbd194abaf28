"""The parts that `auto` is made of, to rearrange or to replace one by one.

>>> posed = recipe.pose(log)
>>> members = recipe.walk(posed, "linear", prior="adapted")
>>> mine = recipe.with_posterior(recipe.blend(posed, members), log)
"""

from dualjax.learners.blending import blend
from dualjax.learners.encoders import kernel_features, scaling
from dualjax.learners.evidence import regression
from dualjax.learners.laplace import with_posterior
from dualjax.learners.pair_regression import pair_regression
from dualjax.learners.paths import Member, walk
from dualjax.learners.posing import Posed, pose
from dualjax.learners.returning import with_users

__all__ = [
    "Member",
    "Posed",
    "blend",
    "kernel_features",
    "pair_regression",
    "pose",
    "regression",
    "scaling",
    "walk",
    "with_posterior",
    "with_users",
]
