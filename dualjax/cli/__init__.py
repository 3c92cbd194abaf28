"""The `dualjax` command: whatever goes wrong, one line and an exit status."""

import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress

from dualjax.base.errors import DualjaxWarning, InputError
from dualjax.cli import commands
from dualjax.cli.flags import parse
from dualjax.cli.output import check_outputs, say

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", DualjaxWarning)
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            flags = parse(argv)
            check_outputs(flags)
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
        return _fail("interrupted", 130)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise  # XLA has no exception of its own for running out of memory
        return _fail("out of memory; use fewer rows or features, or a smaller model", 1)
    return 0


def _fail(message: str, status: int) -> int:
    with suppress(OSError):
        say(f"dualjax: {message}")
    return status
