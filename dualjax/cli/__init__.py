"""The `dualjax` command: whatever goes wrong, one line and an exit status."""

import atexit
import gc
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

from dualjax.base.errors import DualjaxWarning, InputError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status. Without `argv`, the process is its own."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", DualjaxWarning)
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            with _quick_imports() if argv is None else nullcontext():
                from dualjax.cli import commands, output
                from dualjax.cli.flags import parse

                flags = parse(argv)
                if flags.command not in commands.WITHOUT_JAX:
                    import dualjax.public  # noqa: F401
            output.check_outputs(flags)
            getattr(commands, flags.command)(flags)
            sys.stdout.flush()
    except InputError as error:
        return _fail(str(error), 2)
    except BrokenPipeError:
        # Python flushes stdout again as it exits, and would report the same error.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _fail("the output was closed before everything was written", 141)
    except OSError as error:
        return _fail(f"{error.filename or 'output'}: {error.strerror or error}", 1)
    except KeyboardInterrupt:
        print("dualjax: interrupted", file=sys.stderr)  # `say` may be half imported
        return 130
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise  # XLA has no exception of its own for running out of memory
        return _fail("out of memory; use fewer rows or features, or a smaller model", 1)
    return 0


@contextmanager
def _quick_imports() -> Iterator[None]:
    """Imports are most of a small job. What they make stays, so the garbage collector skips it."""
    gc.disable()
    atexit.register(gc.freeze)
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # which only profilers read
    sys.modules.setdefault("numba", None)  # type: ignore[arg-type]  # or jaxopt imports it
    try:
        yield
    finally:
        if sys.modules["numba"] is None:
            del sys.modules["numba"]
        gc.freeze()
        gc.enable()


def _say(message: str) -> None:
    from dualjax.cli.output import say

    say(message)


def _fail(message: str, status: int) -> int:
    with suppress(OSError):
        _say(f"dualjax: {message}")
    return status
