"""Sharing the local devices, and their memory, among the threads of one process."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from threading import Condition, Lock

import jax

from dualjax.base.backend import on_cpu

CPU_BYTES = 3e9  # what the programs that run side by side on a CPU may take together
FREE_SHARE = 0.8  # of an accelerator's memory; the rest is for the data of callers that wait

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
    sizes = program.memory_analysis()
    parts = ("temp", "argument", "output") if sizes else ()
    return sum(getattr(sizes, f"{part}_size_in_bytes") for part in parts)


@contextmanager
def least_busy() -> Iterator[jax.Device]:
    """The device with the fewest callers. Idle devices take turns."""
    with _choosing:
        device = min(jax.local_devices(), key=lambda each: (_use(each).callers, _use(each).turns))
        use = _use(device)
        use.callers, use.turns = use.callers + 1, use.turns + 1
    try:
        yield device
    finally:
        with _choosing:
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
