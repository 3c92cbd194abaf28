"""Which device a sweep's process computes on. All of it must be settled before JAX starts."""

import itertools
import os
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import gettempdir

import filelock
import jax

from dualjax.base.errors import InputError

DEVICES = ("cpu", "gpu", "tpu")


def insist_on(device: str | None) -> None:
    """JAX falls back to the CPU when an accelerator fails to start; this does not."""
    if device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"  # for the workers
        jax.config.update("jax_platforms", "cpu")
    if device not in (None, found := jax.default_backend()):
        raise InputError(
            f"--device={device}, but JAX computes on the {found} here; "
            "check the driver, and that JAX was installed for that device"
        )


@cache
def take_one_card() -> filelock.BaseFileLock | None:
    """Hides all GPUs but one, and the next worker on this machine takes the next one.

    A worker holds a numbered lock while it lives, so its successor inherits its card.
    """
    if not (cards := _visible_cards()):
        return None
    for number in itertools.count():
        path = Path(gettempdir(), f"dualjax-worker-{number}.lock")
        lock = filelock.FileLock(path, thread_local=False, mode=0o666)
        with suppress(filelock.Timeout):
            lock.acquire(timeout=0)
            break
    os.environ["CUDA_VISIBLE_DEVICES"] = cards[number % len(cards)]
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers may outnumber cards
    return lock


def _visible_cards() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return listed.replace(",", " ").split()
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True).split()
    except (OSError, subprocess.CalledProcessError):
        return []
