"""Clocks and memory gauges."""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax

from dualjax.base.devices import describe


def on_one_core() -> None:
    """Holds us and the peers to one thread each. It must come before JAX first computes."""
    from threadpoolctl import threadpool_limits  # scikit-learn brings it

    os.environ["PJRT_NPROC"] = "1"
    threadpool_limits(1)


def timed(work: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """The least time of some runs, and the last result."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = jax.block_until_ready(work())
        times.append(time.perf_counter() - started)
    return min(times), result


def peak_gb(who: int = resource.RUSAGE_SELF) -> float:
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a new process, which has compiled nothing and has a peak memory of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def report(section: Callable[[], Iterable[str]]) -> None:
    for line in section():
        print(f"  [{describe()}] {line}", flush=True)
