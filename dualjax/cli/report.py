"""An evaluation as one HTML file, with no scripts and nothing to fetch."""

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
from dualjax.ope import Estimate, Evaluation
from dualjax.workflows.tuning import Tuning

INK, ACCENT, MUTED = "#1f2933", "#1f63b5", "#7b8794"
PLOTTED = 25  # candidates
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2933; background: #fff; max-width: 54rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem } h2 { font-size: 1.1rem; margin: 2rem 0 .3rem }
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
    name: str, log: Log, policy: str, result: Evaluation, tuning: Tuning | None = None
) -> str:
    source = "users of {} that the tuning never saw" if tuning else "{}"
    summary, *choices = map(str.strip, policy.splitlines())
    parts = [
        "<h1>Does the policy beat the one that made the log?</h1>",
        _text(f"Judged on {source.format(name)}. {summary}"),
        f'<div class="box {result.verdict.split()[0]}"><b>{result.verdict.capitalize()}</b>'
        f"{escape(_sentence(result.reason))}</div>",
        *(f'<div class="box warning">{escape(_sentence(w))}</div>' for w in result.warnings),
        "<h2>Difference from the logging policy</h2>",
        _text(
            f"The logging policy earned {result.logging.value:.4g} per event, and this one would "
            f"earn {result.estimates['dr'].value:.4g} by the doubly robust estimate (dr), on which "
            f"the verdict rests. Lines are {100 * result.level:g}% intervals. The grey estimators "
            "may be biased in return for a narrower interval, which leaves that bias out."
        ),
        _differences(result),
        _table(result.to_frame()),
        "<h2>How far the log can speak for the policy</h2>",
        _table(_diagnostics(result), "words"),
        *(_candidates(tuning) if tuning else []),
        *(["<h2>The policy</h2>", _list(choices)] if choices else []),
        "<h2>The log</h2>",
        _text(str(log)),
        _list(log.notes),
        _exposure(log),
    ]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>dualjax: {escape(name)}</title><style>{STYLE}</style>"
    )
    body = "\n".join(parts)
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n'


def _differences(result: Evaluation) -> str:
    names = list(result.differences)
    strong = [name in ("ips", "snips", "dr") for name in names]
    axes = _intervals(names, list(result.differences.values()), strong)
    axes.axvline(0, color=INK, linewidth=1)
    axes.set_xlabel("reward per event, less the logging policy's")
    return _image(axes.figure, "Each estimator's difference from the logging policy")


def _candidates(tuning: Tuning) -> list[str]:
    frame = tuning.to_frame().drop(columns="chosen")
    names = (frame.method + " " + frame.settings).str.strip().tolist()[:PLOTTED]
    estimates = [candidate.estimate for candidate in tuning.candidates[:PLOTTED]]
    axes = _intervals(names, estimates, [row == 0 for row in range(len(names))])
    axes.set_xlabel(f"reward per event, by cross-validated {tuning.estimator}")
    return [
        "<h2>Candidates</h2>",
        _text("The first was chosen. Being the best of many flatters its estimate here."),
        _image(axes.figure, "Each candidate's cross-validated estimate"),
        _table(frame),
        _list(tuning.notes),
    ]


def _intervals(names: Sequence[str], estimates: Sequence[Estimate], strong: Sequence[bool]) -> Axes:
    axes = Figure(figsize=(8.5, 0.8 + 0.25 * len(names)), layout="constrained").subplots()
    for row, ((value, low, high), is_strong) in enumerate(zip(estimates, strong, strict=True)):
        colour = ACCENT if is_strong else MUTED
        axes.plot([low, high], [row, row], color=colour, linewidth=2)
        axes.plot(value, row, "o", color=colour)
    axes.set_yticks(range(len(names)), [name[:50] for name in names], parse_math=False)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.grid(axis="x", color="#e4e7eb")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _exposure(log: Log) -> str:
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


def _diagnostics(result: Evaluation) -> pd.DataFrame:
    found = result.diagnostics
    known = "exact" if found.unsupported_is_exact else "estimated"
    rows = [
        ("events", f"{found.events:,.0f}", f"in {found.users:,.0f} independent units"),
        ("effective sample size", f"{found.ess:,.1f}", "what the weighted events are worth"),
        (
            "effective clicks",
            f"{found.effective_clicks:,.1f}",
            "what the weighted clicks are worth",
        ),
        ("largest weight", f"{found.max_weight:.4g}", "the most that one event counts"),
        ("mean weight", f"{found.mean_weight:.4g}", "near 1 if support is full"),
        (
            "unsupported mass",
            f"{found.unsupported_mass:.1%}",
            f"choices the logger avoids ({known})",
        ),
    ]
    return pd.DataFrame(rows, columns=["", "value", "meaning"])


def _image(figure: Any, description: str) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    data = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{data}">'


def _table(frame: pd.DataFrame, kind: str = "") -> str:
    table = frame.to_html(index=False, border=0, na_rep="", float_format="{:.4g}".format)
    return f'<div class="wide {kind}">{table}</div>'


def _list(lines: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>"


def _text(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."
