"""The command's grammar. Most flags pass straight to the library, under the same names."""

import argparse
import sys
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import fields
from importlib import metadata
from typing import Any, NoReturn, TypeAlias

from dualjax import models
from dualjax.base.errors import InputError, check_choice
from dualjax.base.options import SCALES, SOLVERS
from dualjax.cli.lazy import built_in, sim, tuning
from dualjax.io.containers.opening import source_name
from dualjax.serving.exploration import EXPLORATIONS

Flag: TypeAlias = tuple[Callable[[str], object], str]  # its type and its help

SOURCES = "a file, a folder, a pattern, several of those, or - for standard input"
VW_FORMATS = "cb, cb_eval, cb_adf or ccb"
FILE: dict[str, Flag] = {
    "encoding": (str, "of text files that are not UTF-8"),
    "format": (str, f"csv, tsv, json, parquet or excel; or Vowpal Wabbit's {VW_FORMATS}"),
}
SIDE_TABLES: dict[str, Flag] = {
    "items": (str, "a file with a row for each item_id, and its features"),
    "candidates": (str, "a file with a row for each request_id and item_id that may be shown"),
}
READER: dict[str, Flag] = {
    **SIDE_TABLES,
    "outcomes": (tuple, "files of clicks or orders to join, each as FILE or NAME=FILE; or columns"),
    "window": (str, "in which outcomes count, as 6h or clicks=1h,orders=2d (default: by delays)"),
    "until": (str, "the time up to which outcomes are known (default: where the files end)"),
    "action": (str, "the column of shown items"),
    "reward": (str, "the column of clicks or rewards, or a sum such as 'click + 20*purchase'"),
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
    "features": (list, "the feature columns (default: all others but ids and the time)"),
    "ignore": (list, "columns to leave out"),
    "categorical": (list, "features whose values are names, even if they look like numbers"),
    "sets": (list, "features whose cells list tags or ids"),
    "text": (list, "features whose cells are words"),
    "text_model": (str, "a sentence model for texts: a name on Hugging Face, or a folder"),
    "n_items": (int, "item ids are positions in a catalogue of this size"),
    "item_labels": (bool, "item ids are only labels, however large or far apart"),
    "time": (str, "the column that orders the events"),
    "weight_kind": (str, "count or sampling (default: the audit decides)"),
    "trust": (list, "columns or checks on which you overrule the audit"),
    "parts": (str, "a folder in which to keep a large log in parts, for this run and later ones"),
    "workers": (str, "for a large log: a number of processes, or a Dask scheduler's address"),
    "condense": (bool, "use only a sample of a large log, which needs no disk"),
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
    "solver": (str, f"{', '.join(SOLVERS)}, or an optax optimiser such as adamw, or module:name"),
    "max_iterations": (int, "of a fit without minibatches"),
    "precondition": (bool, "such a fit; by default if it has a penalty, and is linear in counts"),
    "warm_start": (bool, "a grid's members from each other; by default if penalised and convex"),
    "devices": (int, "how many share the rows of a fit without minibatches"),
    "epochs": (int, "the most passes of minibatch training"),
    "batch_size": (int, "events in a minibatch"),
    "learning_rate": (float, "of minibatch training, or of an optax optimiser"),
    "holdout": (float, "the share of users on which minibatch training stops early"),
    "negatives": (int, "items in a sampled softmax"),
    "progress": (bool, "show a progress bar"),
}
VERDICT = (
    *("epsilon", "estimators", "level", "estimate_propensity", "seed"),
    *("by", "periods", "sequential", "groups"),
)


def fit_flags() -> dict[str, Flag]:
    """`FIT`, which gains the hyperparameters of any other method."""
    for method in built_in.METHODS.values():
        for name in method.hparams:
            FIT.setdefault(name, (float, f"of {method.name}"))
    return FIT


def world_flags() -> dict[str, Flag]:
    return {
        "world_seed" if field.name == "seed" else field.name: (
            int if field.default is None else type(field.default),
            "" if field.default in (None, False) else f"(default {field.default})",
        )
        for field in fields(sim.World)
    }


def option_names() -> tuple[str, ...]:
    """What the library's messages may name as `option=`."""
    return (*READER, *FIT, *VERDICT, "item_features", "checkpoint", "accept", "rows")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    flags = parser(sys.argv if argv is None else argv).parse_args(argv)
    if hasattr(flags, "log"):  # `files` are read, and `log` is what messages call them
        flags.files, flags.log = flags.log, source_name(flags.log)
    return flags


def given(flags: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(flags, name)) is not None}


def candidates(flags: argparse.Namespace) -> dict[str, dict[str, Any]] | None:
    """What `tune` takes: each method's default grid, overridden by the flags that it reads."""
    settings = given(flags, fit_flags())
    if flags.method is None and not settings:
        return None
    grids = {}
    for method in tuning.DEFAULT_METHODS if flags.method is None else flags.method:
        check_choice("method", method, built_in.METHODS)
        takes = built_in.METHODS[method].takes
        taken = {name: v for name, v in settings.items() if takes(name) or name == "progress"}
        grids[method] = tuning.default_grid(method) | taken
    for name in settings:
        if not any(name in grid for grid in grids.values()):
            raise InputError(f"none of the methods ({', '.join(grids)}) takes {name}=")
    return grids


def parser(words: Container[str] | None = None) -> argparse.ArgumentParser:
    """With `words`, only the commands among them get their flags."""
    about = "Learn recommendation policies from logged bandit feedback."
    top = _Parser(prog="dualjax", description=about, allow_abbrev=False)
    top.add_argument("--version", action="version", version=_version())
    choices = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, declare, about in (
        ("inspect", _inspect, "describe a log or a policy"),
        ("audit", _audit, "look for what could mislead a fit or a verdict on a log"),
        ("fit", _fit, "learn a policy from a log"),
        ("update", _update, "add a new log to a policy, without the earlier ones"),
        ("rules", _rules, "store exclusions, pins, boosts and caps with a policy"),
        ("tune", _tune, "choose a method from a log alone, and judge the choice"),
        ("evaluate", _evaluate, "estimate whether a policy beats the one that made a log"),
        ("recommend", _recommend, "print row, rank, item and score as CSV"),
        ("explain", _explain, "say what matters to a policy, or why it chose an item"),
        ("simulate", _simulate, "write a log from the simulator"),
    ):
        command = choices.add_parser(name, help=about, description=about, allow_abbrev=False)
        if words is None or name in words:
            declare(command)
    return top


def _inspect(command: argparse.ArgumentParser) -> None:
    _add(command, "json", bool, "print JSON")
    _own_model(command)
    _logs(command, "FILE", "a log or a policy")


def _audit(command: argparse.ArgumentParser) -> None:
    _add(command, "policy", str, "also look for the rows that this policy was trained on")
    _add(command, "json", bool, "print JSON")
    _own_model(command)
    _logs(command)


def _fit(command: argparse.ArgumentParser) -> None:
    about = f"auto by default: {', '.join(built_in.METHODS)}"
    _add(command, "method", str, about, default="auto")
    _add(command, "out", str, "the policy file to write", required=True, metavar="POLICY")
    _add(command, "seed", int, "of everything random", default=0)
    _add(command, "estimate_propensity", bool, "from a model of the logging policy")
    _add(command, "checkpoint", str, "a file from which a minibatch fit resumes", metavar="FILE")
    _add(command, "item_features", str, "[items, features], for low_rank", metavar="FILE.npy")
    _logs(command)
    _group(command, "settings of the method", fit_flags())


def _update(command: argparse.ArgumentParser) -> None:
    _rewritten_policy(command)
    about = "the share of their weight that earlier events lose"
    _add(command, "forget", float, about, default=0.0)
    about = "a change that is real: `level` for the rewards, `gap` or a column; may be repeated"
    _add(command, "accept", str, about, action="append", default=[], metavar="NAME")
    _own_model(command)
    _logs(command)


def _rules(command: argparse.ArgumentParser) -> None:
    _rewritten_policy(command)
    command.add_argument("rules", metavar="RULES", help="TOML or JSON; they replace any others")
    _add(command, "items", str, "a table with the items' columns that rules read", metavar="FILE")
    _group(command, "reading the items", {"encoding": FILE["encoding"]})
    _own_model(command)


def _tune(command: argparse.ArgumentParser) -> None:
    _add(command, "method", _listed(str), "the candidates, with commas between", action="extend")
    _add(command, "out", str, "save the chosen policy, fitted to the whole log", metavar="POLICY")
    about = f"the first by default: {', '.join(tuning.RANKERS)} or MODULE:NAME"
    _add(command, "estimator", str, about)
    _add(command, "n_folds", int, "of the cross-validation (default 3)", default=3)
    _add(command, "test_share", float, "of users kept for the verdict (default 0.3)", default=0.3)
    _verdict_flags(command)
    grid: dict[str, Flag] = {
        name: (kind if kind is bool else _listed(kind), about)
        for name, (kind, about) in fit_flags().items()
    }
    _group(command, "settings to try, with commas between, for the methods that take them", grid)


def _evaluate(command: argparse.ArgumentParser) -> None:
    about = "a policy file, uniform, or an [events, items] table of probabilities as .npy or .csv"
    _add(command, "policy", str, f"{about}; repeat it to compare", required=True, action="append")
    _add(command, "epsilon", float, "how often the policy shows a random item", default=0.0)
    about = "besides ips, snips, dm and dr (default: all); your own as MODULE:NAME"
    _add(command, "estimators", _listed(str), about)
    _add(command, "level", float, "of the intervals (default 0.95)", default=0.95)
    _add(command, "by", str, "also judge each value of this column", metavar="COLUMN")
    _add(command, "rule_costs", bool, "compare the policy with itself less each of its rules")
    _add(command, "periods", int, "also judge so many periods of the log")
    _add(command, "sequential", bool, "a verdict that may be looked at every day")
    about = "for mips and offcem: a column of the log, or a table of each item_id and its group"
    _add(command, "groups", str, about, metavar="COLUMN|FILE")
    _add(command, "progress", bool, "show a progress bar on a large log", default=None)
    _own_model(command)
    _verdict_flags(command)


def _recommend(command: argparse.ArgumentParser) -> None:
    _add(command, "k", int, "items for each row (default 1)", default=1)
    _add(command, "epsilon", float, "the share of rows that get random items; adds propensities")
    about = f"explore by {', '.join(EXPLORATIONS)}; adds propensities and the contexts' columns"
    _add(command, "method", str, about)
    _add(command, "temperature", float, "above 1, a --method explores more", default=1.0)
    _add(command, "seed", int, "of the exploration (default: different on every run)")
    _contexts(command)


def _explain(command: argparse.ArgumentParser) -> None:
    _add(command, "rows", _listed(int), "explain these rows, counted from 0", metavar="A,B")
    _add(command, "k", int, "explain so many of each row's best items")
    _add(command, "item", str, "explain this item instead, whatever its rank", metavar="ID")
    printed = command.add_mutually_exclusive_group()
    _add(printed, "csv", bool, "print all terms as CSV")
    _add(printed, "json", bool, "print all terms as JSON")
    _add(command, "plot", str, "also write a figure: .png, .svg or .pdf", metavar="FILE")
    _add(command, "seed", int, "of the sample of rows, for what matters overall", default=0)
    _contexts(command)


def _simulate(command: argparse.ArgumentParser) -> None:
    place = command.add_mutually_exclusive_group(required=True)
    _add(place, "out", str, "as CSV, .gz or .parquet", metavar="LOG")
    about = "instead, a feed's impressions.csv, clicks.csv and purchases.csv"
    _add(place, "feed", str, about, metavar="FOLDER")
    about = "of the feed: one day's number from 1, or the first and the last (default 1,7)"
    _add(command, "days", _listed(int), about, metavar="N,N")
    about = f"a policy file, or {', '.join(sim.policies.LOGGERS)} or skyline (default uniform)"
    _add(command, "policy", str, about, default="uniform")
    _add(command, "epsilon", float, "how often a learnt policy shows a random item", default=0.0)
    _add(command, "n_users", int, "(default 1000; in a feed, 5000 a day)")
    _add(command, "seed", int, "of the users", default=0)
    _add(command, "distributions", bool, "also log the probability of every item")
    _own_model(command)
    _group(command, "the world", world_flags())


def _logs(command: argparse.ArgumentParser, name: str = "LOG", about: str = SOURCES) -> None:
    command.add_argument("log", metavar=name, nargs="+", help=about)
    about = "write the log's unusable rows, each with its place and cause"
    _add(command, "set_aside", str, about, metavar="FILE.csv")
    _group(command, "reading the log", READER)


def _contexts(command: argparse.ArgumentParser) -> None:
    command.add_argument("policy", metavar="POLICY")
    command.add_argument("contexts", metavar="CONTEXTS")
    _group(command, "reading the contexts", SIDE_TABLES | FILE)
    _own_model(command)


def _rewritten_policy(command: argparse.ArgumentParser) -> None:
    command.add_argument("policy", metavar="POLICY")
    about = "the policy file to write, which may be the same"
    _add(command, "out", str, about, required=True, metavar="POLICY")


def _own_model(command: argparse.ArgumentParser) -> None:
    about = "for a policy of your own model: its class, or an instance of it"
    _add(command, "model", str, about, metavar="MODULE:NAME")


def _verdict_flags(command: argparse.ArgumentParser) -> None:
    _add(command, "json", bool, "print JSON")
    _add(command, "report", str, "also write a report with plots", metavar="FILE.html")
    _add(command, "estimate_propensity", bool, "from a model of the logging policy")
    _add(command, "seed", int, "of the folds and the resampling", default=0)
    _logs(command)


def _group(command: argparse.ArgumentParser, title: str, flags: dict[str, Flag]) -> None:
    group = command.add_argument_group(title)
    for name, (kind, about) in flags.items():
        if kind is list:
            _add(group, name, _listed(str), about, action="extend", metavar="A,B")
        elif kind is tuple:
            _add(group, name, str, about, action="extend", nargs="+", metavar="FILE")
        elif name == "intercept":
            group.add_argument("--intercept", action=argparse.BooleanOptionalAction, help=about)
        else:
            _add(group, name, kind, about, default=None)


def _add(
    command: argparse._ActionsContainer, name: str, kind: Any, about: str, **details: Any
) -> None:
    """A flag that may be spelt with dashes or with underscores."""
    spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
    how = {"action": "store_true"} if kind is bool else {"type": kind}
    if kind in (int, float):
        how["metavar"] = "N" if kind is int else "X"
    command.add_argument(*spellings, dest=name, help=about, **how | details)


def _listed(kind: Any) -> Callable[[str], list[Any]]:
    def values(text: str) -> list[Any]:
        return [kind(part.strip()) for part in text.split(",") if part.strip()]

    values.__name__ = f"list of {kind.__name__}"  # argparse puts it in its message
    return values


def _version() -> str:
    try:
        return metadata.version("dualjax")
    except metadata.PackageNotFoundError:
        return "unknown: dualjax is not installed"
