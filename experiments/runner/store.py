"""A sweep's folder: its settings, and a file for each finished cell. See docs/file-formats.md."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import filelock

from dualjax.base.atomic import atomic_write
from dualjax.base.errors import InputError
from experiments.runner.plan import MEASURES, Cell, Run
from experiments.runner.sweep_flags import Protocol

SWEEP_VERSION = 1
MANIFEST = "sweep.json"


@contextmanager
def claim(folder: Path, settings: Mapping[str, Any]) -> Iterator[None]:
    """Keeps other sweeps out. The system frees the lock however this process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"{folder}: another sweep is running in this folder") from None
    with lock:
        check_settings(folder, settings)
        for leftover in [*folder.glob(".*.partial"), *folder.glob("cells/.*.partial")]:
            leftover.unlink()
        if not (folder / MANIFEST).exists():
            write_text(
                folder / MANIFEST,
                json.dumps({"version": SWEEP_VERSION, "settings": settings}, indent=1),
            )
        yield


def describe(protocol: Protocol) -> dict[str, Any]:
    """The settings that a folder is tied to, by the names of their flags."""
    settings = asdict(protocol)
    world, options = settings.pop("world"), settings.pop("options")
    return settings | {"world_seed": world.pop("seed")} | world | options


def check_settings(folder: Path, settings: Mapping[str, Any]) -> None:
    if not (folder / MANIFEST).exists():
        if (folder / "results.csv").exists() or any(folder.glob("cells/*.json")):
            raise InputError(
                f"{folder} holds results but no {MANIFEST}; choose another --output_dir"
            )
        return
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        stored, is_newer = dict(manifest["settings"]), manifest["version"] > SWEEP_VERSION
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder / MANIFEST}: damaged; choose another --output_dir") from None
    if is_newer:
        raise InputError(f"{folder}: written by a newer dualjax; upgrade to resume it")
    for name in [*settings, *stored]:
        if stored.get(name) != settings.get(name):
            raise InputError(
                f"{folder} holds results for --{name}={stored.get(name)}, not "
                f"{settings.get(name)}; choose another --output_dir"
            )


def load(folder: Path) -> dict[Cell, dict[Run, dict[str, Any]]]:
    results = {}
    for path in sorted(folder.glob("cells/*.json")):
        try:
            stored = json.loads(path.read_bytes())
            runs = {Run(row.pop("method"), row.pop("value")): row for row in stored["runs"]}
            if not all(set(MEASURES) <= set(row) for row in runs.values()):
                raise KeyError
            results[Cell(**stored["cell"])] = runs
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path}: damaged; delete it, and it will be computed again") from None
    return results


def save(folder: Path, cell: Cell, runs: Mapping[Run, Mapping[str, Any]]) -> None:
    rows = [{**run._asdict(), **result} for run, result in runs.items()]
    (folder / "cells").mkdir(exist_ok=True)
    write_text(
        folder / "cells" / f"{cell.name}.json", json.dumps({"cell": cell._asdict(), "runs": rows})
    )


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="surrogateescape"))
