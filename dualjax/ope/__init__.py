"""Off-policy estimators as per-event values, and their intervals. Arrays in, numbers out.

>>> feedback = Feedback(reward=[1, 0, 0, 1], propensity=[0.5] * 4, target=[1, 0, 1, 0.5])
>>> estimate(snips(feedback)).value
0.6
"""

from dualjax.ope.estimators import (
    Feedback,
    Values,
    beta_ips,
    cab,
    dm,
    dr,
    implicit_exploration,
    ips,
    log_smoothing,
    log_smoothing_bound,
    shrinkage_dr,
    sndr,
    snips,
    subgaussian_dr,
    subgaussian_ips,
    switch_dr,
)
from dualjax.ope.intervals import Estimate, estimate, slope
from dualjax.ope.result import Evaluation

__all__ = [
    "Estimate",
    "Evaluation",
    "Feedback",
    "Values",
    "beta_ips",
    "cab",
    "dm",
    "dr",
    "estimate",
    "implicit_exploration",
    "ips",
    "log_smoothing",
    "log_smoothing_bound",
    "shrinkage_dr",
    "slope",
    "sndr",
    "snips",
    "subgaussian_dr",
    "subgaussian_ips",
    "switch_dr",
]
