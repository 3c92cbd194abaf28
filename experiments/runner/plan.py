"""What a sweep has to run, and the tables that its results make."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from absl import flags

from dualjax.learners.methods import TUNED
from experiments.runner.sweep_flags import GRIDS, REFERENCES

MEASURES = ("ctr", "status", "ctr_low", "ctr_high", "sampled_ctr", "clicks", "events")


class Cell(NamedTuple):
    """One log and one population of test users, which all of its runs share."""

    phase: str  # "tune" or "final"
    n_items: int
    logging: str
    train_users: int
    seed: int

    @property
    def name(self) -> str:
        return "-".join(map(str, self))

    @property
    def users_seed(self) -> int:
        """Tuning and the final runs never meet the same users."""
        return 2 * self.seed + (self.phase == "tune")


class Run(NamedTuple):
    method: str
    value: float | None = None  # of the method's tuned hyperparameter

    @property
    def hparams(self) -> dict[str, float]:
        return {} if self.value is None else {TUNED[self.method]: self.value}


Plan: TypeAlias = dict[Cell, list[Run]]
Results: TypeAlias = Mapping[Cell, Mapping[Run, Mapping[str, Any]]]


def tuning(values: flags.FlagValues) -> Plan:
    grids = {method: _grid(values, method) for method in values.methods + (values.tune_only or [])}
    runs = [Run(method, v) for method, grid in grids.items() if len(grid) > 1 for v in grid]
    cells = _cells(values, "tune", [values.tune_users], values.tune_seeds)
    return dict.fromkeys(cells, runs) if runs else {}


def final(values: flags.FlagValues, results: Results) -> Plan:
    """A value that is still to be tuned is NaN, which no stored run has."""
    tuned = tuning(values)

    def choose(n_items: int, logging: str, method: str) -> float | None:
        grid = _grid(values, method)
        if len(grid) == 1:
            return grid[0]
        done = [results.get(c, {}) for c in tuned if (c.n_items, c.logging) == (n_items, logging)]
        if not all(Run(method, value) in runs for runs in done for value in grid):
            return np.nan
        return max(grid, key=lambda v: sum(runs[Run(method, v)]["ctr"] or 0 for runs in done))

    runs = {
        setting: [*map(Run, REFERENCES), *(Run(m, choose(*setting, m)) for m in values.methods)]
        for setting in itertools.product(values.n_items, values.logging)
    }
    cells = _cells(values, "final", values.train_users, values.seeds)
    return {cell: runs[cell.n_items, cell.logging] for cell in cells}


def missing(plan: Plan, results: Results) -> Plan:
    left = {
        cell: [r for r in runs if r not in results.get(cell, {})] for cell, runs in plan.items()
    }
    return {cell: runs for cell, runs in left.items() if runs}


def cost(cell: Cell, runs: list[Run]) -> float:
    """Roughly proportional to the time it takes; only the progress bar relies on it."""
    return len(runs) * (1 + cell.train_users * min(cell.n_items + 10, 1000) / 100_000)


def table(plan: Plan, results: Results) -> pd.DataFrame:
    rows = [
        {**cell._asdict(), "method": run.method, **run.hparams, **results[cell][run]}
        for cell, runs in plan.items()
        for run in runs
    ]
    columns = ["n_items", "logging", "train_users", "method", "seed", *MEASURES]
    frame = pd.DataFrame(rows, columns=[*columns, *GRIDS, "loss", "iterations"])
    kinds = dict.fromkeys(["clicks", "events", "iterations"], "Int64") | {"ctr": "float64"}
    return frame.astype(kinds)


def _grid(values: flags.FlagValues, method: str) -> list[Any]:
    return getattr(values, TUNED[method]) if method in TUNED else [None]


def _cells(values: flags.FlagValues, phase: str, sizes: list[int], seeds: int) -> list[Cell]:
    product = itertools.product(values.n_items, values.logging, sizes, range(seeds))
    return [Cell(phase, *settings) for settings in product]
