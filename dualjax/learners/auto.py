"""The default learner."""

from collections.abc import Mapping

from dualjax.learners.design import plain_design
from dualjax.learners.latent import to_policy
from dualjax.learners.regression import is_logistic, regress
from dualjax.log import Log
from dualjax.options import Options
from dualjax.policy import Policy


def auto(log: Log, options: Options, hparams: Mapping[str, float]) -> Policy:
    design = plain_design(log, options.seed)
    return to_policy(design, regress(design.log, design.prior, is_logistic(log)))
