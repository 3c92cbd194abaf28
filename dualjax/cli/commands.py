"""Each command: read, call the library, print. Results go to stdout, and the rest to stderr."""

import os
import pkgutil
import sys
import zipfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import dualjax
from dualjax.base.atomic import atomic_write
from dualjax.base.errors import InputError, check_choice, check_count
from dualjax.cli.flags import FILE, READER, VERDICT, candidates, fit_flags, given, world_flags
from dualjax.cli.lazy import built_in, sim
from dualjax.cli.output import (
    as_csv,
    describe_run,
    print_ranking,
    say,
    show,
    show_facts,
    write_text,
)
from dualjax.data.log import Log
from dualjax.evaluation import auditing
from dualjax.evaluation.reading import reading_for
from dualjax.explaining import explanation, importance
from dualjax.explaining.plots import figure_format
from dualjax.io import Contexts, read_contexts, read_log
from dualjax.io.joins import open_side
from dualjax.io.layouts.probabilities import read_groups, read_probabilities
from dualjax.io.sheet import Sheet
from dualjax.policy import Policy, exploration_of
from dualjax.serving.engine import ranked

WITHOUT_JAX = ("inspect", "audit", "rules", "recommend", "explain")
TABLES = (".csv", ".tsv", ".txt", ".parquet", ".json", ".jsonl", ".xlsx")


def fit(flags: Namespace) -> None:
    check_choice("method", flags.method, built_in.METHODS)
    settings = given(flags, [*fit_flags(), "seed", "estimate_propensity", "checkpoint"])
    if flags.solver is not None:
        settings["solver"] = _named("--solver", flags.solver)
    if flags.item_features is not None:
        settings["item_features"] = _read_numbers(flags.item_features)
    log = _read(flags)
    with _naming(flags.log):
        [sound] = auditing.screened([log])
        policy = dualjax.fit(sound, flags.method, **settings)
    if policy.status == "failed":
        raise InputError(f"{flags.log}: the fit failed, so no policy was written")
    with _naming(flags.log):  # the command's user has no other way to get one
        policy = dualjax.recipe.with_posterior(policy, sound)
    policy.save(flags.out)
    describe_run(flags.log, log, flags.out, policy)


def tune(flags: Namespace) -> None:
    flags.solver = flags.solver and [_named("--solver", name) for name in flags.solver]
    methods, log = candidates(flags), _read(flags)
    options = given(flags, ["n_folds", "test_share", "estimate_propensity", "seed"])
    if flags.estimator is not None:
        options["estimator"] = {flags.estimator: _named("--estimator", flags.estimator)}
    with _naming(flags.log):
        tuning = dualjax.tune(log, methods, **options)
    _report(flags, tuning, log)
    if flags.out:
        tuning.policy.save(flags.out)
    describe_run(flags.log, log, flags.out or "chosen", tuning.policy)
    show(tuning, flags.json, spell_as_flags=False)  # its table lists settings, and is no advice


def audit(flags: Namespace) -> None:
    policy = flags.policy and _load(flags.policy, flags.model)
    log = _read(flags, policy)
    with _naming(flags.log):
        found = auditing.audit(log, policy or None)
    describe_run(flags.log, log)
    show(found, flags.json)


def evaluate(flags: Namespace) -> None:
    if len(set(flags.policy)) < len(flags.policy):
        raise InputError("--policy names the same policy twice")
    if flags.rule_costs and len(flags.policy) > 1:
        raise InputError("--rule-costs takes one --policy")
    policies = {name: _read_target(name, flags.model, flags.encoding) for name in flags.policy}
    log, options = _read(flags, *policies.values()), given(flags, VERDICT)
    if flags.estimators is not None:
        options["estimators"] = {name: _named("--estimators", name) for name in flags.estimators}
    if flags.groups and Path(flags.groups).is_file():
        options["groups"] = read_groups(flags.groups, flags.encoding)
    with _naming(flags.log):
        if flags.rule_costs:
            result: Any = dualjax.rule_costs(log, *policies.values(), **options)  # type: ignore[arg-type]
        elif len(policies) > 1:
            result = dualjax.compare(log, policies, **options)
        else:
            result = dualjax.evaluate(log, *policies.values(), **options)
    if len(policies) == 1:
        [(name, policy)] = policies.items()
        [title] = result.evaluations if flags.rule_costs else [Path(name).name]
        policies = {title: policy}
    _report(flags, result, log, policies)
    describe_run(flags.log, log)
    show(result, flags.json)


def recommend(flags: Namespace) -> None:
    policy = _load(flags.policy, flags.model)
    check_count("k", flags.k)
    if flags.seed is not None:
        check_count("seed", flags.seed, 0, 2**63 - 1)
    contexts, items = _requests(flags, policy)
    epsilon = flags.epsilon if flags.method else flags.epsilon or 0.0
    exploration = exploration_of(policy, flags.method or "epsilon", epsilon, flags.temperature)
    scored = policy.ruled(contexts, None, items, None)
    k = min(flags.k, len(scored.items))
    ranking = ranked(scored, k, exploration, flags.seed)
    propensity = None if flags.epsilon is None and flags.method is None else "propensity"
    if policy.propensity_kind(k, exploration.method) == "conditional" and propensity:
        propensity = "conditional_propensity"
    print_ranking(ranking, scored.items, propensity, contexts.sheet if flags.method else None)


def rules(flags: Namespace) -> None:
    policy = _load(flags.policy, flags.model).with_rules(flags.rules, items=_items(flags))
    policy.save(flags.out)


def explain(flags: Namespace) -> None:
    policy = _load(flags.policy, flags.model)
    if flags.plot is not None:
        figure_format(flags.plot)  # a refusal comes before the work
    contexts, items = _requests(flags, policy)
    if (asked := given(flags, ["rows", "k", "item"])) or contexts.matrix.shape[0] == 1:
        found: Any = explanation.explain(policy, contexts, items=items, **asked)
    else:
        found = importance.importance(policy, contexts, seed=flags.seed)
    if flags.plot is not None:
        found.plot(flags.plot)
    if flags.csv:
        write_text(as_csv(found.to_frame().replace({np.nan: None})))
    else:
        show(found, flags.json, spell_as_flags=False)  # its names are the user's own


def update(flags: Namespace) -> None:
    policy = _load(flags.policy, flags.model)
    log = _read(flags, policy)
    with _naming(flags.log):
        policy = policy.update(log, forget=flags.forget, accept=flags.accept)
    policy.save(flags.out)
    describe_run(flags.log, log, flags.out, policy)


def simulate(flags: Namespace) -> None:
    if flags.feed is not None:
        return _simulate_feed(flags)
    if flags.days is not None:
        raise InputError("--days is for a --feed")
    settings = {name.removeprefix("world_"): v for name, v in given(flags, world_flags()).items()}
    logger, names = flags.policy, [*sim.policies.LOGGERS, "skyline"]
    if logger not in names and Path(flags.policy).exists():
        policy = _load(flags.policy, flags.model)
        settings.setdefault("n_items", policy.n_items)
        logger = sim.epsilon_greedy(policy, flags.epsilon)
    else:
        check_choice("policy file or name", logger, names)
        if flags.epsilon:
            raise InputError("--epsilon is for a policy file")
    options = given(flags, ["seed", "distributions"])
    n_users = 1000 if flags.n_users is None else flags.n_users
    log = sim.simulate(sim.World(**settings), logger, n_users, **options)
    dualjax.write_log(log, flags.out)
    describe_run(flags.out, log)


def _simulate_feed(flags: Namespace) -> None:
    names = {"n_items": "n_items", "n_users": "per_day", "world_seed": "seed"}
    others = given(flags, set(world_flags()) - set(names))
    if others or flags.policy != "uniform" or flags.epsilon or flags.distributions:
        raise InputError("a --feed takes only --days, --n-users, --n-items and the seeds")
    days = flags.days or [1, 7]
    check_count("the first of --days", days[0], 1, days[-1])
    feed = sim.Feed(**{names[name]: value for name, value in given(flags, names).items()})
    feed.write(flags.feed, days[0] - 1, days[-1], seed=flags.seed)
    say(f"{flags.feed}: impressions.csv, clicks.csv and purchases.csv")


def inspect(flags: Namespace) -> None:
    is_policy = not given(flags, READER) and _is_policy_file(flags.log)
    show_facts(_load(flags.log, flags.model) if is_policy else _read(flags), flags.json)


def _read(flags: Namespace, *policies: object) -> Log:
    is_sample_enough = flags.condense or flags.command in ("audit", "inspect", "tune")
    options = reading_for(policies, is_sample_enough and not flags.parts) | given(flags, READER)
    log = read_log(flags.files, progress=getattr(flags, "progress", None), **options)
    if flags.set_aside:
        with atomic_write(flags.set_aside) as file:
            file.write(as_csv(log.set_aside).encode(errors="replace"))
    return log


def _requests(flags: Namespace, policy: Policy) -> tuple[Contexts, Any]:
    """With the table of items, which is opened once if the rules read it too."""
    items = _items(flags) if policy.item_facts else flags.items
    sides = items, flags.candidates
    return read_contexts(flags.contexts, policy.encoder, sides=sides, **given(flags, FILE)), items


def _items(flags: Namespace) -> Sheet | None:
    return open_side(flags.items, "items", [], flags.encoding)


def _load(path: str, model: str | None) -> Policy:
    return dualjax.load_policy(path, model=None if model is None else _own("--model", model))


def _named(flag: str, name: str) -> Any:
    """One of our names stays as it is."""
    return _own(flag, name) if ":" in name else name


def _own(flag: str, reference: str) -> Any:
    """The user's own code, by its `module:name` in the working folder."""
    sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(reference)
    except Exception as error:  # whatever their module raises
        raise InputError(f"{flag} {reference}: {type(error).__name__}: {error}") from None


@contextmanager
def _naming(path: str) -> Iterator[None]:
    """A `Log` does not know its file, so refusals that speak of it are given the name here."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}" if "the log" in str(error) else str(error)) from None


def _read_target(name: str, model: str | None, encoding: str | None) -> Any:
    if name == "uniform":
        return name
    if _start(name).startswith(b"\x93NUMPY"):
        return _read_numbers(name)
    if _is_policy_file(name) or not set(Path(name.lower()).suffixes) & set(TABLES):
        return _load(name, model)
    return read_probabilities(name, encoding)


def _read_numbers(path: str) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(f"{path}: not a .npy file of numbers ({error})") from None


def _start(path: str) -> bytes:
    """Nothing, if the file cannot be read twice or at all: its reader will deal with that."""
    if not Path(path).is_file():
        return b""
    with open(path, "rb") as file:
        return file.read(8)


def _is_policy_file(path: str) -> bool:
    """A zip of arrays, unlike a workbook; or a damaged zip, which `load_policy` will explain."""
    if not _start(path).startswith(b"PK"):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(".npy") for name in archive.namelist())
    except zipfile.BadZipFile:
        return True


def _report(flags: Namespace, result: Any, log: Log, policies: Any = None) -> None:
    if flags.report:
        dualjax.write_report(result, flags.report, log, policies, name=Path(flags.log).name)
