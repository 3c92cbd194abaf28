"""What the command writes, and the checks that come before it writes."""

import argparse
import glob
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dualjax.base.errors import InputError
from dualjax.cli.flags import given, option_names
from dualjax.data.log import Log
from dualjax.data.names import key
from dualjax.data.usual_names import NAMES
from dualjax.io.cells import labels, try_numbers
from dualjax.io.containers.files import is_data_file
from dualjax.io.sheet import Sheet, is_unnamed
from dualjax.ope.result import as_json
from dualjax.policy import Policy
from dualjax.serving.ranking import Ranking

_OPTION = r"(?<![\w'\"/.-])({})=(?:True\b|'(\w+)'|(\d+)|(?![\w'\"]))"
_PLAIN_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?([eE][+-]?\d+)?")
TABLES = ("files", "contexts", "items", "candidates", "outcomes", "groups")
ROWS_AT_A_TIME = 50_000


def say(message: str, to_stdout: bool = False) -> None:
    """One line, with Python's options spelt as flags."""
    print(printable(_with_flags(message)), file=sys.stdout if to_stdout else sys.stderr)


def printable(text: str) -> str:
    """A file's own text can neither break the line nor steer the terminal."""
    return "".join(c if c.isprintable() else " " for c in text)


def show(result: Any, in_json: bool, spell_as_flags: bool = True) -> None:
    if in_json:
        print(json.dumps(result.to_dict(), indent=2, allow_nan=False))
    else:
        text = _with_flags(str(result)) if spell_as_flags else str(result)
        print(*map(printable, text.split("\n")), sep="\n")


def describe_run(path: str, log: Log, out: str = "", policy: Policy | None = None) -> None:
    """Comes after the work, so that a refusal is the only line."""
    say(f"{path}: {log}")
    for note in log.notes:
        say(f"  {note}")
    for line in [] if policy is None else f"{out}: {policy}".splitlines():
        print(printable(line), file=sys.stderr)


def _with_flags(text: str) -> str:
    def flag(match: re.Match[str]) -> str:
        value = match[2] or match[3]
        return f"--{match[1].replace('_', '-')}" + (f"={value}" if value else "")

    return re.sub(_OPTION.format("|".join(option_names())), flag, text)


def check_outputs(flags: argparse.Namespace) -> None:
    """Refuses, before any work, a file that cannot be written or that the command also needs."""
    taken = _inputs(flags, [*TABLES, "item_features", "rules"])
    policies = _inputs(flags, ["policy"])
    for option in ("out", "report", "plot", "checkpoint", "set-aside"):
        if (name := getattr(flags, option.replace("-", "_"), None)) is None:
            continue
        path = Path(name)
        may_replace_policy = option == "out" and flags.command in ("update", "rules")
        if path.is_dir() or name.endswith(("/", os.sep)):
            raise InputError(f"--{option} needs the name of a file, and {name!r} is a folder")
        if not path.parent.is_dir():
            raise InputError(f"{name}: the folder {path.parent} does not exist")
        if any(_same(path, other) for other in (taken if may_replace_policy else taken + policies)):
            raise InputError(f"{name}: --{option} would overwrite another file of this command")
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise InputError(f"{name}: it exists, and is not a plain file that may be replaced")
        try:
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise InputError(f"{name}: cannot write in {path.parent} ({error.strerror})") from None
        taken.append(path)


def _inputs(flags: argparse.Namespace, options: list[str]) -> list[Path]:
    """The files that these flags name: also as NAME=FILE, by their folder or by a pattern."""
    values = given(flags, [name for name in options if name in flags]).values()
    names = [name for each in values for name in (each if isinstance(each, list) else [each])]
    found = []
    for name in filter(None, {*names, *(re.sub(r"^\w+=", "", name) for name in names)}):
        if os.path.isdir(path := Path(os.path.expanduser(name))):
            found += [f for f in path.rglob("*") if is_data_file(f.relative_to(path).as_posix())]
        else:
            matches = map(Path, glob.glob(str(path), recursive=True))
            found += [path, *(file for file in matches if is_data_file(file.name))]
    return [*filter(os.path.isfile, found)]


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
    write_text(",".join([*header, *map(cell, own)]) + "\n")
    size = max(1, ROWS_AT_A_TIME // ranking.item.shape[1])
    for first in range(0, len(ranking.item), size):
        item, score, chance = (field[first : first + size] for field in ranking)
        row, slot = filled = np.nonzero(np.isfinite(score))
        columns = [row + first, slot + 1, cells[item[filled]], score[filled]]
        columns += [chance[filled]] if propensity else []
        columns += [each[row + first] for each in own.values()]
        lines = zip(*(c if c.dtype == object else c.astype(str) for c in columns), strict=True)
        write_text("".join(",".join(line) + "\n" for line in lines))


def _context_cells(sheet: Sheet, header: list[str]) -> dict[str, np.ndarray]:
    """[rows] each column's cells, but for those that speak of an earlier recommendation."""
    parts = "action", "reward", "propensity", "position"
    outdated = {key(name) for part in parts for name in NAMES[part]}
    found = {}
    for name in sheet.columns:
        if key(name) in outdated or is_unnamed(name):
            continue
        if key(name) in map(key, header):
            raise sheet.error(f"the output has a column {name!r} of its own; rename this one")
        codes, texts = labels(column := sheet[name])
        if pa.types.is_struct(column.type):  # which JSON can print with any gap or date inside
            objects = (json.dumps(each, default=str) if each else "" for each in column.to_pylist())
            codes, texts = labels(pa.chunked_array([[*objects]]))
        found[name] = np.array([*map(cell, texts), ""], object)[codes]
        if sheet.decimal == "," and texts.str.contains(",").any():
            values, other = try_numbers(sheet, name)
            if not other.any():
                found[name] = np.where(np.isnan(values), "", values.astype(str)).astype(object)
    return found


def as_csv(table: pd.DataFrame) -> str:
    rows = [table.columns, *table.itertuples(index=False)]
    return "".join(",".join(cell("" if v is None else str(v)) for v in row) + "\n" for row in rows)


def cell(text: str) -> str:
    """An id as a CSV cell. One that a spreadsheet would run gets an apostrophe in front."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    if is_formula and not _PLAIN_NUMBER.fullmatch(text):
        text = f"'{text}"
    # Some spreadsheets split at semicolons or tabs, which would start a new cell inside the id.
    return '"{}"'.format(text.replace('"', '""')) if re.search(r'[",;\t\r\n]', text) else text


def write_text(text: str) -> None:
    if hasattr(sys.stdout, "buffer"):
        sys.stdout.buffer.write(text.encode())
    else:
        sys.stdout.write(text)


def _same(one: Path, other: Path) -> bool:
    if one.exists() and other.exists():
        return one.samefile(other)
    return one.resolve() == other.resolve()


def show_facts(subject: Log | Policy, in_json: bool) -> None:
    """What `dualjax inspect` tells of a log or a policy."""
    facts = _log_facts(subject) if isinstance(subject, Log) else _policy_facts(subject)
    if in_json:
        print(json.dumps(as_json(facts), indent=2, allow_nan=False))
        return
    notes = facts.pop("notes")
    for name, value in facts.items():
        print(printable(f"{name.replace('_', ' '):<20}{_brief(value)}"))
    for note in notes:
        say(note, to_stdout=True)


def _log_facts(log: Log) -> dict[str, Any]:
    shown, p = np.bincount(log.action, log.count, log.n_items), log.propensity
    order = np.argsort(-shown, kind="stable")[:5]
    spread = None if p is None else {"min": p.min(), "median": np.median(p), "max": p.max()}
    return {
        "kind": f"log of {log.schema.kind} contexts",
        "events": len(log),
        "users": None if log.user is None else log.n_users,
        "items": log.n_items,
        "never_shown": int(np.sum(shown == 0)),
        "most_shown": {str(log.items[j]): shown[j] / shown.sum() for j in order},
        "features": log.n_features,
        "clicks": np.count_nonzero(log.reward),
        "reward": {"min": log.reward.min(), "mean": log.mean_reward, "max": log.reward.max()},
        "propensity": spread,
        "notes": log.notes,
    }


def _policy_facts(policy: Policy) -> dict[str, Any]:
    facts = {
        "kind": f"policy for {policy.schema.kind} contexts",
        "method": policy.method,
        "settings": policy.hparams,
        "status": policy.status,
        "items": policy.items.tolist(),
        "features": [*policy.schema.numeric, *policy.schema.categorical],
    }
    if policy.rules:
        facts["rules"] = policy.rules
    if policy.position_bias is not None:
        facts["position_bias"] = policy.position_bias.round(3).tolist()
    return facts | {"notes": policy.notes}


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_brief(item)}" for key, item in value.items()) or "none"
    if isinstance(value, list):
        more = f", ... ({len(value):,} in all)" if len(value) > 10 else ""
        return ", ".join(map(str, value[:10])) + more or "none"
    if isinstance(value, float):
        return f"{value:.4g}"
    return "none" if value is None else str(value)
