"""Named numbers as bars. matplotlib is slow to import, so only drawing does that."""

import io
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

from dualjax.base.aliases import FilePath
from dualjax.base.atomic import atomic_write
from dualjax.base.errors import InputError, warn_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = ("png", "svg", "pdf")
MOST_PLOTTED = 12  # bars of one panel
UP, DOWN, MUTED, GRID = "#1f63b5", "#d9730d", "#7b8794", "#e4e7eb"
LONGEST_LABEL, LONGEST_TITLE = 60, 90


class Panel(NamedTuple):
    title: str
    labels: list[str]
    values: list[float]
    is_muted: bool = False

    def table(self, name: str, style: str) -> pd.DataFrame:
        """For a text. The labels are padded, since pandas would align them to the right."""
        labels = [shortened(label, 85) for label in self.labels] or ["nothing: all score alike"]
        width = max(map(len, labels))
        values = [format(value, style) for value in self.values or [0]]
        return pd.DataFrame({name: values, "term".ljust(width): [x.ljust(width) for x in labels]})


def shortened(text: str, length: int) -> str:
    """On one line. Each side of a × keeps its share, and its own two ends."""
    text = "".join(c if c.isprintable() else " " for c in text)
    if len(text) <= length:
        return text
    left, times, right = text.partition(" × ")
    if times and length > 20:
        left = shortened(left, max(length // 2, length - len(right) - 3))
        return left + times + shortened(right, length - len(left) - 3)
    return f"{text[: length - length // 3 - 1]}…{text[len(text) - length // 3 :]}"


def figure_format(path: FilePath) -> str:
    if (kind := Path(path).suffix[1:].lower()) not in FORMATS:
        raise InputError(f"{path}: a figure's name must end in .{', .'.join(FORMATS)}")
    return kind


def plot_bars(panels: Sequence[Panel], axis_label: str, path: FilePath | None) -> "Figure":
    from matplotlib.figure import Figure

    kind = None if path is None else figure_format(path)
    panels = panels or [Panel("No request has a candidate", [], [])]
    fonts, lacking = _fonts("".join(text for p in panels for text in (p.title, *p.labels)))
    as_written = {"parse_math": False, "usetex": False, "fontfamily": fonts}
    heights = [max(len(panel.labels), 1) for panel in panels]
    size = 9, 0.6 + 0.5 * len(panels) + 0.26 * sum(heights)
    figure = Figure(figsize=size, layout="constrained")
    every = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, labels, values, is_muted) in zip(every, panels, strict=True):
        colours = [MUTED if is_muted else DOWN if value < 0 else UP for value in values]
        bars = axes.barh(range(len(values)), values, 0.7, color=colours, zorder=2)
        axes.bar_label(bars, fmt="%.2g", padding=3, fontsize=8)
        names = [shortened(label, LONGEST_LABEL) for label in labels]
        axes.set_yticks(range(len(names)), names, fontsize=9, **as_written)
        # From the figure's edge, as long labels may leave the axes narrow.
        where = {"xycoords": ("figure fraction", "axes fraction"), "textcoords": "offset points"}
        heading = shortened(title, LONGEST_TITLE)
        axes.annotate(heading, (0.01, 1), (0, 7), weight="bold", **where, **as_written)
        axes.set_title(" ")  # keeps room for it
        axes.set(ylim=(max(len(names), 1) - 0.4, -0.6), xmargin=0.15)
        axes.tick_params(left=False, bottom=False)
        axes.spines[:].set_visible(False)
        axes.axvline(0, color=MUTED, linewidth=1)
        axes.grid(axis="x", color=GRID)
    every[-1].set_xlabel(axis_label)
    # A notebook then shows it, even if pyplot was never imported.
    figure._repr_png_ = partial(_drawn, figure, "png", 100)  # type: ignore[attr-defined]
    if path is not None:
        with atomic_write(path) as file:
            file.write(_drawn(figure, kind, 150))
        if lacking and kind != "svg":
            warn_of([f"{path}: no installed font has {lacking[:5]!r}; an .svg needs none"])
    return figure


def _drawn(figure: "Figure", kind: str | None, dpi: int) -> bytes:
    """An SVG keeps its text as text, which the viewer draws in any script."""
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph |Matplotlib currently does not support")
        figure.savefig(buffer := io.BytesIO(), format=kind, dpi=dpi)
    return buffer.getvalue()


def _fonts(text: str) -> tuple[list[str], str]:
    """Installed fonts that between them have these characters, and those that none has."""
    from matplotlib import font_manager, ft2font

    usual, names = font_manager.findfont("DejaVu Sans"), ["DejaVu Sans"]
    lacking = {ord(c) for c in text if c.isprintable()} - {*ft2font.FT2Font(usual).get_charmap()}
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: font.name):
        is_plain = font.weight == 400 and font.style == "normal" and "Last Resort" not in font.name
        if lacking and is_plain and Path(font.fname).exists():
            has = lacking & {*ft2font.FT2Font(font.fname).get_charmap()}
            names += [font.name] if has else []
            lacking -= has
    return [*names, "sans-serif"], "".join(map(chr, sorted(lacking)))
