"""The figures of a sweep, from its tables."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from dualjax.methods import TUNED
from experiments import style
from experiments.settings import REFERENCES
from experiments.summary import gap_closed, over_seeds

LOGGING = {"epsilon": "ε-greedy", "released_epsilon": "ε-greedy (as released)"}
MAX_LINES = 12  # methods in one panel; more are ranked instead


def draw_sweep(folder: Path, results: pd.DataFrame, tuning: pd.DataFrame) -> list[Path]:
    crowded = results.method.nunique() - len(REFERENCES) > MAX_LINES and results.ctr.notna().all()
    paths = [
        style.save(ranking(results) if crowded else learning_curves(results), folder / "figure")
    ]
    for name in dict.fromkeys(TUNED.values()):
        if name in tuning and tuning[name].notna().any():
            paths.append(style.save(sensitivity(tuning, name), folder / f"tuning_{name}"))
        else:  # of an earlier request in this folder
            for kind in ("png", "pdf"):
                (folder / f"tuning_{name}.{kind}").unlink(missing_ok=True)
    return paths


def learning_curves(results: pd.DataFrame) -> Figure:
    """The KDD paper's Figure 2: CTR against the size of the log."""
    figure = _curves(results, "train_users", "Training users")
    figure.suptitle("CTR in A/B tests: mean and 95% interval over seeds", fontsize=11)
    return figure


def sensitivity(tuning: pd.DataFrame, name: str) -> Figure:
    """CTR against a hyperparameter, its values evenly spaced since grids crowd near an end."""
    rows = tuning[tuning[name].notna()]
    values = sorted(rows[name].unique())
    figure = _curves(rows.assign(place=rows[name].map(values.index)), "place", name)
    for axis in figure.axes:
        axis.set_xticks(
            range(len(values)), [f"{v:g}" for v in values], rotation=60 * (len(values) > 6)
        )
    figure.suptitle(f"CTR against {name}: mean and 95% interval over tuning seeds", fontsize=11)
    return figure


def ranking(results: pd.DataFrame) -> Figure:
    """The share of the gap that each method closes, averaged over settings."""
    rows = gap_closed(results)[~results.method.isin(REFERENCES)]
    order = rows.groupby("method").gap.mean().sort_values().index
    figure, axes = style.panels(1, rows.logging.nunique(), sharey=True, sharex=True)
    figure.set_figheight(1.2 + 0.26 * len(order))
    for axis, (logging, part) in zip(axes.flat, rows.groupby("logging", sort=False), strict=True):
        per_seed = part.groupby(["method", "seed"]).gap.mean().reset_index()
        means = over_seeds(per_seed, ["method"], "gap").set_index("method").reindex(order)
        colours = [style.VERMILION if method == "auto" else style.SKY for method in order]
        axis.barh(order, 100 * means["mean"], xerr=100 * means["half"].fillna(0), color=colours)
        axis.set_title(f"{LOGGING.get(logging, logging)} logging", fontsize=10)
    figure.supxlabel(
        "Gap from logging policy to skyline closed (%), with 95% interval", fontsize=10
    )
    return figure


def _curves(table: pd.DataFrame, x: str, label: str) -> Figure:
    sizes, loggers, methods = (list(table[c].unique()) for c in ("n_items", "logging", "method"))
    figure, axes = style.panels(len(sizes), len(loggers), sharex=True, sharey="row")
    means = over_seeds(table, ["n_items", "logging", "method", x]).sort_values(x)
    for (n_items, logging), part in means.groupby(["n_items", "logging"]):
        axis = axes[sizes.index(n_items), loggers.index(logging)]
        axis.set_title(f"{n_items:,} items, {LOGGING.get(logging, logging)} logging", fontsize=10)
        for number, method in enumerate(methods):
            line, look = part[part.method == method], style.look(method, number)
            if method in REFERENCES and len(line):
                axis.axhline(100 * line["mean"].mean(), **look)
            elif len(line):
                style.band(axis, line[x], line["mean"], line["half"], look)
    for axis in axes[-1]:
        axis.set_xlabel(label)
    for axis in axes[:, 0]:
        axis.set_ylabel("CTR (%)")
    style.legend(figure)
    return figure
