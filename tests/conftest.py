import os
from pathlib import Path

import hypothesis
import jax
import pytest

import dualjax

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.parent.name != "experiments")


@pytest.fixture(scope="session")
def data():
    """The folder of samples and reference figures that the project carries."""
    return Path(__file__).parent / "data"


@pytest.fixture(scope="session")
def shared():
    """Other people's data sets, which the project does not carry."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs ../shared")
    return folder


@pytest.fixture(scope="session")
def recogym_log(data):
    """300 users of popularity logging over 10 items, written by the real RecoGym."""
    return dualjax.read_log(data / "recogym_popularity_10.csv.gz")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests and their processes share compiled programs with each other, and not with the user."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    settings = {
        "jax_compilation_cache_dir": str(folder / "dualjax"),
        "jax_compilation_cache_max_size": 2**31,
        "jax_persistent_cache_min_compile_time_secs": 0.2,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        for name, value in settings.items():
            jax.config.update(name, value)
            patch.setenv(name.upper(), str(value))
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        yield


@pytest.fixture
def compilations():
    """The names of the programs that JAX builds during a test."""
    names = []

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
