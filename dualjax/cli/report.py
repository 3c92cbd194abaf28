"""A verdict as one HTML file with its plots, with no scripts and nothing to fetch."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dualjax.data.log import Log
from dualjax.evaluation.comparison import Comparison
from dualjax.ope import Estimate, Evaluation
from dualjax.ope.result import Part, parts_frame
from dualjax.workflows.tune import Tuning

GAIN = "reward per event, less the logging policy's"
PLOTTED = 25  # candidates
INK, ACCENT, MUTED, GRID = "#1f2933", "#1f63b5", "#7b8794", "#e4e7eb"
VERDICT_COLOURS = {"better": "#1b8755", "worse": "#c62f2f", "cannot tell": MUTED}
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2933; background: #fff; max-width: 54rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem } * + h1 { margin-top: 3.5rem }
h2 { font-size: 1.1rem; margin: 2rem 0 .3rem }
img { max-width: 100% } .wide { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; border-bottom: 1px solid #e4e7eb; text-align: right;
  overflow-wrap: normal }
th:first-child, td:first-child, .words td:last-child, .words th:last-child { text-align: left }
.box { padding: .7rem 1rem; margin: .6rem 0; border-left: 5px solid #7b8794; background: #f5f7fa }
.box b { display: block; font-size: 1.3rem } .better { border-color: #1b8755 }
.worse { border-color: #c62f2f } .warning { border-color: #d99a00; background: #fffaeb }
"""


def render(
    name: str, log: Log, policies: Sequence[str], result: Evaluation | Comparison | Tuning
) -> str:
    """`policies` describes each: a line that names it, and then its notes."""
    if isinstance(result, Comparison):
        parts = _pairs(name, result)
        for (title, each), policy in zip(result.evaluations.items(), policies, strict=True):
            parts += _evaluation(f"Does {title} beat the logging policy?", name, policy, each)
    else:
        title = "Does the policy beat the one that made the log?"
        if isinstance(result, Tuning):
            source = f"users of {name} that the tuning never saw"
            parts = _evaluation(title, source, policies[0], result.evaluation) + _candidates(result)
        else:
            parts = _evaluation(title, name, policies[0], result)
    parts += ["<h2>The log</h2>", _text(str(log)), _list(log.notes), _plot_exposure(log)]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>dualjax: {escape(name)}</title><style>{STYLE}</style>"
    )
    body = "\n".join(parts)
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n'


def _pairs(source: str, result: Comparison) -> list[str]:
    return [
        "<h1>Which policy is better?</h1>",
        _text(f"Judged on the same events of {source}."),
        *(_verdict(f"{p.name}: {p.verdict}", p.verdict, p.reason) for p in result.pairs),
        _plot_differences(result.pairs, "difference in reward per event"),
        _table(parts_frame(result.pairs)),
    ]


def _evaluation(title: str, source: str, policy: str, result: Evaluation) -> list[str]:
    summary, *choices = map(str.strip, policy.splitlines())
    names = list(result.differences)
    colours = [ACCENT if n in ("ips", "snips", "dr") else MUTED for n in names]
    return [
        f"<h1>{escape(title)}</h1>",
        _text(f"Judged on {source}. {summary}"),
        _verdict(result.verdict.capitalize(), result.verdict, result.reason),
        _text(" ".join(result.outlook())),
        *(f'<div class="box warning">{escape(_sentence(w))}</div>' for w in result.warnings),
        *_parts("By segment", result.segments, result.level),
        *_parts("By period", result.periods, result.level),
        *(["<h2>As the log grew</h2>", _plot_funnel(result.sequence)] if result.sequence else []),
        "<h2>Difference from the logging policy</h2>",
        _text(
            f"The logging policy earned {result.logging.value:.4g} per event, and this one would "
            f"earn {result.estimates['dr'].value:.4g} by the doubly robust estimate (dr). "
            f"Lines are {100 * result.level:g}% intervals. The grey estimators may be biased in "
            "return for a narrower interval, which leaves that bias out."
        ),
        _plot_intervals(names, list(result.differences.values()), colours, GAIN),
        _table(result.to_frame()),
        "<h2>How far the log can speak for the policy</h2>",
        _table(_diagnostics(result), "words"),
        *(["<h2>The policy</h2>", _list(choices)] if choices else []),
    ]


def _parts(title: str, parts: Sequence[Part], level: float) -> list[str]:
    if not parts:
        return []
    about = f"The {len(parts)} intervals are widened, so that they all hold with {100 * level:g}%."
    plot = _plot_differences(parts, GAIN)
    return [f"<h2>{title}</h2>", _text(about), plot, _table(parts_frame(parts))]


def _candidates(tuning: Tuning) -> list[str]:
    frame = tuning.to_frame().drop(columns="chosen")
    names = (frame.method + " " + frame.settings).str.strip().tolist()[:PLOTTED]
    estimates = [candidate.estimate for candidate in tuning.candidates[:PLOTTED]]
    colours = [ACCENT, *[MUTED] * (len(names) - 1)]
    label = f"reward per event, by cross-validated {tuning.estimator}"
    return [
        "<h2>Candidates</h2>",
        _text("The first was chosen. Being the best of many flatters its estimate here."),
        _plot_intervals(names, estimates, colours, label, around_zero=False),
        _table(frame),
        _list(tuning.notes),
    ]


def _diagnostics(result: Evaluation) -> pd.DataFrame:
    found = result.diagnostics
    known = "exact" if found.unsupported_is_exact else "estimated"
    clicks, unsupported = f"{found.effective_clicks:,.1f}", f"{found.unsupported_mass:.1%}"
    rows = [
        ("events", f"{found.events:,.0f}", f"in {found.users:,.0f} independent units"),
        ("effective sample size", f"{found.ess:,.1f}", "what the weighted events are worth"),
        ("effective clicks", clicks, "what the weighted clicks are worth"),
        ("largest weight", f"{found.max_weight:.4g}", "the most that one event counts"),
        ("mean weight", f"{found.mean_weight:.4g}", "near 1 if support is full"),
        ("unsupported mass", unsupported, f"choices the logger avoids ({known})"),
    ]
    return pd.DataFrame(rows, columns=["", "value", "meaning"])


def _verdict(title: str, verdict: str, reason: str) -> str:
    content = f"<b>{escape(title)}</b>{escape(_sentence(reason))}"
    return f'<div class="box {verdict.split()[0]}">{content}</div>'


def _table(frame: pd.DataFrame, kind: str = "") -> str:
    table = frame.to_html(index=False, border=0, na_rep="", float_format="{:.4g}".format)
    return f'<div class="wide {kind}">{table}</div>'


def _list(lines: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>"


def _text(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _plot_intervals(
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


def _plot_differences(parts: Sequence[Part], label: str) -> str:
    colours = [VERDICT_COLOURS[part.verdict] for part in parts]
    return _plot_intervals([p.name for p in parts], [p.difference for p in parts], colours, label)


def _plot_funnel(looks: Sequence[Part]) -> str:
    """A confidence sequence as the log grew."""
    axes, events = _axes(3), [look.events for look in looks]
    value, low, high = np.array([look.difference for look in looks]).T
    axes.fill_between(events, low, high, color=ACCENT, alpha=0.2, linewidth=0)
    axes.plot(events, value, color=ACCENT)
    axes.axhline(0, color=INK, linewidth=1)
    axes.set(xlabel="events so far", ylabel="difference in reward")
    return _image(axes.figure, "The confidence sequence of the difference")


def _plot_exposure(log: Log) -> str:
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
