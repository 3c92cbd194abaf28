"""Running one function for many members: vmapped in chunks, spread over cores or devices."""

import math
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from threading import Lock
from typing import Any

import jax
import numpy as np

from dualjax.base import devices
from dualjax.base.aliases import PyTree
from dualjax.base.backend import Effort, compiler_options, cores, on_cpu


def map_members(
    function: Callable[..., PyTree], shared: PyTree, members: Sequence[PyTree], **how: Any
) -> list[PyTree]:
    """`function(*static, shared, member)` for each member, as NumPy pytrees. See `mapper`."""
    return mapper(function, shared, **how)(members)


def n_places(team_size: int = 1) -> int:
    """How many chunks of members can run at once."""
    n_devices = jax.local_device_count()
    return cores() if on_cpu() and n_devices == 1 else n_devices // team_size


def mapper(
    function: Callable[..., PyTree],
    shared: PyTree,
    *,
    static: tuple[object, ...] = (),
    chunk: int = 1,
    effort: Effort = "full",
    team_size: int = 1,
    specs: PyTree = devices.COPIED,
) -> Callable[[Sequence[PyTree]], list[PyTree]]:
    """`map_members` as a function of the members, which sends `shared` to each device only once.

    Members of one shape share one compiled program, which takes up to `chunk` of them at a time,
    and fewer if they would not fit in memory. Chunks go to whichever local device is least busy;
    a lone CPU device gets a thread per core. `effort` is as in `compiler_options`.

    With a `team_size`, so many devices run each chunk together, and split `shared` by `specs`.
    """
    n_threads = n_places(team_size)
    copy_on, compiling = cache(partial(devices.put, shared, specs=specs)), Lock()

    def run(some: list[PyTree], size: int) -> list[PyTree]:
        with devices.least_busy(team_size) as team:
            try:
                return run_on(team, some, size)
            except _TooLarge as error:
                smaller = -(-size // error.times)
        parts = (some[first : first + smaller] for first in range(0, len(some), smaller))
        return [result for part in parts for result in run(part, smaller)]

    def run_on(team: tuple[jax.Device, ...], some: list[PyTree], size: int) -> list[PyTree]:
        # Repeating the last member fills the chunk, so that it needs no program of its own.
        group = some + some[-1:] * (size - len(some))
        stacked = group[0] if size == 1 else jax.tree.map(lambda *xs: np.stack(xs), *group)
        try:
            with compiling:  # the second thread then finds the first one's program
                arguments = copy_on(team), devices.put(stacked, team)
                program = _program(function, len(static), size > 1, effort)
                compiled = program.lower(*static, *arguments).compile()
            needed, room = devices.bytes_needed(compiled), min(map(devices.room, team))
            if size > 1 and needed > room:
                raise _TooLarge(math.ceil(needed / room))
            with ExitStack() as held:
                # A team's devices wait for each other, so no other program may come between them.
                for device in team:
                    held.enter_context(devices.reserved(device, room if team[1:] else needed))
                result = jax.device_get(compiled(*arguments))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise (_TooLarge(2) if size > 1 else MemoryError(str(error))) from None
        if size == 1:
            return [result]
        return [jax.tree.map(lambda x, j=j: x[j], result) for j in range(len(some))]

    def over(members: Sequence[PyTree]) -> list[PyTree]:
        tasks, results = _chunks(members, chunk, n_threads), dict[int, PyTree]()
        pool = ThreadPoolExecutor(n_threads)
        try:
            begun = [pool.submit(run, [members[n] for n in some], size) for some, size in tasks]
            for (numbers, _), future in zip(tasks, begun, strict=True):
                results.update(zip(numbers, future.result(), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
        return [results[number] for number in range(len(members))]

    return over


def compile_ahead(
    function: Callable[..., PyTree],
    shared: PyTree,
    member: PyTree,
    *,
    static: tuple[object, ...] = (),
    effort: Effort = "full",
) -> None:
    """Lets another core compile what `map_members` will need for such a member, in chunks of 1."""
    arguments = devices.put((shared, member), jax.local_devices()[:1])
    traced = _program(function, len(static), False, effort).lower(*static, *arguments)
    pool = ThreadPoolExecutor(1)
    pool.submit(traced.compile)  # JAX keeps the result, and makes a second caller wait for it
    pool.shutdown(wait=False)


class _TooLarge(Exception):
    """A chunk needs so many times the memory that its device has."""

    def __init__(self, times: int) -> None:
        self.times = times


def _chunks(members: Sequence[PyTree], chunk: int, n_places: int) -> list[tuple[list[int], int]]:
    """(member numbers, padded size) of each chunk."""
    groups: dict[Hashable, list[int]] = {}
    for number, member in enumerate(members):
        leaves, structure = jax.tree.flatten(member)
        groups.setdefault((structure, *map(np.shape, leaves)), []).append(number)
    tasks = []
    for numbers in groups.values():
        n_chunks = -(-len(numbers) // (chunk * n_places)) * n_places
        size = -(-len(numbers) // n_chunks)
        tasks += [(numbers[first : first + size], size) for first in range(0, len(numbers), size)]
    return tasks


@cache
def _program(
    function: Callable[..., PyTree], n_static: int, vectorised: bool, effort: Effort
) -> jax.stages.Wrapped:
    def program(*arguments: PyTree) -> PyTree:
        one = partial(function, *arguments[:-1])
        return (jax.vmap(one) if vectorised else one)(arguments[-1])

    program.__name__ = function.__name__
    return jax.jit(
        program, static_argnums=range(n_static), compiler_options=compiler_options(effort)
    )
