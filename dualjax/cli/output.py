"""What the command writes, and the checks that come before it writes."""

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from dualjax.base.errors import InputError
from dualjax.cli.settings import OPTIONS
from dualjax.io.cells import labels, try_numbers
from dualjax.io.roles import NAMES
from dualjax.io.sheet import Sheet, is_unnamed, key
from dualjax.serving.ranking import Ranking

_OPTION = re.compile(rf"(?<![\w'\"/.-])({'|'.join(OPTIONS)})=(?:True\b|'(\w+)'|(\d+)|(?![\w'\"]))")
_PLAIN_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?([eE][+-]?\d+)?")
INPUT_FLAGS = "files", "policy", "item_features", "groups", "items", "candidates"
ROWS_AT_A_TIME = 50_000


def say(message: str, to_stdout: bool = False) -> None:
    """One line, with Python's options spelt as flags."""
    print(printable(_with_flags(message)), file=sys.stdout if to_stdout else sys.stderr)


def printable(text: str) -> str:
    """A file's own text can neither break the line nor steer the terminal."""
    return "".join(c if c.isprintable() else " " for c in text)


def show(result: Any, as_json: bool, spell_as_flags: bool = True) -> None:
    if as_json:
        print(json.dumps(result.to_dict(), indent=2, allow_nan=False))
    else:
        text = _with_flags(str(result)) if spell_as_flags else str(result)
        print(*map(printable, text.split("\n")), sep="\n")


def _with_flags(text: str) -> str:
    def flag(match: re.Match[str]) -> str:
        value = match[2] or match[3]
        return f"--{match[1].replace('_', '-')}" + (f"={value}" if value else "")

    return _OPTION.sub(flag, text)


def check_outputs(flags: argparse.Namespace) -> None:
    """Refuses, before any work, a file that cannot be written or that the command also needs."""
    replaced = "policy" if hasattr(flags, "forget") else None  # an update may take its place
    given = (getattr(flags, name, None) for name in INPUT_FLAGS if name != replaced)
    inputs = (name for each in given for name in (each if isinstance(each, list) else [each]))
    taken = [Path(name) for name in inputs if name and os.path.exists(name)]
    for option in ("out", "report", "checkpoint"):
        if (name := getattr(flags, option, None)) is None:
            continue
        path = Path(name)
        if path.is_dir() or name.endswith(("/", os.sep)):
            raise InputError(f"--{option} needs the name of a file, and {name!r} is a folder")
        if not path.parent.is_dir():
            raise InputError(f"{name}: the folder {path.parent} does not exist")
        if any(_same(path, other) for other in taken):
            raise InputError(f"{name}: --{option} would overwrite another file of this command")
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise InputError(f"{name}: it exists, and is not a plain file that may be replaced")
        try:
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise InputError(f"{name}: cannot write in {path.parent} ({error.strerror})") from None
        taken.append(path)


def print_ranking(
    ranking: Ranking, items: np.ndarray, propensity: str | None, contexts: Sheet | None
) -> None:
    """CSV in UTF-8, without the slots for which no allowed item was left.

    `propensity` names that column. With the columns of `contexts`, only rewards lack for a log.
    """
    cells = np.array([cell(str(item)) for item in items], object)
    header = ["row", "rank", "item", "score", *filter(None, [propensity])]
    own = {} if contexts is None else _context_cells(contexts, header)
    sys.stdout.flush()
    _write(",".join([*header, *map(cell, own)]) + "\n")
    size = max(1, ROWS_AT_A_TIME // ranking.item.shape[1])
    for first in range(0, len(ranking.item), size):
        item, score, chance = (field[first : first + size] for field in ranking)
        row, slot = filled = np.nonzero(np.isfinite(score))
        columns = [row + first, slot + 1, cells[item[filled]], score[filled]]
        columns += [chance[filled]] * bool(propensity) + [c[row + first] for c in own.values()]
        lines = zip(*(c if c.dtype == object else c.astype(str) for c in columns), strict=True)
        _write("".join(",".join(line) + "\n" for line in lines))


def _context_cells(sheet: Sheet, header: list[str]) -> dict[str, np.ndarray]:
    """[rows] each column's cells, but for those that speak of an earlier recommendation."""
    parts = "action", "reward", "propensity", "position"
    outdated, found = {key(name) for part in parts for name in NAMES[part]}, {}
    for name in sheet.columns:
        if key(name) in outdated or is_unnamed(name):
            continue
        if key(name) in map(key, header):
            raise sheet.error(f"the output has a column {name!r} of its own; rename this one")
        values, other = try_numbers(sheet, name)
        codes, texts = labels(sheet[name])
        if not other.any() and sheet.decimal == "," and texts.str.contains(",").any():
            found[name] = np.where(np.isnan(values), "", values.astype(str)).astype(object)
        else:
            found[name] = np.array([*map(cell, texts), ""], object)[codes]
    return found


def cell(text: str) -> str:
    """An id as a CSV cell. One that a spreadsheet would run gets an apostrophe in front."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    if is_formula and not _PLAIN_NUMBER.fullmatch(text):
        text = f"'{text}"
    # Some spreadsheets split at semicolons or tabs, which would start a new cell inside the id.
    return '"{}"'.format(text.replace('"', '""')) if re.search(r'[",;\t\r\n]', text) else text


def _write(text: str) -> None:
    if hasattr(sys.stdout, "buffer"):
        sys.stdout.buffer.write(text.encode())
    else:
        sys.stdout.write(text)


def _same(one: Path, other: Path) -> bool:
    if one.exists() and other.exists():
        return one.samefile(other)
    return one.resolve() == other.resolve()
