"""The Coat data, from the published files, gzipped or not, in a folder `coat`."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from dualjax.base.aliases import FilePath
from dualjax.base.errors import InputError
from dualjax.sim.data_sets import at_line, find_file, read_lines


class CoatData(NamedTuple):
    train: np.ndarray  # [users, coats] stars, or 0
    test: np.ndarray
    propensity: np.ndarray
    users: pd.DataFrame  # with `user_id` and a column for each category
    items: pd.DataFrame


def read_coat(folder: FilePath) -> CoatData:
    home = Path(folder).expanduser() / "coat"
    train = _matrix(home / "train.ascii")
    test, propensity = (_matrix(home / f"{n}.ascii", train.shape) for n in ("test", "propensities"))
    inner = home / "user_item_features"  # where the published archive has them
    sides = zip(("user", "item"), train.shape, strict=True)
    users, items = (_categories(inner if inner.is_dir() else home, *side) for side in sides)
    return CoatData(train, test, propensity, users, items)


def _categories(home: Path, side: str, n_rows: int) -> pd.DataFrame:
    """The map names each 0/1 column as `category:level`."""
    names = [line for _, line in read_lines(find_file(home / f"{side}_features_map.txt"))]
    row, column = np.nonzero(_matrix(home / f"{side}_features.ascii", (n_rows, len(names))))
    parts = pd.Series(names).str.partition(":").iloc[column]
    table = parts.set_axis(row).groupby([row, parts[0].to_numpy()])[2].first().unstack()
    return table.reindex(range(n_rows)).assign(**{f"{side}_id": np.arange(n_rows)})


def _matrix(path: Path, shape: tuple[int, ...] | None = None) -> np.ndarray:
    rows = []
    for number, line in read_lines(path := find_file(path)):
        with at_line(path, number):
            rows.append(np.array(line.split(), float))
            if len(rows[-1]) != len(rows[0]) or not (rows[-1] >= 0).all():
                raise ValueError(f"not {len(rows[0])} numbers of 0 or more, as on the first line")
    if shape not in (None, np.shape(rows)):
        cause = f"its shape is {np.shape(rows)}, where the other files need {shape}"
        raise InputError(f"{path}: {cause}")
    return np.array(rows)
