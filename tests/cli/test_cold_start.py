"""A small job is mostly imports and compilation, so both are kept few."""

import subprocess
import sys

import pytest

from dualjax.base import backend
from experiments.bench.commands import compiled_by, write_logs

LIGHT = """
import sys
from dualjax.cli import main
for command in sys.argv[1:]:
    assert main(command.split()) == 0, command
    assert not {"jax", "scipy.stats", "scipy.optimize"} & set(sys.modules), command
"""


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cold")
    write_logs(folder)
    return folder, compiled_by("fit monday.csv --out shop.policy", folder)


def test_a_small_fit_compiles_one_solver_for_each_family(fitted):
    _, programs = fitted
    assert programs.count("jit(_solve)") == 3 and len(programs) <= 4, programs


def test_a_small_evaluation_compiles_one_program(fitted):
    programs = compiled_by("evaluate tuesday.csv --policy shop.policy", fitted[0])
    assert len(programs) == 1, programs


@pytest.mark.slow
def test_commands_that_fit_nothing_start_without_jax(fitted):
    (fitted[0] / "rules.toml").write_text("[gone]\nexclude = [3]\n")
    commands = [
        "inspect monday.csv",
        "audit tuesday.csv --policy shop.policy",
        "rules shop.policy rules.toml --out ruled.policy",
        "recommend ruled.policy visitors.csv --method thompson",
        "explain shop.policy visitors.csv",
    ]
    done = subprocess.run(
        [sys.executable, "-c", LIGHT, *commands], cwd=fitted[0], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_an_option_that_xla_lacks_leaves_the_others(monkeypatch):
    expected, later = backend.compiler_options("least"), {"xla_gone": 1} | backend._LEAST
    monkeypatch.setattr(backend, "_LEAST", later)
    monkeypatch.setitem(backend._OPTIONS, "least", later)
    monkeypatch.setattr(backend, "_known_options", backend._known_options.__wrapped__)
    assert backend.compiler_options("least") == expected
    assert ("xla_backend_optimization_level" in expected) == backend.on_cpu()
