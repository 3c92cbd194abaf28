"""Writing a file so that a reader sees all of it or none of it."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yields a binary file that replaces `path` only if the block ends without an error.

    A link stays a link, and a file keeps its permissions.
    """
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{target.name[:100]}.{uuid.uuid4().hex[:8]}.partial"
    try:
        if target.exists() and not target.is_file():
            raise OSError(errno.EEXIST, "it exists, and is not a plain file")
        with partial.open("wb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        # The temporary name means nothing to the user.
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        if partial.exists():
            partial.unlink()
