"""Where cells run: in a process per core, in threads that feed accelerators, or on Dask."""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import jax

from dualjax.base import devices
from dualjax.base.backend import cores, on_cpu
from dualjax.base.errors import InputError
from experiments.runner import cards, flagfiles, versions
from experiments.runner.judging import judge_cell
from experiments.runner.plan import Cell, Plan, Row, Run, cost
from experiments.runner.running import run_cell, use_compilation_cache
from experiments.runner.study import Study

Runner: TypeAlias = Callable[[Study, Plan], Iterator[tuple[Cell, dict[Run, Row]]]]

FEEDERS = 8  # threads that simulate, pack and compile while an accelerator computes
CONNECT_SECONDS = 10

_cells_begun = itertools.count()
_joining = threading.Lock()


@contextmanager
def local(n_workers: int | None, cache_dir: str | None) -> Iterator[Runner]:
    print(f"computing on {devices.describe()}", file=sys.stderr)
    if not on_cpu() or jax.local_device_count() > 1:
        use_compilation_cache(cache_dir)
        n_workers = n_workers or min(cores(), FEEDERS)
        threads = futures.ThreadPoolExecutor(n_workers)
        try:
            yield partial(_run_locally, partial(_submit_to_next_device, threads), n_workers)
        finally:  # a thread cannot be stopped, and nobody will store what it is busy with
            threads.shutdown(wait=False, cancel_futures=True)
        return
    # A core to each process beats XLA's threads, and rounds alike whatever the number of cores.
    n_workers = n_workers or cores()
    share = str(max(1, cores() // n_workers))
    others = set(multiprocessing.active_children())
    with _environment(PJRT_NPROC=share, OPENBLAS_NUM_THREADS=share, OMP_NUM_THREADS=share):
        context = multiprocessing.get_context("spawn")
        pool = futures.ProcessPoolExecutor(n_workers, context, _start_worker, (cache_dir,))
        try:
            yield partial(_run_locally, partial(_submit_ignoring_ctrl_c, pool), n_workers)
        except futures.BrokenExecutor:
            raise OSError(
                "a worker died, perhaps for lack of memory; try fewer --workers"
            ) from None
        except BaseException:  # nobody will store what the workers are busy with
            for child in set(multiprocessing.active_children()) - others:
                child.kill()
            raise
        finally:
            pool.shutdown(cancel_futures=True)


@contextmanager
def dask(
    address: str, cache_dir: str | None, device: str | None = None, our_code: Mapping[str, str] = {}
) -> Iterator[Runner]:
    """The scheduler gives a dead worker's cells to the others. Only this process writes results."""
    try:
        import distributed
    except ImportError:
        raise InputError("--scheduler needs Dask; run: pip install 'dask[distributed]'") from None
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"--scheduler={address}: cannot connect ({error})") from None

    def submit(*arguments: Any) -> Any:
        # A partial, because Dask would take the tuples among plain arguments for tasks.
        task = partial(_run_on_dask, cache_dir, device, our_code, *arguments)
        return client.submit(task, pure=False)

    with client:
        try:
            client.run(partial(versions.check_worker, our_code))
            found = Counter(client.run(partial(_join, cache_dir, device)).values())
            listed = ", ".join(f"{kind} ({n} workers)" for kind, n in found.items())
            print(f"computing on {listed or 'workers that have yet to join'}", file=sys.stderr)
            yield partial(
                _run_on_cluster, submit, partial(distributed.as_completed, loop=client.loop)
            )
        except (distributed.KilledWorker, futures.CancelledError) as error:
            raise OSError(
                "the cluster lost a cell, perhaps to a worker's --memory-limit; "
                f"run again to resume ({error})"
            ) from None
        except ImportError as error:
            cause = "has another release" if error.name == versions.__name__ else "lacks a package"
            raise InputError(f"a Dask worker {cause}: {error}") from None


def _run_locally(
    submit: Callable[..., futures.Future[list[Row]]], n_workers: int, study: Study, plan: Plan
) -> Iterator[tuple[Cell, dict[Run, Row]]]:
    """A worker gets a cell only once it is free, so that it can stay with one setting's seeds."""
    waiting = sorted(plan, key=lambda cell: (-cost(cell, plan[cell]), cell.seed))
    pending: dict[futures.Future[list[Row]], Cell] = {}

    def begin(last: Cell | None) -> None:
        if waiting:
            waiting.remove(cell := next_cell(waiting, last, pending.values()))
            pending[submit(_work_of(cell), study, cell, plan[cell])] = cell

    for _ in range(n_workers):
        begin(None)
    while pending:
        future = next(futures.as_completed(pending))
        cell, rows = pending.pop(future), future.result()
        begin(cell)
        yield cell, dict(zip(plan[cell], rows, strict=True))


def next_cell(waiting: list[Cell], last: Cell | None, busy: Iterable[Cell]) -> Cell:
    """One whose programs the worker has; or else one that no other worker is compiling for."""
    own, taken = last and last._replace(seed=0), {cell._replace(seed=0) for cell in busy}
    alike = (cell for cell in waiting if cell._replace(seed=0) == own)
    fresh = (cell for cell in waiting if cell._replace(seed=0) not in taken)
    return next(itertools.chain(alike, fresh, waiting))


def _run_on_cluster(
    submit: Callable[..., futures.Future[list[Row]]],
    as_completed: Callable[..., Iterable[futures.Future[list[Row]]]],
    study: Study,
    plan: Plan,
) -> Iterator[tuple[Cell, dict[Run, Row]]]:
    # Seed by seed, so that no two workers compile one program; the longest cells first.
    order = sorted(plan, key=lambda cell: (cell.seed, -cost(cell, plan[cell])))
    pending = {submit(study, cell, plan[cell]): cell for cell in order}
    for future in as_completed(list(pending)):
        cell = pending[future]
        yield cell, dict(zip(plan[cell], future.result(), strict=True))


def _work_of(cell: Cell) -> Callable[[Study, Cell, list[Run]], list[Row]]:
    return judge_cell if cell.phase == "judge" else run_cell


def _submit_ignoring_ctrl_c(pool: futures.Executor, *arguments: Any) -> futures.Future[Any]:
    """A process started here inherits the ignoring of Ctrl-C, which is the parent's to handle."""
    if threading.current_thread() is not threading.main_thread():
        return pool.submit(*arguments)
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        return pool.submit(*arguments)
    finally:
        signal.signal(signal.SIGINT, handler)


def _start_worker(cache_dir: str | None) -> None:
    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    gc.freeze()  # tracing makes much garbage, and each collection would go through all the imports
    flagfiles.warn_in_one_line()
    use_compilation_cache(cache_dir)


def _submit_to_next_device(pool: futures.Executor, *arguments: Any) -> futures.Future[Any]:
    """What is not a grid, such as simulating a log, would otherwise all go to the first device."""

    def on_next_device(function: Callable[..., list[Row]], *rest: Any) -> list[Row]:
        with jax.default_device(jax.local_devices()[next(_cells_begun) % jax.local_device_count()]):
            return function(*rest)

    return pool.submit(on_next_device, *arguments)


def _join(cache_dir: str | None, device: str | None) -> str:
    """Prepares a Dask worker before JAX first computes there, and names its device."""
    with _joining:
        os.environ.setdefault("PJRT_NPROC", "1")  # as in a local worker
        cards.take_one_card()
        cards.insist_on(device)
        use_compilation_cache(cache_dir)
    return devices.describe()


def _run_on_dask(
    cache_dir: str | None,
    device: str | None,
    our_code: Mapping[str, str],
    study: Study,
    cell: Cell,
    runs: list[Run],
) -> list[Row]:
    versions.check_worker(our_code)  # a worker may have come late
    _join(cache_dir, device)
    return _work_of(cell)(study, cell, runs)


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name)
        os.environ.update({name: before[name] for name in variables if name in before})
