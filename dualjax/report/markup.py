"""Text as HTML. Each function escapes what it is given, but for a `body`, which is HTML already."""

from collections.abc import Iterable
from html import escape

import pandas as pd

# The browser enforces what the page promises.
POLICY = "default-src 'none'; style-src 'unsafe-inline'"
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2933; background: #fff; max-width: 56rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; print-color-adjust: exact }
h1 { font-size: 1.5rem; line-height: 1.25; margin-bottom: .3rem }
* + h1 { margin-top: 3.5rem; padding-top: 1.5rem; border-top: 2px solid #e4e7eb }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .3rem } h3 { font-size: 1rem; margin: 1.2rem 0 .2rem }
p { margin: .4rem 0 } small, summary { color: #52606d } summary { cursor: pointer }
details { margin: .6rem 0 } .wide { overflow-x: auto } ul { padding-left: 1.2rem }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; border-bottom: 1px solid #e4e7eb; text-align: right;
  overflow-wrap: normal }
th:first-child, td:first-child, .words td:last-child, .words th:last-child { text-align: left }
.box { padding: .7rem 1rem; margin: .7rem 0; border-left: 5px solid var(--colour);
  background: #f5f7fa } .box b { display: block; font-size: 1.3rem }
.box.warning { background: #fffaeb } .warning b { font-size: 1rem }
.better { --colour: #1b8755 } .worse { --colour: #c62f2f } .warning { --colour: #d99a00 }
.cannot, .grey { --colour: #7b8794 } .blue { --colour: #1f63b5 }
figure { margin: .6rem 0; font-variant-numeric: tabular-nums; break-inside: avoid }
small { display: block } figure > small { margin-top: .3rem }
.row { display: grid; grid-template-columns: 14rem 1fr 17rem; gap: 0 1rem; align-items: center;
  border-bottom: 1px solid #f0f2f5; font-size: .93rem; line-height: 1.35 }
.row > :first-child { padding: .2rem 0 }
.bars .row { grid-template-columns: 14rem 1fr 4rem } .row > :last-child { text-align: right }
.track { position: relative; align-self: stretch; min-height: 1.7rem; margin: 0 5px }
.track * { position: absolute; top: 50%; translate: 0 -50%; background: var(--colour) }
.span { height: 3px } .bar { height: .9rem } .zero { width: 1px; height: 100%; --colour: #1f2933 }
.dot { width: 10px; height: 10px; margin-left: -5px; border-radius: 50% }
@media (max-width: 44rem) {
  .row { display: flex; flex-wrap: wrap; padding-top: .4rem } .row > :first-child { flex-grow: 1 }
  .track { order: 1; flex-basis: 100%; min-height: 1.2rem } }
"""


def page(title: str, body: Iterable[str]) -> str:
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        f"<title>{text(title)}</title><style>{STYLE}</style>"
    )
    lines = ["<!doctype html>", f'<html lang="en"><head>{head}</head><body>', *body]
    return "\n".join([*lines, "</body></html>\n"])


def text(words: str) -> str:
    """Without control characters, or marks that would reverse the text after them."""
    return escape("".join(c if c.isprintable() or c in "\u200c\u200d" else " " for c in words))


def tag(name: str, words: str) -> str:
    return f"<{name}>{text(words)}</{name}>"


def box(kind: str, title: str, *sentences: str) -> str:
    body = tag("b", title) + "".join(tag("p", sentence) for sentence in sentences if sentence)
    return f'<div class="box {kind}">{body}</div>'


def bullets(lines: Iterable[str]) -> str:
    return f"<ul>{''.join(tag('li', line) for line in lines)}</ul>"


def folded(title: str, body: str) -> str:
    return f"<details>{tag('summary', title)}{body}</details>"


def table(frame: pd.DataFrame, kind: str = "") -> str:
    found = frame.to_html(index=False, border=0, na_rep="", float_format="{:.4g}".format)
    return f'<div class="wide {kind}">{found}</div>'


def sentence(words: str) -> str:
    return f"{words[0].upper()}{words[1:]}."
