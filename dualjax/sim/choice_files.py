"""The public tables behind `Choices` and `Headlines`, gzipped or not, in a folder laid out as

jester/ and mulan/, as `data_sets` has them
search/rank.train, rank.train.query, rank.test and rank.test.query
upworthy/headlines.csv
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from dualjax.base.aliases import FilePath
from dualjax.base.errors import InputError, check_choice
from dualjax.io import cells
from dualjax.io.containers.opening import open_table, reading
from dualjax.io.features import finite
from dualjax.io.roles import named
from dualjax.sim.data_sets import at_line, existing, find_file, read_lines, read_task

N_FEATURES = 60
N_TRAINING_QUERIES = 160
HEADLINE_COLUMNS = ("test", "headline", "impressions", "clicks", "part")


class Things(NamedTuple):
    features: np.ndarray  # [rows, features]
    rate: np.ndarray  # [rows] of clicks
    group: np.ndarray  # [rows] codes from 0; a request's candidates are of one group


def read_things(task: str, folder: FilePath) -> tuple[Things, Things]:
    """The training and the test rows of one of `CHOICE_TASKS`."""
    check_choice("data set", task, CHOICE_TASKS)
    return CHOICE_TASKS[task](Path(folder).expanduser())


def _people(task: str, column: int, above: float, folder: Path) -> tuple[Things, Things]:
    train, test = (
        Things(x[:, :N_FEATURES], 0.02 + 0.5 * (y[:, column] > above), np.zeros(len(y), int))
        for x, y in read_task(task, folder)[:2]
    )
    return train, test


def _search(folder: Path) -> tuple[Things, Things]:
    paths = [folder / "search" / f"rank.{part}" for part in ("train", "test")]
    table = pd.concat(map(_documents, paths), ignore_index=True).fillna(0)
    sizes = [size for path in paths for size in _sizes(Path(f"{path}.query"))]
    if sum(sizes) != len(table) or len(sizes) < 2:
        cause = f"{len(sizes)} queries list {sum(sizes):,} documents, of {len(table):,}"
        raise InputError(f"{paths[0].parent}: {cause}")
    rate = 0.02 + 0.98 * (2 ** table.pop("grade").to_numpy() - 1) / 15
    features = table[table.var().nlargest(N_FEATURES).index].to_numpy(np.float32)
    query = np.repeat(np.arange(len(sizes)), sizes)
    is_training = query < min(N_TRAINING_QUERIES, len(sizes) * 2 // 3)
    train, test = (Things(features[r], rate[r], query[r]) for r in (is_training, ~is_training))
    return train, test


def _documents(path: Path) -> pd.DataFrame:
    """From lines like `2 10:0.89 11:0.75`."""
    rows = []
    for number, line in read_lines(path := find_file(path)):
        with at_line(path, number):
            grade, *entries = line.split()
            values = {name: float(value) for name, _, value in (e.partition(":") for e in entries)}
            rows.append(values | {"grade": float(grade)})
    return pd.DataFrame(rows)


def _sizes(path: Path) -> list[int]:
    sizes = []
    for number, line in read_lines(path := find_file(path)):
        with at_line(path, number):
            sizes.append(int(line))
    return sizes


def read_headlines(folder: FilePath) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The arms of the training tests, and of the others."""
    path = find_file(Path(folder).expanduser() / "upworthy" / "headlines.csv")
    with reading(existing(path)):
        sheet = open_table(path, HEADLINE_COLUMNS)
        test, headline, shown, clicks, part = named(sheet, "a table of tests", HEADLINE_COLUMNS)
        counts = [finite(sheet, name, cells.numbers(sheet, name)) for name in (shown, clicks)]
        sheet.refuse((counts[0] < counts[1].clip(1)) | (counts[1] < 0), "is no count", clicks)
        stories, texts, parts = (cells.required_labels(sheet, c) for c in (test, headline, part))
    columns = stories.codes, np.arange(sheet.n_rows), texts.names[texts.codes], *counts
    names = "request_id", "item_id", *HEADLINE_COLUMNS[1:4]
    arms = pd.DataFrame(dict(zip(names, columns, strict=True)))
    is_training = parts.spread(parts.names.str.lower() == "train", False)
    if is_training.all() or not is_training.any():
        raise sheet.error(f"{part!r} must say `train` for some tests, and not for all")
    return arms[is_training], arms[~is_training]


CHOICE_TASKS: dict[str, Callable[[Path], tuple[Things, Things]]] = {
    "yeast_rows": partial(_people, "yeast", 0, 0),
    "scene_rows": partial(_people, "scene", 4, 0),
    "jester_rows": partial(_people, "jester8", 0, 5),
    "search": _search,
}
