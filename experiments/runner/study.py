"""What a sweep's flags name, as objects: its environment, its methods and their settings."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

from dualjax import sim
from dualjax.base.errors import InputError, check_choice
from dualjax.fitting.method import Method
from dualjax.sim.choice_files import CHOICE_TASKS
from dualjax.sim.data_sets import TASKS
from dualjax.sim.environment import Environment, Simulator
from dualjax.workflows.built_in import METHODS
from dualjax.workflows.probing import Shape, as_method
from experiments.runner import sources
from experiments.runner.sources import Sources
from experiments.studies.rivals import RIVALS

REFERENCES = ("logging", "skyline", "random")  # rows of a result table that need no learning
KNOWN_METHODS = METHODS | RIVALS
REAL_TASKS: dict[str, Callable[[str], Any]] = {  # each reads its files from a folder
    **{task: partial(sim.Observed.read, task) for task in TASKS},
    **{task: partial(sim.Choices.read, task) for task in CHOICE_TASKS},
    "coat": sim.Coat.read,
    "headlines": sim.Headlines.read,
}


def _jax(**world: Any) -> Simulator:
    return Simulator(sim.World(**world))


def _recogym(**world: Any) -> Simulator:
    return Simulator(sim.World(**world), in_recogym=True)


def _real(task: str, data_dir: str | None) -> Environment:
    if data_dir is None:
        raise InputError(
            "--environment=real needs --data_dir; docs/real-data.md says what it holds"
        )
    check_choice("data set", task, REAL_TASKS)
    return REAL_TASKS[task](data_dir)


def _shop(n_items: int = 2000, seed: int = 42, *, pages: dict[str, Any] | None = None) -> sim.Shop:
    return sim.Shop(n_items, seed, **pages or {})


ENVIRONMENTS: dict[str, Callable[..., Environment]] = {
    "jax": _jax,
    "recogym": _recogym,
    "real": _real,
    "shop": _shop,
    "shop_pages": partial(_shop, pages={"n_slots": 5}),
    "shop_cascade": partial(_shop, pages={"n_slots": 5, "clicks": "cascade"}),
}


@dataclass(frozen=True)
class Study:
    """What every result in one folder has in common. It is all that a worker is told."""

    environment: str  # a built-in one, or module:name
    world: dict[str, Any]  # the settings of `World`, but for `n_items` and `seed`
    options: dict[str, Any]  # for the methods that are losses
    test_users: int
    tune_users: int
    data_dir: str | None
    own_code: Sources  # the user's modules, as they were when the sweep started
    our_code: Mapping[str, str] = field(default_factory=dict)  # a hash of each of our files then

    def environment_of(self, n_items: int, seed: int, task: str) -> Environment:
        """A user's factory is given those of the world's settings that it has arguments for."""
        offered = {"n_items": n_items, "seed": seed, **self.world}
        if task:
            offered = {"task": task, "data_dir": self.data_dir}
        taken = {name: value for name, value in offered.items() if self.environment_takes(name)}
        return _made(self.environment, self._factory, tuple(taken.items()))

    def environment_takes(self, name: str) -> bool:
        if not callable(factory := self._factory):
            return False
        parameters = inspect.signature(factory).parameters
        return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    @property
    def default_n_items(self) -> int | None:
        """That of a user's factory, if it has one."""
        factory = self._factory
        found = inspect.signature(factory).parameters.get("n_items") if callable(factory) else None
        return None if found is None or found.default is found.empty else found.default

    def method(self, name: str, settings: Mapping[str, Any], shape: Shape) -> Method:
        if ":" not in name:
            check_choice("--methods", name, KNOWN_METHODS)
            return KNOWN_METHODS[name]
        if not callable(found := sources.resolve(name)):
            raise InputError(f"{name} is no loss and no learner, but a {type(found).__name__}")
        return as_method(found, self.settings(settings), shape)

    def settings(self, hparams: Mapping[str, Any], is_loss: bool = True) -> dict[str, Any]:
        """What `fit` would be given."""
        settings = {**(self.options if is_loss else {}), **hparams}
        if is_loss and ":" in str(settings.get("model")):
            settings["model"] = sources.resolve(settings["model"])
        return settings

    @property
    def _factory(self) -> Any:
        if ":" in self.environment:
            return sources.resolve(self.environment)
        check_choice("--environment", self.environment, ENVIRONMENTS)
        return ENVIRONMENTS[self.environment]


def _made(name: str, factory: Any, arguments: tuple[tuple[str, Any], ...]) -> Environment:
    found = _call(factory, arguments) if callable(factory) else factory
    if isinstance(found, sim.World):
        return Simulator(found)
    for member in ("policies", "simulate", "ab_test"):
        if not hasattr(found, member):
            raise InputError(f"--environment={name} has no {member}; see dualjax.sim.Environment")
    return found


@lru_cache(maxsize=16)
def _call(factory: Callable[..., Any], arguments: tuple[tuple[str, Any], ...]) -> Any:
    try:
        inspect.signature(factory).bind(**dict(arguments))
    except TypeError as error:
        raise InputError(
            f"--environment: only the world's flags can be passed to it ({error})"
        ) from None
    return factory(**dict(arguments))
