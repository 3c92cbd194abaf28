"""Each command on a small log, from a cold start: a new process, and no programs on disk."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special

from experiments.bench.measure import timed

N_ROWS, N_ITEMS = 3000, 10
COMMANDS = (  # in an order in which each finds its files
    "inspect monday.csv",
    "audit monday.csv",
    "fit monday.csv --out shop.policy",
    "evaluate tuesday.csv --policy shop.policy",
    "update shop.policy tuesday.csv --out newer.policy",
    "recommend shop.policy visitors.csv",
    "explain shop.policy visitors.csv",
    "tune monday.csv",
    "simulate --n-users 40 --out simulated.csv",
)


def cold() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        write_logs(Path(folder))
        for command in COMMANDS:
            seconds, programs = timed(partial(compiled_by, command, Path(folder)), 3)
            yield f"{command.split()[0]}: {seconds:.2f} s, {len(programs)} programs"


def write_logs(folder: Path) -> None:
    """Two days of a shop with two numbers and a category, and some visitors to serve."""
    for seed, name in enumerate(["monday.csv", "tuesday.csv"]):
        random = np.random.default_rng(seed)
        age, visits = random.normal(40, 12, N_ROWS).round(), random.poisson(3, N_ROWS)
        device = random.choice(["phone", "tablet", "desktop"], N_ROWS)
        visitors = pd.DataFrame({"age": age, "device": device, "visits": visits})
        item = random.integers(N_ITEMS, size=N_ROWS)
        score = 0.03 * (age - 40) * (item % 3 - 1) + 0.8 * (device == "phone") * (item < 3) - 2.5
        reward = random.binomial(1, special.expit(score))
        log = visitors.assign(action=item, propensity=1 / N_ITEMS, reward=reward)
        log.to_csv(folder / name, index=False)
    visitors[:100].to_csv(folder / "visitors.csv", index=False)


def compiled_by(command: str, folder: Path) -> list[str]:
    """Runs `dualjax COMMAND` there, and names the programs that it compiled."""
    done = subprocess.run(
        [sys.executable, "-c", _COUNTING, *command.split()],
        cwd=folder,
        env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "PYTHONPATH": _PATH},
        capture_output=True,
        text=True,
        check=True,
    )
    lines = (line.partition("compiled: ") for line in done.stderr.splitlines())
    # `negative` is the library's probe of XLA's options, once more for each that it lacks.
    return [name for before, _, name in lines if not before and name not in ("", "jit(negative)")]


_PATH = os.pathsep.join(map(os.path.abspath, sys.path))  # the folder changes
_COUNTING = """
import sys, wrapt
from dualjax.cli import main

def listen(event, seconds, fun_name="", **_):
    if event.endswith("backend_compile_duration"):
        sys.stderr.write(f"compiled: {fun_name}\\n")

def watch(jax):
    jax.monitoring.register_event_duration_secs_listener(listen)

wrapt.register_post_import_hook(watch, "jax")
sys.exit(main())
"""
