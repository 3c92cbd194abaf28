"""Imports run one way, importing changes nothing, and the public surface stays as it is."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import dualjax
from dualjax.cli import flags as command_flags
from dualjax.methods import METHODS
from dualjax.options import OPTION_NAMES
from experiments import settings

# Each module may import only those before it.
LAYERS = """
errors atomic backend display schema archive log io merge matrix batch models features ranking
contexts policy_file policy losses solve parallel options objective initial shards training
embedding inputs learners methods grid fitting sim ope tuning __init__ cli __main__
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
            if package == "dualjax":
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
    """Its signature without annotations, and a class's public members."""
    if isinstance(value, dualjax.losses.Loss) or not callable(value):
        yield name
    elif not inspect.isclass(value):
        signature = inspect.signature(value)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        yield f"{name}{inspect.Signature(bare)}"
    else:
        yield name
        ours = [c for c in value.__mro__ if c.__module__.startswith("dualjax")]
        for member in sorted({m for c in ours for m in [*vars(c), *inspect.get_annotations(c)]}):
            if not member.startswith("_"):
                method = getattr(value, member, None)
                is_method = inspect.isfunction(method) or inspect.ismethod(method)
                yield from describe(f"{name}.{member}", method if is_method else None)


def surface(module=dualjax):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from surface(value)
        else:
            yield from describe(f"{module.__name__}.{name}", value)


def current_surface():
    lines = [*surface(), *(f"method {name}" for name in METHODS)]
    lines += [f"option {name}" for name in OPTION_NAMES]
    lines += [f"sweep --{name}" for name in settings.define()]
    commands = next(
        a.choices for a in command_flags.parser()._actions if isinstance(a.choices, dict)
    )
    for command, parser in commands.items():
        lines += [f"dualjax {command} {(a.option_strings or [a.dest])[0]}" for a in parser._actions]
    return lines


def test_the_public_surface_is_pinned(data):
    """A line may be added, or gain an optional argument. None may ever be taken away."""
    assert current_surface() == (data / "public_surface.txt").read_text().splitlines()
