"""Off-policy estimators as per-event values, and their intervals. Arrays in, numbers out.

They work under `jit`, `vmap` and `grad`, so that an estimator can be a loss.

>>> ope.estimate(ope.snips(feedback)).value
0.6
"""

from dualjax.ope.estimators import (
    beta_ips,
    cab,
    dm,
    dr,
    implicit_exploration,
    ips,
    log_smoothing,
    log_smoothing_bound,
    mips,
    offcem,
    shrinkage_dr,
    sndr,
    snips,
    subgaussian_dr,
    subgaussian_ips,
    switch_dr,
)
from dualjax.ope.feedback import Feedback, Values
from dualjax.ope.intervals import Estimate, estimate, slope
from dualjax.ope.list_estimators import (
    Pages,
    cascade_dr,
    item_position_ips,
    position_based,
    pseudo_inverse,
    reward_interaction_ips,
    whole_list_ips,
)
from dualjax.ope.result import Evaluation
from dualjax.ope.sequences import confidence_sequence

__all__ = [
    "Estimate",
    "Evaluation",
    "Feedback",
    "Pages",
    "Values",
    "beta_ips",
    "cab",
    "cascade_dr",
    "confidence_sequence",
    "dm",
    "dr",
    "estimate",
    "implicit_exploration",
    "ips",
    "item_position_ips",
    "log_smoothing",
    "log_smoothing_bound",
    "mips",
    "offcem",
    "position_based",
    "pseudo_inverse",
    "reward_interaction_ips",
    "shrinkage_dr",
    "slope",
    "sndr",
    "snips",
    "subgaussian_dr",
    "subgaussian_ips",
    "switch_dr",
    "whole_list_ips",
]
