"""The flags that pass straight to the library, under the names that it gives them."""

import argparse
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any, TypeAlias

from dualjax import models
from dualjax.base.errors import InputError, check_choice
from dualjax.base.options import SCALES, SOLVERS
from dualjax.evaluation.judging import EvaluateOptions
from dualjax.sim import World
from dualjax.workflows.built_in import METHODS
from dualjax.workflows.tune import DEFAULT_METHODS, default_grid

Flag: TypeAlias = tuple[Callable[[str], object], str]  # its type and its help

FILE: dict[str, Flag] = {
    "encoding": (str, "of a text file, where it cannot be told from the bytes"),
    "format": (
        str,
        "csv, tsv, json, parquet or excel; or Vowpal Wabbit's cb, cb_eval, cb_adf or ccb",
    ),
}
SIDE_TABLES: dict[str, Flag] = {
    "items": (str, "a file with a row for each item_id, and its features"),
    "candidates": (str, "a file with a row for each request_id and item_id that may be shown"),
}
READER: dict[str, Flag] = {
    **SIDE_TABLES,
    "action": (str, "the column of shown items"),
    "reward": (str, "the column of clicks or rewards"),
    "cost": (str, "the column of an outcome to minimise, in place of a reward"),
    "propensity": (str, "the column of the shown item's probability"),
    "user": (str, "the column of user ids"),
    "weight": (str, "the column of how many events a row stands for"),
    "allowed": (str, "the column of items that could have been shown"),
    "view": (str, "the column of viewed items, in a stream"),
    "request": (str, "the column of request ids"),
    "position": (str, "the column of slots on a page"),
    "page_reward": (str, "the column of a page's one reward, in place of each slot's"),
    "propensity_kind": (str, "on pages: marginal (the default), conditional or list"),
    "features": (list, "the feature columns (default: all others but ids and timestamps)"),
    "ignore": (list, "columns to leave out"),
    "categorical": (list, "features whose values are names, even if they look like numbers"),
    "n_items": (int, "item ids are positions in a catalogue of this size"),
    "item_labels": (bool, "item ids are only labels, however large or far apart"),
    "time": (str, "the column that orders the events"),
    "weight_kind": (str, "count or sampling (default: the audit decides)"),
    "trust": (list, "columns or checks on which you overrule the audit"),
    **FILE,
}
FIT: dict[str, Flag] = {
    "alpha": (float, "the likelihood's share of a Dual Bandit"),
    "svp": (float, "the weight of POEM's variance penalty"),
    "clip": (float, "the largest importance weight"),
    "baseline": (float, "what banditnet deducts from rewards"),
    "iml": (float, "the weight of imitation in pil_iml"),
    "k": (float, "the length of top_k's lists"),
    "smoothing": (float, "of log_smoothing"),
    "power": (float, "of exp_smoothing"),
    "ridge": (float, "of pessimistic_ridge"),
    "pessimism": (float, "of pessimistic_ridge"),
    "l2": (float, "the weight of a penalty on squared weights"),
    "prior": (float, "the standard deviation of a Gaussian prior on weights"),
    "model": (str, ", ".join(models.TRAINED)),
    "rank": (int, "the width of a low_rank or mlp model"),
    "intercept": (bool, "a bias for each item"),
    "pretrain": (bool, "start a low_rank model from organic views"),
    "scale": (str, f"of the features: {', '.join(SCALES)}"),
    "decay": (float, "what each view does to the weight of earlier ones"),
    "embedding": (int, "reduce the features to this many"),
    "solver": (str, ", ".join(SOLVERS)),
    "max_iterations": (int, "of L-BFGS"),
    "epochs": (int, "the most passes of minibatch training"),
    "batch_size": (int, "events in a minibatch"),
    "learning_rate": (float, "of minibatch training"),
    "holdout": (float, "the share of users on which minibatch training stops early"),
    "negatives": (int, "items in a sampled softmax"),
    "progress": (bool, "show a progress bar"),
}
FIT |= {  # a new method's hyperparameters
    name: (float, f"of {method.name}")
    for method in METHODS.values()
    for name in method.hparams
    if name not in FIT
}
WORLD: dict[str, Flag] = {
    "world_seed" if field.name == "seed" else field.name: (
        int if field.default is None else type(field.default),
        "" if field.default in (None, False) else f"(default {field.default})",
    )
    for field in fields(World)
}
VERDICT = tuple(field.name for field in fields(EvaluateOptions))
# What the library's messages may name as `option=`.
OPTIONS = (*READER, *FIT, *VERDICT, "item_features", "checkpoint")


def given(flags: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(flags, name)) is not None}


def candidates(flags: argparse.Namespace) -> dict[str, dict[str, Any]] | None:
    """What `tune` takes: each method's default grid, overridden by the flags that it reads."""
    settings = given(flags, FIT)
    if flags.method is None and not settings:
        return None
    grids = {}
    for method in DEFAULT_METHODS if flags.method is None else flags.method:
        check_choice("method", method, METHODS)
        takes = METHODS[method].takes
        taken = {name: v for name, v in settings.items() if takes(name) or name == "progress"}
        grids[method] = default_grid(method) | taken
    for name in settings:
        if not any(name in grid for grid in grids.values()):
            raise InputError(f"none of the methods ({', '.join(grids)}) takes {name}=")
    return grids
