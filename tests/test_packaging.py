import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from dualjax import InputError
from dualjax.sim import recogym
from experiments.runner import workers
from experiments.studies import rivals


@pytest.mark.slow
def test_the_wheel_works_beside_a_users_own_experiments_folder(tmp_path):
    pytest.importorskip("hatchling")
    build = [sys.executable, "-m", "build", "--no-isolation", f"--outdir={tmp_path}"]
    subprocess.run([*build, Path(__file__).parents[1]], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:  # built from the sdist
        names = wheel.namelist()
        wheel.extractall(tmp_path / "site")
    assert {"dualjax/py.typed", "experiments/configs/quick.cfg"} <= set(names)
    assert "experiments/__init__.py" not in names

    (tmp_path / "experiments").mkdir()
    (tmp_path / "experiments" / "mine.py").write_text("print('mine')")

    def run(*arguments):
        env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.check_output([sys.executable, "-m", *arguments], cwd=tmp_path, env=env)

    assert run("experiments.mine").strip() == b"mine"
    assert b"450 cells" in run("experiments.sweep", "--flagfile=figure2", "--dry_run")


def test_a_missing_extra_gives_the_line_that_installs_it(monkeypatch):
    for name in ("distributed", "vowpalwabbit", "recogym.agents.abstract"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=r"pip install 'dask\[distributed\]'"):
        workers.dask("127.0.0.1:1", None).__enter__()
    with pytest.raises(InputError, match="pip install scikit-learn vowpalwabbit"):
        rivals.check_installed("vw_dr")
    with pytest.raises(InputError, match="pip install --no-deps recogym"):
        recogym.load.__wrapped__()
