"""The container of policy files and checkpoints: a zip of a JSON header and `.npy` arrays."""

import io
import json
import lzma
import math
import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from dualjax.base.atomic import atomic_write
from dualjax.base.errors import InputError

MAX_BYTES = 4 * 2**30


def write_archive(
    path: str | os.PathLike[str],
    kind: str,
    version: int,
    header: Mapping[str, Any],
    arrays: Mapping[str, ArrayLike],
) -> None:
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        # ZipInfo's fixed date makes equal contents equal files.
        header = {"format": f"dualjax {kind}", "version": version, **header}
        archive.writestr(zipfile.ZipInfo("header.json"), json.dumps(header, indent=1))
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, np.asarray(array), allow_pickle=False)


def read_archive(
    path: str | os.PathLike[str], kind: str, version: int
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and arrays of a file of this kind, written at `version` or before."""
    try:
        with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
            _check_directory(file, archive)
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 30} GiB")
            header = json.loads(archive.read("header.json"))
            if header["format"] != f"dualjax {kind}":
                raise InputError(f"{path}: not a dualjax {kind}")
            if header["version"] > version:
                raise InputError(
                    f"{path}: format version {header['version']} is newer than this dualjax, "
                    f"which reads up to {version}; upgrade dualjax"
                )
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            return header, {name[:-4]: array_of(archive.read(name)) for name in names}
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    except (
        zipfile.BadZipFile,
        zlib.error,
        lzma.LZMAError,
        OverflowError,
        EOFError,
        KeyError,
        RuntimeError,
        TypeError,
        ValueError,
    ):
        raise InputError(f"{path}: not a dualjax {kind}, or damaged or cut off") from None


def _check_directory(file: BinaryIO, archive: zipfile.ZipFile) -> None:
    """Checksums cover the members, but not their list. Damage there would only lose an array."""
    file.seek(-min(os.fstat(file.fileno()).st_size, 2**16 + 22), os.SEEK_END)
    end = file.read().rpartition(b"PK\x05\x06")[2]
    if int.from_bytes(end[6:8], "little") != min(len(archive.infolist()), 0xFFFF):
        raise zipfile.BadZipFile
    for member in archive.infolist():
        archive.open(member).close()  # compares the listed name with the member's own


def array_of(data: bytes) -> np.ndarray:
    """Checks the claimed shape against the bytes first, so that it cannot exhaust memory."""
    file = io.BytesIO(data)
    np.lib.format.read_magic(file)
    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    if dtype.kind not in "fiub" or math.prod(shape) * dtype.itemsize != len(data) - file.tell():
        raise ValueError("not a plain array")
    return np.load(io.BytesIO(data), allow_pickle=False)
