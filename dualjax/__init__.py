"""Recommendation policies from logged bandit feedback."""

from dualjax import losses, models, sim
from dualjax.errors import DualjaxWarning, InputError
from dualjax.fitting import fit, fit_grid, pack
from dualjax.io import read_log, write_log
from dualjax.log import Log
from dualjax.policy import Policy, load_policy

__all__ = [
    "DualjaxWarning",
    "InputError",
    "Log",
    "Policy",
    "fit",
    "fit_grid",
    "load_policy",
    "losses",
    "models",
    "pack",
    "read_log",
    "sim",
    "write_log",
]
