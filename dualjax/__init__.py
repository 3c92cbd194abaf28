"""Recommendation policies from logged bandit feedback."""

from dualjax import losses, models, ope, sim
from dualjax.base.errors import DualjaxWarning, InputError
from dualjax.data.log import Log
from dualjax.io import read_log, write_log
from dualjax.serving.policy import Policy, load_policy
from dualjax.workflows.evaluation import evaluate
from dualjax.workflows.fitting import fit, fit_grid, pack
from dualjax.workflows.tuning import tune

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
