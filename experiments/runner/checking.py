"""From the sweep's flags to a study and a request, with every fault named before any work."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from absl import flags

from dualjax.base.errors import InputError, check_choice, check_count
from dualjax.base.options import Options
from dualjax.data.log import MAX_EVENTS
from dualjax.fitting import starts
from dualjax.fitting.method import Method, check_range
from dualjax.losses.shrinkage import PENALTY_RANGES
from dualjax.sim import recogym
from dualjax.sim.data_sets import TASKS
from dualjax.sim.environment import Environment, Simulator
from dualjax.sim.users import MAX_USERS
from dualjax.workflows.built_in import METHODS
from dualjax.workflows.members import idle_options
from dualjax.workflows.probing import Shape
from experiments.runner import sources, versions
from experiments.runner.plan import GRIDS, Request, Setting, Value
from experiments.runner.sources import Source
from experiments.runner.study import KNOWN_METHODS, Study
from experiments.runner.sweep_flags import (
    OPTION_FLAGS,
    WORLD_FIELDS,
    name_or_reference,
    not_recorded,
)
from experiments.studies import rivals

MAX_SWEEP_CELLS = 100_000
MAX_CANDIDATES = 10_000  # of one method

Grid = dict[str, Sequence[Value]]


def check(values: flags.FlagValues, shape: Shape | None = None) -> tuple[Study, Request]:
    """`shape` is that of a user's own log, if the sweep runs on one."""
    _check_numbers(values)
    study, names = _study(values), list(dict.fromkeys([*values.methods, *(values.tune_only or ())]))
    with sources.importable(study.own_code):
        environments = _environments(values, study)
        sizes = {task: _sizes(values, each) for (_, task), each in environments.items()}
        shapes = [shape] if shape else [_shape(each, values) for each in environments.values()]
        grids: dict[str, Grid] = {name: _grid(values, study, name, shapes) for name in names}
        options = {name: _options(study, name, grids[name], shapes[0]) for name in names}
    for name in values.tune_only or ():
        if not grids[name]:
            raise InputError(f"--tune_only={name}: it has no hyperparameter to tune; add --hparam")
    for name in values.hparam or ():
        if not any(name in grid for grid in grids.values()):
            raise InputError(f"--hparam={name}: none of the methods ({', '.join(names)}) takes it")
    has_skyline = all("skyline" in each.policies for each in environments.values())
    references = [
        "logging",
        *["skyline"] * has_skyline,
        *["random"] * (study.environment == "real"),
    ]
    grids = {name: Grid() for name in references} | grids
    code = {name: code_of(name, study, grid) for name, grid in grids.items()}
    settings = [
        Setting(seed, n_items, logging, task)
        for seed, (n_items, task), logging in itertools.product(
            values.world_seed, environments, values.logging
        )
    ]
    counts = values.seeds, values.tune_users, values.tune_seeds
    world = {f"world_{n}": value for n, value in study.world.items() if value != values[n].default}
    fixed = {name: world | options.get(name, {}) for name in grids}
    # A phase of its own, so that no stored run which was tuned on the test people is taken for one.
    holds_out = any(hasattr(each, "validation") for each in environments.values())
    methods, phase = [*references, *values.methods], "validate" if holds_out else "tune"
    return study, Request(settings, sizes, *counts, methods, grids, code, fixed, phase)


def code_of(method: str, study: Study, grid: Mapping[str, Sequence[Value]]) -> str:
    """A digest of the method, and of the user's own model and environment that it runs with."""
    known = KNOWN_METHODS.get(method)
    own = [method, study.environment]
    if ":" in method or (known and known.loss):
        own += map(str, grid.get("model") or [study.options.get("model", "")])
    found = _collect(own)
    if known is not None:
        found |= sources.collect((known.loss or known.learner).__module__)
    return sources.digest(found)


def _collect(names: Sequence[str]) -> dict[str, Source]:
    found: dict[str, Source] = {}
    for reference in (name for name in names if ":" in name):
        module = sources.module_of(reference)
        with _prefixed(reference):
            found |= sources.collect(module)
    return found


def _check_numbers(values: flags.FlagValues) -> None:
    for name in ("seeds", "tune_seeds", "workers"):
        if values[name].value is not None:
            check_count(f"--{name}", values[name].value, 1, 10_000)
    check_count("--test_users", values.test_users, 2, MAX_USERS)
    for seed in values.world_seed:
        check_count("--world_seed", seed, 0, 2**32 - 1)
    for n_items in values.n_items:
        check_count("--n_items", n_items, 2, 10**6)
    lists = values.world_seed, values.n_items, values.logging, values.train_users
    if (n_cells := values.seeds * math.prod(map(len, lists))) > MAX_SWEEP_CELLS:
        raise InputError(f"the sweep has {n_cells:,} cells, and the limit is {MAX_SWEEP_CELLS:,}")
    for name in [*GRIDS, *PENALTY_RANGES]:
        given = getattr(values, name)
        for value in given if name in GRIDS else [] if given is None else [given]:
            if not math.isfinite(value):
                raise InputError(f"--{name} must be finite, not {value}")


def _study(values: flags.FlagValues) -> Study:
    unset = not_recorded(values)
    world = {f.name: getattr(values, f.name) for f in WORLD_FIELDS if f.name not in unset}
    options = {name: value for name in OPTION_FLAGS if (value := values[name].value) is not None}
    if "model" in options:
        options["model"] = name_or_reference(options["model"])
    environment = name_or_reference(values.environment)
    named = [*values.methods, *(values.tune_only or ()), environment, options.get("model", "")]
    named += map(str, (values.hparam or {}).get("model", ()))
    own = {name: source for name, source in _collect(named).items() if source.is_own}
    sizes = values.test_users, values.tune_users
    return Study(environment, world, options, *sizes, values.data_dir, own, versions.on_disk())


def _environments(values: flags.FlagValues, study: Study) -> dict[tuple[int, str], Environment]:
    """One for each size of catalogue, or each task: by that size and task."""
    is_real = study.environment == "real"
    if not is_real and (values.tasks or values.data_dir):
        raise InputError("--tasks and --data_dir need --environment=real")
    for name in ("n_items", "world_seed", *study.world):
        flag = values[name]
        if flag.value != flag.default and not study.environment_takes(name.removeprefix("world_")):
            argument = name.removeprefix("world_")
            raise InputError(f"--{name}: {study.environment} has no argument named {argument}")
    own_size = None if values["n_items"].present else study.default_n_items
    asked = values.n_items if own_size is None else [own_size]
    environments = {}
    for n_items, task in itertools.product(asked, (values.tasks or TASKS) if is_real else [""]):
        environment = study.environment_of(n_items, values.world_seed[0], task)
        environments[getattr(environment, "n_items", n_items), task] = environment
        for name in values.logging:
            check_choice("--logging", name, (p for p in environment.policies if p != "skyline"))
    return environments


def _sizes(values: flags.FlagValues, environment: Environment) -> list[int]:
    """Of the training logs. An environment with `n_events` comes with a size of its own."""
    most = _most_users(environment) if isinstance(environment, Simulator) else MAX_USERS
    check_count("--tune_users", values.tune_users, 1, most)
    if (n_events := getattr(environment, "n_events", None)) and not values["train_users"].present:
        return [n_events]
    for n_users in values.train_users:
        check_count("--train_users", n_users, 1, most)
    return values.train_users


def _most_users(simulator: Simulator) -> int:
    if simulator.in_recogym:
        check_count("--n_items", simulator.n_items, 2, recogym.MAX_RECOGYM_ITEMS)
        recogym.load()
    most = 2**16 if simulator.in_recogym else MAX_USERS
    return min(most, int(MAX_EVENTS / simulator.world.recommendations_per_user))


def _shape(environment: Environment, values: flags.FlagValues) -> Shape:
    if isinstance(environment, Simulator):
        return Shape(environment.n_items, environment.n_items)
    log = environment.simulate(values.logging[0], min(values.train_users), seed=0)
    return Shape(
        log.n_features, log.n_items if log.catalogue is None else 2
    )  # then crosses score them


def _grid(values: flags.FlagValues, study: Study, name: str, shapes: Sequence[Shape]) -> Grid:
    """The values to try of each setting that this method takes."""
    rivals.check_installed(name)
    given: Grid = {each: getattr(values, each) for each in GRIDS if values[each].present}
    given |= values.hparam or {}
    method = study.method(name, {each: listed[0] for each, listed in given.items()}, shapes[0])
    # The papers' grids are ours to impose only where the user's own method has no default.
    needs_default = method.hparams if name in METHODS else method.required
    grid: Grid = {each: getattr(values, each) for each in GRIDS if each in needs_default}
    grid |= {
        each: listed
        for each, listed in given.items()
        if method.takes(each) or (method.takes_any and each in (values.hparam or ()))
    }
    for each in method.required:
        if each not in grid and each not in study.settings({}, method.loss is not None):
            raise InputError(f"{name} needs the hyperparameter {each!r}; add --hparam={each}=...")
    if (size := math.prod(map(len, grid.values()))) > MAX_CANDIDATES:
        raise InputError(f"{name} has {size:,} candidates, and the limit is {MAX_CANDIDATES:,}")
    for each, listed in (grid | {n: [v] for n, v in study.options.items()}).items():
        if bounds := method.hparams.get(each):
            flag = f"--hparam={each}" if each in (values.hparam or ()) else f"--{each}"
            for value in listed:
                check_range(flag, value, bounds)
    # Another method may read it. And a sweep that was begun must resume, whatever it was given.
    others = [KNOWN_METHODS[other] for other in values.methods if other in KNOWN_METHODS]
    for option, reason in _idle_options(study, method, grid, shapes).items():
        is_read = option in grid and any(m.loss is None and m.takes(option) for m in others)
        if not (is_read or Path(values.output_dir, "sweep.json").exists()):
            raise InputError(f"--{option} would have no effect: {reason}")
    return grid


def _options(study: Study, name: str, grid: Grid, shape: Shape) -> dict[str, Value]:
    method = study.method(name, {each: listed[0] for each, listed in grid.items()}, shape)
    return {} if method.loss is None else study.options


def _idle_options(
    study: Study, method: Method, grid: Grid, shapes: Sequence[Shape]
) -> dict[str, str]:
    varied = {name: listed for name, listed in grid.items() if method.is_option(name)}
    idle: dict[str, str] | None = None
    for point in itertools.product(*varied.values()):
        settings = study.settings(dict(zip(varied, point, strict=True)), method.loss is not None)
        options = Options(**method.split(settings)[0])
        if options.negatives and options.solver == "lbfgs":
            raise InputError("--negatives needs --solver=minibatch")
        if method.loss is not None:
            for shape in shapes:
                starts.check_model(options, *shape)
            unread = idle_options(options, options.solver)
            idle = {n: unread[n] for n in (settings if idle is None else idle) if n in unread}
    return {name: reason for name, reason in (idle or {}).items() if method.is_option(name)}


@contextmanager
def _prefixed(what: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{what}: {error}") from None
