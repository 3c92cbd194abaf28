"""The sweep's flags, checked before any work starts. With none given, it runs the quick study."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from absl import flags

from dualjax.base.errors import InputError, check_choice, check_count
from dualjax.data.encoder import SCALES
from dualjax.data.log import MAX_EVENTS
from dualjax.learners.initial import check_size
from dualjax.learners.methods import METHODS, PAPER_METHODS, TUNED
from dualjax.learners.options import MODELS, SOLVERS, Options
from dualjax.losses import Loss
from dualjax.losses.objective import check_hparam
from dualjax.sim import World, recogym
from dualjax.sim.policies import LOGGERS
from dualjax.sim.users import MAX_USERS
from experiments.studies import rivals

GRIDS = {
    "alpha": "0.8,0.95,0.99",
    "svp": "0.1,0.5,1.5",
    "iml": "0,0.05,0.25",
    "baseline": "0,0.125,0.5",
    "pessimism": "0,0.1,0.3",
}
WORLD_FIELDS = [field for field in fields(World) if field.name not in ("n_items", "seed")]
OPTION_FLAGS = {
    "model": MODELS,
    "scale": SCALES,
    "solver": SOLVERS,
    "intercept": bool,
    "pretrain": bool,
    "decay": float,
    "embedding": int,
    "rank": int,
    "max_iterations": int,
    "epochs": int,
    "batch_size": int,
    "learning_rate": float,
    "negatives": int,
    "l2": float,
    "prior": float,
}
INCIDENTAL = ("dry_run", "workers", "scheduler", "cache_dir")  # flags that change no result
REFERENCES = ("logging", "skyline")  # rows of every result table
MAX_SWEEP_CELLS = 100_000


@dataclass(frozen=True)
class Protocol:
    """What every result in one folder has in common."""

    simulator: str
    world: dict[str, Any]  # the settings of `World`, but for `n_items`
    options: dict[str, Any]  # for the methods that are losses
    test_users: int
    tune_users: int


class _List(flags.ArgumentParser):
    def __init__(self, convert: Callable[[str], Any]) -> None:
        self.convert = convert

    def parse(self, argument: str) -> list[Any]:
        parts = [part.strip().lower() for part in argument.split(",") if part.strip()]
        if not parts:
            raise ValueError("the list is empty")
        return list(dict.fromkeys(map(self.convert, parts)))


def add_flag(values: flags.FlagValues, name: str, kind: Any, default: Any, text: str) -> None:
    """`kind` is a type, a list of one type, or a tuple of choices."""
    if isinstance(kind, list):
        flags.DEFINE(_List(kind[0]), name, default, text, values, flags.ListSerializer(","))
    elif isinstance(kind, tuple):
        text = f"{text}: {', '.join(kind)}"
        flags.DEFINE_enum(name, default, kind, text, values, case_sensitive=False)
    else:
        definers: dict[Any, Any] = {int: flags.DEFINE_integer, float: flags.DEFINE_float}
        definers |= {bool: flags.DEFINE_boolean, str: flags.DEFINE_string}
        definers[kind](name, default, text, flag_values=values)


def define() -> flags.FlagValues:
    """Flags of its own for each call, so that importing this clashes with nobody's."""
    values = flags.FlagValues()
    add = partial(add_flag, values)
    add("n_items", [int], "10", "catalogue sizes")
    add("logging", [str], "popularity", f"logging policies: {', '.join(LOGGERS)}")
    add("train_users", [int], "1000,2000,4000", "sizes of the training log")
    add("methods", [str], ",".join(PAPER_METHODS), ", ".join([*METHODS, *rivals.RIVALS]))
    add("seeds", int, 3, "how many times to repeat each run, with new users")
    add("test_users", int, 10_000, "users in each A/B test")
    for name, default in GRIDS.items():
        add(name, [float], default, "one value fixes it; several are tuned")
    add("tune_only", [str], None, "more methods to tune, which get no final runs")
    add("tune_users", int, 2000, "size of the logs to tune on, whose users are in no other run")
    add("tune_seeds", int, 2, "how many such logs")
    add("simulator", ("jax", "recogym"), "jax", "where logs and A/B tests come from")
    add("world_seed", int, 42, "seed of the items' factors")
    for field in WORLD_FIELDS:
        kind = int if field.default is None else type(field.default)
        add(field.name, kind, field.default, "a setting of the world; see docs/simulator.md")
    for name, choices in OPTION_FLAGS.items():
        add(name, choices, None, "for the methods that are losses (docs/methods.md)")
    add("log", str, None, "tune on this log file instead of in the simulator")
    add("output_dir", str, "results/quick", "where results go, and where a sweep resumes from")
    add("dry_run", bool, False, "list the work that is left, and do none")
    add("workers", int, None, "cells to run at once (default: one per core)")
    add("scheduler", str, None, "address of a Dask scheduler to run the cells on")
    add("cache_dir", str, None, "for compiled programs (default: ~/.cache/dualjax), or 'none'")
    return values


def check(values: flags.FlagValues) -> Protocol:
    given: dict[str, Any] = values.flag_values_dict()
    world = {"seed": values.world_seed} | {field.name: given[field.name] for field in WORLD_FIELDS}
    options = {name: given[name] for name in OPTION_FLAGS if given[name] is not None}
    for name in values.logging:
        check_choice("--logging", name, LOGGERS)
    for name in values.methods:
        check_choice("--methods", name, [*METHODS, *rivals.RIVALS])
        rivals.check_installed(name)
    for name in values.tune_only or ():
        check_choice("--tune_only", name, TUNED)
    for name in ("seeds", "tune_seeds", "workers"):
        if given[name] is not None:
            check_count(f"--{name}", given[name], 1, 10_000)
    check_count("--test_users", values.test_users, 2, MAX_USERS)
    check_count("--world_seed", values.world_seed, 0, 2**32 - 1)
    for name in [*GRIDS, "l2", "prior"]:
        for value in given[name] if name in GRIDS else [options.get(name, 1)]:
            if not math.isfinite(check_hparam(f"--{name}", value)):
                raise InputError(f"--{name} must be finite, not {value}")
    structure = Options(**{k: v for k, v in options.items() if k not in ("l2", "prior")})
    if structure.negatives and structure.solver == "lbfgs":
        raise InputError("--negatives needs --solver=minibatch")
    is_recogym = values.simulator == "recogym"
    for n_items in values.n_items:
        check_count("--n_items", n_items, 2, recogym.MAX_RECOGYM_ITEMS if is_recogym else 10**6)
        per_user = World(n_items, **world).recommendations_per_user
        most = min(int(MAX_EVENTS / per_user), 2**16 if is_recogym else MAX_USERS)
        check_count("--tune_users", values.tune_users, 1, most)
        for n_users in values.train_users:
            check_count("--train_users", n_users, 1, most)
        if any(isinstance(METHODS.get(name), Loss) for name in values.methods):
            check_size(n_items, n_items, structure)
    lists = values.n_items, values.logging, values.train_users
    if (n_cells := values.seeds * math.prod(map(len, lists))) > MAX_SWEEP_CELLS:
        raise InputError(f"the sweep has {n_cells:,} cells, and the limit is {MAX_SWEEP_CELLS:,}")
    if is_recogym:
        recogym.load()
    return Protocol(values.simulator, world, options, values.test_users, values.tune_users)
