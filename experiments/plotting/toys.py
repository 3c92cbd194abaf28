"""The KDD paper's Figures 1, 3 and 4: our losses on two actions under uniform logging."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import dualjax
from dualjax import losses
from dualjax.losses import Loss
from experiments.plotting import style

P_A = np.linspace(0.01, 0.99, 99)
TOY_LOSSES = {
    "IPS": (losses.ips, style.BLUE, "-"),
    "log-IPS": (losses.log_ips, style.VERMILION, "--"),
}
CASES = {
    "Clicks on a alone": (2, 0),
    "Equal clicks on a and b": (2, 2),
    "2 clicks on a, 1 on b": (2, 1),
}


def draw(folder: Path) -> list[Path]:
    figures = {
        "figure1": estimators(list(CASES)[-1:]),
        "figure3": estimators(list(CASES)),
        "figure4": penalties(),
    }
    return [style.save(figure, folder / name) for name, figure in figures.items()]


def objective(loss: Loss, clicks: tuple[int, int], **hparams: float) -> np.ndarray:
    """Minus the loss at each of `P_A`, on a log of just these clicks."""
    action = np.repeat([0, 1], clicks)
    ones = np.ones(len(action))
    batch = dualjax.pack(dualjax.Log.from_arrays(ones[:, None], action, ones, ones / 2, items=2))
    weights = np.log(np.stack([P_A, 1 - P_A], axis=1))[:, None]
    values = jax.jit(jax.vmap(lambda w: loss(dualjax.models.Linear(w, 0.0), batch, hparams)))(
        weights
    )
    return -np.asarray(values)


def estimators(cases: list[str]) -> Figure:
    figure, axes = style.panels(1, len(cases))
    for left, case in zip(axes.flat, cases, strict=True):
        left.set(title=case, xlabel="P(a)")
        for axis, (name, (loss, colour, line)) in zip(
            (left, left.twinx()), TOY_LOSSES.items(), strict=True
        ):
            _curve(axis, objective(loss, CASES[case]), label=name, color=colour, linestyle=line)
            axis.set_ylabel(f"{name} objective", color=colour)
        left.set_ylim(-0.05, 2.05)
    figure.suptitle("Dots mark the optima", fontsize=10)
    style.legend(figure)
    return figure


def penalties() -> Figure:
    figure, axes = style.panels(1, 2)
    lines = ["-", "--", "-.", ":", (0, (6, 2, 1, 2, 1, 2))]
    for axis, name, loss in zip(axes.flat, TOY_LOSSES, (losses.poem, losses.log_poem), strict=True):
        for svp, colour, line in zip((0, 0.25, 0.5, 1, 2), style.COLOURS, lines, strict=False):
            _curve(
                axis,
                objective(loss, (2, 1), svp=svp),
                label=f"svp = {svp}",
                color=colour,
                linestyle=line,
            )
        axis.set(title=f"{name} less the variance penalty", xlabel="P(a)", ylabel="Objective")
    figure.suptitle("2 clicks on a, 1 on b; dots mark the optima", fontsize=10)
    style.legend(figure)
    return figure


def _curve(axis: Axes, values: np.ndarray, **look: Any) -> None:
    axis.plot(P_A, values, **look)
    if np.ptp(values) > 1e-4:  # a flat objective has no optimum to mark
        first = np.argmax(values > values.max() - 1e-6)  # of a plateau
        axis.plot(P_A[first], values.max(), "o", color=look["color"])
