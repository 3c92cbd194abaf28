"""Imports run one way, importing changes nothing, and the public surface stays as it is."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import dualjax
from dualjax.cli import flags as command_flags
from dualjax.learners.methods import METHODS, Learner
from dualjax.learners.options import OPTION_NAMES
from dualjax.ope.verdict import Diagnostics
from dualjax.workflows.grid import Grid
from dualjax.workflows.tuning import Tuning
from experiments import figures, rounds
from experiments.runner import sweep_flags
from experiments.runner.flagfiles import CONFIGS

# Each module may import only those before it.
LAYERS = """
errors atomic backend display schema archive arrays views log io merge matrix batch models features
ranking contexts policy_file policy losses solve parallel options objective initial shards
training embedding inputs learners methods grid fitting sim ope tuning __init__ cli __main__
""".split()  # noqa: SIM905
ROOT = Path(dualjax.__file__).parent


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    for path in ROOT.rglob("*.py"):
        layer = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for name in imported(path):
            package, inner, *_ = [*name.split("."), ""]
            assert package != "experiments", path
            assert package != "jaxopt" or path.name == "lbfgs.py", path
            if package == "dualjax" and layer in LAYERS:
                target = inner if inner in LAYERS else "__init__"
                assert LAYERS.index(target) <= LAYERS.index(layer), f"{path} imports {name}"


def test_importing_is_quiet_and_changes_nothing():
    script = """
import sys, jax, absl.flags, absl.logging
before = dict(jax.config.values), list(absl.flags.FLAGS)
import dualjax
assert all(jax.config.values[name] == value for name, value in before[0].items())
assert list(absl.flags.FLAGS) == before[1]
assert not {"matplotlib", "sklearn", "recogym", "distributed"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def describe(name, value):
    """Its signature without annotations; a loss's hyperparameters; a class's public members."""
    if isinstance(value, dualjax.losses.Loss):
        yield " ".join([name, *sorted(value.defaults)])
    elif not callable(value):
        yield name
    elif not inspect.isclass(value):
        signature = inspect.signature(value)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        yield f"{name}{inspect.Signature(bare)}"
    else:
        internal = re.findall(r"`(\w+)`", value.__doc__.partition("Internal:")[2])
        ours = [c for c in value.__mro__ if c.__module__.startswith("dualjax")]
        members = dict.fromkeys(m for c in ours for m in [*inspect.get_annotations(c), *vars(c)])
        assert set(internal) <= set(members)
        public = [m for m in members if not m.startswith("_") and m not in internal]
        methods = [m for m in public if inspect.isroutine(getattr(value, m, None))]
        methods = [m for m in methods if callable(getattr(value, m))]  # not cached properties
        yield " ".join([name, *(m for m in public if m not in methods)])
        for member in sorted(methods):
            yield from describe(f"{name}.{member}", getattr(value, member))


def surface(module=dualjax):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from surface(value)
        else:
            yield from describe(f"{module.__name__}.{name}", value)


def current_surface():
    lines = list(surface())
    for returned in (Grid, Tuning, Diagnostics):
        lines += describe(f"returned {returned.__name__}", returned)
    for name, method in METHODS.items():
        own = [*method.hparams, *method.options] if isinstance(method, Learner) else []
        lines.append(" ".join(["method", name, *own]))
    words = {"options": OPTION_NAMES, "flagfiles": sorted(p.stem for p in CONFIGS.glob("*.cfg"))}
    for name, module in {"sweep": sweep_flags, "rounds": rounds, "figures": figures}.items():
        words[f"experiments.{name}"] = [f"--{flag}" for flag in module.define()]
    commands = next(
        a.choices for a in command_flags.parser()._actions if isinstance(a.choices, dict)
    )
    for name, parser in commands.items():
        words[f"dualjax {name}"] = [(a.option_strings or [a.dest])[0] for a in parser._actions[1:]]
    return lines + [" ".join([name, *listed]) for name, listed in words.items()]


def test_the_public_surface_is_pinned(data):
    """Lines, names and optional arguments may be added. None may ever be taken away."""
    assert current_surface() == (data / "public_surface.txt").read_text().splitlines()
