"""Every public name is documented, its examples run, and the reference is made of them."""

import ast
import doctest
import importlib
import importlib.util
import inspect
import pkgutil
import pydoc
import re

import make_reference
import pytest

import dualjax
from dualjax import losses


def public():
    for module in make_reference.modules():
        for name, value in make_reference.names(module).items():
            yield f"{module.__name__}.{name}", value
            for method in make_reference.members(value)[1] if isinstance(value, type) else ():
                yield f"{module.__name__}.{name}.{method}", getattr(value, method)


def docstrings_with_examples():
    """Read from the source, since `doctest` does not look into decorated losses."""
    for found in pkgutil.walk_packages(dualjax.__path__, "dualjax."):
        tree = ast.parse(inspect.getsource(importlib.import_module(found.name)))
        nodes = (
            n for n in ast.walk(tree) if isinstance(n, ast.Module | ast.ClassDef | ast.FunctionDef)
        )
        for node in nodes:
            if ">>>" in (text := ast.get_docstring(node) or ""):
                yield pytest.param(found.name, text, id=f"{found.name}:{getattr(node, 'name', '')}")


def run(text, names):
    test = doctest.DocTestParser().get_doctest(text, names, "example", None, 0)
    assert not doctest.DocTestRunner().run(test, clear_globs=False).failed
    return test.globs


@pytest.fixture(scope="module")
def common_names():
    return run(dualjax.__doc__, {})


@pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")
@pytest.mark.parametrize(("module", "text"), list(docstrings_with_examples()))
@pytest.mark.slow
def test_example(module, text, common_names, tmp_path, monkeypatch):
    if module.endswith("recogym") and importlib.util.find_spec("recogym") is None:
        pytest.skip("needs RecoGym")
    monkeypatch.chdir(tmp_path)
    internal = {} if "Example:" in text else vars(importlib.import_module(module))
    run(text, internal | common_names)


def test_every_argument_and_attribute_is_described():
    for name, value in public():
        text = inspect.getdoc(value)
        assert text, name
        described = {
            n for line in re.findall(r"^    (\w[\w, ]*): ", text, re.M) for n in line.split(", ")
        }
        if isinstance(value, losses.Loss):
            needed = value.ranges
        elif isinstance(value, type):
            needed = make_reference.members(value)[0]
        else:
            needed = set(inspect.signature(value).parameters) - {"self"}
        assert set(needed) <= described, name


def test_every_name_has_an_example_and_every_loss_a_formula():
    for module in make_reference.modules():
        for name, value in make_reference.names(module).items():
            text = pydoc.render_doc(value, renderer=pydoc.plaintext)  # what `help` shows
            assert inspect.getdoc(value).splitlines()[0] in text and "Example:" in text, name
            if isinstance(value, losses.Loss):
                assert inspect.getdoc(value).split("\n\n")[1].startswith("    "), name


def test_the_reference_is_current():
    assert make_reference.PAGE.read_text(encoding="utf-8") == make_reference.page(), (
        "make reference"
    )
