"""Whether a worker runs the same code of ours as the sweep that stores its results."""

import hashlib
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from dualjax.base.errors import InputError

ROOT = Path(__file__).parents[2]
FOLDERS = ("dualjax", "experiments/runner", "experiments/studies")  # all that a cell can run


def on_disk() -> dict[str, str]:
    """A hash of each file, whatever its line ends."""
    paths = (path for folder in FOLDERS for path in (ROOT / folder).rglob("[!.]*.py"))
    texts = {path.relative_to(ROOT).as_posix(): path.read_bytes() for path in paths}
    return {n: hashlib.sha256(t.replace(b"\r", b"")).hexdigest()[:16] for n, t in texts.items()}


# Python keeps no text of what it has imported, and the files may change while a worker lives.
LOADED, LOADED_AT = on_disk(), time.time()


def check_loaded(expected: Mapping[str, str]) -> None:
    for name, wanted in expected.items():
        if LOADED.get(name) != wanted:
            raise _other_code(name)


def check_worker(expected: Mapping[str, str]) -> None:
    """A Dask worker may also have imported dualjax for other work, before `LOADED` was taken."""
    import psutil  # Dask needs it too

    check_loaded(expected)
    modules, started = list(sys.modules), psutil.Process().create_time()
    if modules.index("dualjax") < modules.index("experiments"):
        for name in expected:
            if started < (ROOT / name).stat().st_mtime < LOADED_AT:
                raise _other_code(name)


def _other_code(name: str) -> InputError:
    return InputError(
        f"a worker runs other code than this sweep: its {name} differs, or was edited after it "
        "started; restart the workers from the same files, and run the sweep again to resume it"
    )
