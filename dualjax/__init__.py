"""Recommendation policies from logged bandit feedback."""

from dualjax import losses, models, ope, sim
from dualjax.base.errors import DualjaxWarning, InputError
from dualjax.data.log import Log
from dualjax.fitting import fit, fit_grid, pack
from dualjax.io import read_log, write_log
from dualjax.ope.evaluation import evaluate
from dualjax.policy import Policy, load_policy
from dualjax.tuning import tune

__all__ = [
    "DualjaxWarning",
    "InputError",
    "Log",
    "Policy",
    "evaluate",
    "fit",
    "fit_grid",
    "load_policy",
    "losses",
    "models",
    "ope",
    "pack",
    "read_log",
    "sim",
    "tune",
    "write_log",
]
