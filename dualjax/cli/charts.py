"""The report's plots, each as an image that needs no file of its own."""

import base64
import io
from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dualjax.data.log import Log
from dualjax.ope import Estimate
from dualjax.ope.result import Part

INK, ACCENT, MUTED, GRID = "#1f2933", "#1f63b5", "#7b8794", "#e4e7eb"
VERDICT_COLOURS = {"better": "#1b8755", "worse": "#c62f2f", "cannot tell": MUTED}


def intervals(
    names: Sequence[str],
    estimates: Sequence[Estimate],
    colours: Sequence[str],
    label: str,
    around_zero: bool = True,
) -> str:
    axes = _axes(0.8 + 0.25 * len(names))
    for row, ((value, low, high), colour) in enumerate(zip(estimates, colours, strict=True)):
        axes.plot([low, high], [row, row], color=colour, linewidth=2)
        axes.plot(value, row, "o", color=colour)
    axes.set_yticks(range(len(names)), [name[:50] for name in names], parse_math=False)
    axes.set(ylim=(len(names) - 0.4, -0.6), xlabel=label)
    axes.grid(axis="x", color=GRID)
    if around_zero:
        axes.axvline(0, color=INK, linewidth=1)
    return _image(axes.figure, f"Intervals of the {label}")


def differences(parts: Sequence[Part], label: str) -> str:
    colours = [VERDICT_COLOURS[part.verdict] for part in parts]
    return intervals([p.name for p in parts], [p.difference for p in parts], colours, label)


def funnel(looks: Sequence[Part]) -> str:
    """A confidence sequence as the log grew."""
    axes, events = _axes(3), [look.events for look in looks]
    value, low, high = np.array([look.difference for look in looks]).T
    axes.fill_between(events, low, high, color=ACCENT, alpha=0.2, linewidth=0)
    axes.plot(events, value, color=ACCENT)
    axes.axhline(0, color=INK, linewidth=1)
    axes.set(xlabel="events so far", ylabel="difference in reward")
    return _image(axes.figure, "The confidence sequence of the difference")


def exposure(log: Log) -> str:
    figure = Figure(figsize=(8.5, 2.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    shown = np.sort(np.bincount(log.action, log.count, log.n_items))[::-1]
    ranks = np.unique(np.linspace(0, log.n_items, 500).astype(int))
    left.stairs(shown[ranks[:-1]] / shown.sum(), ranks, fill=True, color=MUTED)
    left.set(xlabel="items, most shown first", ylabel="share of events")
    if log.propensity is None:
        right.set_visible(False)
    else:
        bins = np.geomspace(min(log.propensity.min() / 1.2, 0.05), 1, 40)
        counts = np.histogram(log.propensity, bins, weights=log.count)[0]
        right.stairs(counts / counts.sum(), bins, fill=True, color=MUTED)
        right.set(xscale="log", xlabel="logged propensity")
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    return _image(figure, "How often each item was shown, and with what propensity")


def _axes(height: float) -> Axes:
    axes = Figure(figsize=(8.5, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _image(figure: Any, description: str) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    data = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{data}">'
