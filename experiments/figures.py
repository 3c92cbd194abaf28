"""Redraws every figure from the result tables, beside each table.

    python -m experiments.figures [--results_dir=FOLDER,...]

The paper's Figures 1, 3 and 4, which need no table, go into the first folder.
"""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from absl import flags

from dualjax.errors import InputError
from experiments import flagfiles, plots, rounds, style, toys
from experiments.summary import SETTING

DEFAULT_FOLDERS = ("docs/results", "results")


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    text = f"folders to search for tables (default: {', '.join(DEFAULT_FOLDERS)})"
    flags.DEFINE_list("results_dir", None, text, flag_values=values)
    given = flagfiles.parse(values, argv, __doc__).results_dir
    folders = [Path(name) for name in given or DEFAULT_FOLDERS if given or Path(name).is_dir()]
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"--results_dir: {folder} is not a folder")
    first = folders[0] if folders else Path(DEFAULT_FOLDERS[-1])
    first.mkdir(exist_ok=True)
    for folder in folders:
        for path in sorted(folder.rglob("results.csv")):
            if not path.with_name("evaluation.json").exists():  # an offline sweep has no figure
                tuning = path.with_name("tuning.csv")
                tables = _read(path), _read(tuning) if tuning.exists() else pd.DataFrame()
                print(*plots.draw_sweep(path.parent, *tables), sep="\n")
        for path in sorted(folder.rglob("rounds.csv")):
            table = _read(path, ["method", "epsilon", "round", "seed", "ctr"])
            print(style.save(rounds.draw(table), path.with_name("figure")))
    print(*toys.draw(first), sep="\n")


def _read(path: Path, needed: Sequence[str] = (*SETTING, "method", "seed", "ctr")) -> pd.DataFrame:
    try:
        table = pd.read_csv(path)
    except ValueError as error:
        raise InputError(f"{path}: not a result table ({str(error).strip()})") from None
    for column in needed:
        if column not in table:
            raise InputError(f"{path}: no column {column!r}; is it comma-separated, as written?")
        if column not in ("method", "logging"):
            bad = pd.to_numeric(table[column], errors="coerce").isna() & table[column].notna()
            if bad.any():
                raise InputError(f"{path}, line {bad.argmax() + 2}: {column} is not a number")
    if table.empty and path.name != "tuning.csv":
        raise InputError(f"{path}: the table has no rows")
    return table


if __name__ == "__main__":
    flagfiles.run(main)
