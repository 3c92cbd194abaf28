"""Running one function for many members: vmapped in chunks, spread over cores or devices."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from queue import SimpleQueue
from threading import Lock

import jax
import numpy as np

from dualjax.base.aliases import PyTree
from dualjax.base.backend import cores, on_cpu


def members_per_device(member_bytes: float) -> int:
    """How many members of this size one device can work on at once."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 4e9)
    return max(1, int(limit / 2 / member_bytes))


def map_members(
    function: Callable[..., PyTree],
    shared: PyTree,
    members: Sequence[PyTree],
    *,
    static: tuple[object, ...] = (),
    chunk: int = 1,
    threads: int | None = None,
) -> list[PyTree]:
    """`function(*static, shared, member)` for each member, as NumPy pytrees.

    Members of one shape share one compiled program, which takes up to `chunk` of them at a time.
    Chunks go to whichever local device is free; a lone CPU device gets a thread per core.
    """
    devices = jax.local_devices()
    places = (
        devices * min(cores(), threads or cores()) if on_cpu() and len(devices) == 1 else devices
    )
    free: SimpleQueue[tuple[jax.Device, PyTree]] = SimpleQueue()
    copies = {device: jax.device_put(shared, device) for device in devices[: len(members)]}
    for device in places[: len(members)]:
        free.put((device, copies[device]))

    compiling = Lock()

    def run(task: tuple[list[int], int]) -> list[PyTree]:
        numbers, size = task
        # Repeating the last member fills the chunk, so that it needs no program of its own.
        group = [members[number] for number in numbers + numbers[-1:] * (size - len(numbers))]
        stacked = group[0] if size == 1 else jax.tree.map(lambda *xs: np.stack(xs), *group)
        device, local = place = free.get()
        try:
            program = _program(function, len(static), size > 1)
            arguments = local, jax.device_put(stacked, device)
            with compiling:  # the second thread then finds the first one's program
                compiled = program.lower(*static, *arguments).compile()
            # A chunk is sized to fill its device, so other callers may compile but not run.
            with _device_lock(device) if size > 1 else nullcontext():
                result = jax.device_get(compiled(*arguments))
        finally:
            free.put(place)
        if size == 1:
            return [result]
        return [jax.tree.map(lambda x, j=j: x[j], result) for j in range(len(numbers))]

    tasks = _chunks(members, chunk, len(devices))
    results: dict[int, PyTree] = {}
    pool = ThreadPoolExecutor(len(places))
    try:
        for (numbers, _), values in zip(tasks, pool.map(run, tasks), strict=True):
            results.update(zip(numbers, values, strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
    return [results[number] for number in range(len(members))]


def _chunks(members: Sequence[PyTree], chunk: int, n_devices: int) -> list[tuple[list[int], int]]:
    """(member numbers, padded size) of each chunk."""
    groups: dict[Hashable, list[int]] = {}
    for number, member in enumerate(members):
        leaves, structure = jax.tree.flatten(member)
        groups.setdefault((structure, *map(np.shape, leaves)), []).append(number)
    tasks = []
    for numbers in groups.values():
        n_chunks = -(-len(numbers) // (chunk * n_devices)) * n_devices
        size = -(-len(numbers) // n_chunks)
        tasks += [(numbers[first : first + size], size) for first in range(0, len(numbers), size)]
    return tasks


@cache
def _device_lock(device: jax.Device) -> Lock:
    return Lock()


@cache
def _program(
    function: Callable[..., PyTree], n_static: int, vectorised: bool
) -> jax.stages.Wrapped:
    def program(*arguments: PyTree) -> PyTree:
        one = partial(function, *arguments[:-1])
        return (jax.vmap(one) if vectorised else one)(arguments[-1])

    program.__name__ = function.__name__
    return jax.jit(program, static_argnums=range(n_static))
