"""Runs the benchmarks, each in a process of its own.

python -m experiments.bench [--only=grid,simulator]
"""

import importlib
import os
import platform
from collections.abc import Sequence
from importlib.metadata import version

from absl import flags

from dualjax.base.backend import cores
from dualjax.base.errors import check_choice
from experiments.bench.measure import apart, report
from experiments.runner import flagfiles, sweep_flags
from experiments.studies import rivals

SECTIONS = {
    "grid": "fits",
    "regularised": "fits",
    "single": "fits",
    "limits": "fits",
    "simulator": "simulators",
    "users": "growth",
    "items": "growth",
    "worlds": "growth",
    "negatives": "growth",
    "serving": "growth",
    "auto": "growth",
    "columns": "growth",
    "outcomes": "joining",
    "cold": "commands",
}


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    sweep_flags.add_flag(values, "only", [str], ",".join(SECTIONS), "which to run")
    for name in flagfiles.parse(values, argv, __doc__).only:
        check_choice("--only", name, SECTIONS)
    rivals.check_installed("sklearn_ipw")
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "scikit-learn", "scipy"))
    print(f"{cores()} cores ({platform.machine()}); {versions}", flush=True)
    for name in values.only:
        print(f"\n{name}", flush=True)
        apart(report, getattr(importlib.import_module(f"experiments.bench.{SECTIONS[name]}"), name))


if __name__ == "__main__":
    flagfiles.run(main)
