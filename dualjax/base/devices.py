"""Sharing the local devices, and their memory, among the threads of one process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from threading import Condition, Lock
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from dualjax.base.aliases import PyTree
from dualjax.base.backend import on_cpu
from dualjax.base.errors import InputError, check_count

CPU_BYTES = 3e9  # what the programs that run side by side on a CPU may take together
FREE_SHARE = 0.8  # of an accelerator's memory; the rest is for the data of callers that wait
SCORES_PER_DEVICE = 10_000_000  # a guess at the least work that is worth an exchange of gradients
ROWS = "rows"  # the axis along which a team of devices splits a batch
COPIED = PartitionSpec()  # to each device of a team

_choosing = Lock()


@dataclass
class _Use:
    callers: int = 0  # that are preparing, waiting or running
    turns: int = 0
    reserved: float = 0  # bytes
    freed: Condition = field(default_factory=Condition)


def room(device: jax.Device) -> float:
    """The bytes that one program may take."""
    limit = (device.memory_stats() or {}).get("bytes_limit")
    return FREE_SHARE * limit if limit else CPU_BYTES


def bytes_needed(program: jax.stages.Compiled) -> float:
    return _bytes_needed(program.runtime_executable())


@lru_cache(maxsize=16)  # XLA takes longer to say than to run a small fit
def _bytes_needed(executable: Any) -> float:
    sizes = executable.get_compiled_memory_stats()
    parts = ("temp", "argument", "output") if sizes else ()
    return sum(getattr(sizes, f"{part}_size_in_bytes") for part in parts)


def team_size(asked: int | None, n_scores: int, n_members: int = 1) -> int:
    """How many devices share the rows of one fit: as many as were asked for, or as would help.

    Members get devices of their own first, since they exchange nothing.
    """
    if asked is None:
        if on_cpu() or jax.config.jax_default_device is not None:  # type: ignore[attr-defined]
            return 1
        return max(1, min(jax.local_device_count() // n_members, n_scores // SCORES_PER_DEVICE))
    check_count("devices", asked)
    if asked > jax.local_device_count():
        raise InputError(f"devices is {asked}, but JAX finds only this here: {describe()}")
    return int(asked)


def put(tree: PyTree, team: Sequence[jax.Device], specs: PyTree = COPIED) -> PyTree:
    """The arrays on these devices. `specs` says which of them are split along `ROWS`."""
    if len(team) == 1:
        return jax.device_put(tree, team[0])
    mesh = Mesh(team, (ROWS,), (AxisType.Auto,))
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


@contextmanager
def least_busy(size: int = 1) -> Iterator[tuple[jax.Device, ...]]:
    """The team of so many neighbouring devices with the fewest callers. Idle teams take turns."""

    def load(team: tuple[jax.Device, ...]) -> tuple[int, int]:
        return max((_use(device).callers, _use(device).turns) for device in team)

    local = tuple(jax.local_devices())
    with _choosing:
        team = min((local[j : j + size] for j in range(0, len(local) - size + 1, size)), key=load)
        for use in map(_use, team):
            use.callers, use.turns = use.callers + 1, use.turns + 1
    try:
        yield team
    finally:
        with _choosing:
            for use in map(_use, team):
                use.callers -= 1


@contextmanager
def reserved(device: jax.Device, n_bytes: float) -> Iterator[None]:
    """Waits for room. An accelerator runs one program at a time, and a CPU as many as fit."""
    use, limit = _use(device), int(room(device))
    share = min(int(n_bytes), limit) if on_cpu() else limit
    with use.freed:
        use.freed.wait_for(lambda: use.reserved + share <= limit)
        use.reserved += share
    try:
        yield
    finally:
        with use.freed:
            use.reserved -= share
            use.freed.notify_all()


def describe() -> str:
    """Such as `2 x NVIDIA H100`, or `cpu`."""
    first, *others = jax.local_devices()
    return f"{1 + len(others)} x {first.device_kind}" if others else first.device_kind


@cache
def _use(device: jax.Device) -> _Use:
    return _Use()
