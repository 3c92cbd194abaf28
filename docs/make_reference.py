"""Writes docs/reference.md from the docstrings of the public names: `make reference`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import dualjax
from dualjax.checks.findings import Audit
from dualjax.evaluation.comparison import Comparison
from dualjax.losses import Loss
from dualjax.ope.result import Finding, Part
from dualjax.ope.support import Diagnostics
from dualjax.workflows.grid import Grid
from dualjax.workflows.tune import Tuning

PAGE = Path(__file__).with_name("reference.md")
# Public, though nobody needs to import them.
RETURNED = (Grid, Tuning, Diagnostics, Audit, Finding, Comparison, Part)
INTRODUCTION = """# Reference

Every public name, from its docstring; `help(name)` shows the same. These names
[stay](file-formats.md#two-promises). `make reference` writes this page.

Each loss is called as `loss(params, batch, hparams)`, and gives one number: see [`Loss`](#loss).
The estimators' symbols are those of [`Feedback`](#feedback), and N is the number of events."""


def modules(module: ModuleType = dualjax) -> Iterator[ModuleType]:
    yield module
    for name in module.__all__:
        if inspect.ismodule(inner := getattr(module, name)):
            yield from modules(inner)


def names(module: ModuleType) -> dict[str, object]:
    found = {name: getattr(module, name) for name in module.__all__}
    found = {name: value for name, value in found.items() if not inspect.ismodule(value)}
    return found | {kind.__name__: kind for kind in RETURNED if module is dualjax}


def members(kind: type) -> tuple[list[str], list[str]]:
    """A class's public attributes, and its public methods."""
    internal = re.findall(r"`(\w+)`", (kind.__doc__ or "").partition("Internal:")[2])
    ours = [base for base in kind.__mro__ if base.__module__.startswith("dualjax")]
    every = dict.fromkeys(m for base in ours for m in [*inspect.get_annotations(base), *vars(base)])
    assert set(internal) <= set(every), kind
    public = [name for name in every if not name.startswith("_") and name not in internal]
    routines = [name for name in public if inspect.isroutine(getattr(kind, name, None))]
    methods = [name for name in routines if callable(getattr(kind, name))]  # no cached properties
    return [name for name in public if name not in methods], sorted(methods)


def signature(function: object) -> str:
    """Without annotations, which the docstring's shapes say better."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def markdown(docstring: str) -> Iterator[str]:
    """Sections become lists, examples code, and indented paragraphs formulas."""
    for paragraph in docstring.partition("\n\nInternal:")[0].split("\n\n"):
        title, _, rest = paragraph.partition("\n")
        body = textwrap.dedent(rest)
        if title == "Example:" or title.startswith(">>>"):
            yield f"```pycon\n{body if title == 'Example:' else paragraph}\n```"
        elif title in ("Args:", "Attributes:", "Hyperparameters:"):
            listed = re.sub(r"^(\w[\w, ]*): ", r"- `\1`: ", body, flags=re.M)
            yield ("" if title == "Args:" else f"{title}\n\n") + listed
        elif title in ("Returns:", "Raises:"):
            yield f"{title} {body}"
        elif title.startswith("    "):
            yield f"```text\n{textwrap.dedent(paragraph)}\n```"
        else:
            yield paragraph


def entry(name: str, value: object, level: int) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    if not isinstance(value, type | Loss):
        yield f"`{name}{re.sub(r'self(, )?', '', signature(value))}`"
    yield from markdown(inspect.getdoc(value) or "")
    for method in members(value)[1] if isinstance(value, type) else ():
        yield from entry(f"{name}.{method}", getattr(value, method), level + 1)


def page() -> str:
    parts = [INTRODUCTION]
    for module in modules():
        parts += [f"## `{module.__name__}`", *markdown(inspect.getdoc(module) or "")]
        links = (f"[`{name}`](#{name.lower()})" for name in names(module))
        parts += [textwrap.fill(", ".join(links), 100)] * (module is dualjax)
        for name, value in names(module).items():
            parts += entry(name, value, 3)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
