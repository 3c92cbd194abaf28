"""The manual's web handler works, in a process that never imports JAX."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dualjax
from dualjax.cli import main
from experiments.studies.broken_days import day

ROOT = Path(__file__).parents[2]
CLIENT = """
import io, json, os, random, sys
from app import app

def post(path, body):
    data, statuses = json.dumps(body).encode(), []
    environ = {"PATH_INFO": path, "CONTENT_LENGTH": len(data), "wsgi.input": io.BytesIO(data)}
    answer = json.loads(app(environ, lambda status, _: statuses.append(status))[0])
    return answer | {"status": statuses[0][:3]}

random.seed(0)
for _ in range(400):
    visitor = {"age": random.randint(18, 79), "income": random.uniform(3e4, 7e4), "device": "app"}
    page = post("/recommend", visitor)
    for item in page["items"]:
        if random.random() < 0.15:
            assert post("/click", page | {"item_id": item})["status"] == "200"
assert not {"jax", "pandas", "pyarrow"} & set(sys.modules)
assert "income" in post("/recommend", {"age": 30})["error"]
os.replace("pinned.policy", "shop.policy")
assert all(post("/recommend", visitor)["items"][0] == 5 for _ in range(20))
assert "jax" not in sys.modules
"""
EVERY_POLICY = """
import json, sys, warnings
import dualjax

warnings.simplefilter("ignore")
found, asked = {}, json.loads(sys.argv[1])
for path, request in asked.items():
    policy = dualjax.load_policy(path)
    found[path] = policy.scores(request).tolist()
    policy.explore(request, method="thompson" if policy.posterior else "softmax")
assert not {"jax", "pandas"} & set(sys.modules)
dualjax.load_policy(path).recommend({name: [value] * 2 for name, value in request.items()})
assert "jax" not in sys.modules
import jax
assert len(jax.tree.leaves(policy.params)) > 1
print(json.dumps(found))
"""


def run(script, *arguments):
    command = [sys.executable, "-c", f"import sys; sys.path.append({str(ROOT)!r})\n{script}"]
    return subprocess.run([*command, *arguments], stdout=subprocess.PIPE, check=True).stdout


@pytest.mark.slow
def test_the_handler_serves_logs_and_swaps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "serving.md").read_text(encoding="utf-8")
    Path("app.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    policy = dualjax.recipe.regression(day(0, 2000))
    policy.save("shop.policy")
    policy.with_rules({"launch": {"pin": 5, "slot": 1}}).save("pinned.policy")
    run(CLIENT)
    shown, clicks = ([*map(str, Path().glob(f"{name}-*"))] for name in ("impressions", "clicks"))
    assert main(["update", "shop.policy", *shown, "--outcomes", *clicks, "--out", "next"]) == 0
    n_learnt = dualjax.load_policy("next").n_events - policy.n_events
    assert 600 < n_learnt <= sum(len(pd.read_json(each, lines=True)) for each in shown) == 1260


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")
def test_every_built_in_model_serves_without_jax(tmp_path, data):
    table, asked = day(0, 300), {}
    visitor = {"age": 30, "income": 40_000, "device": "app"}
    few = {"max_iterations": 2}
    both = dualjax.models.Additive({"lines": "linear", "curves": "mlp"})
    policies = [dualjax.fit(table, "log_cb", model=m, **few) for m in ("low_rank", "towers", both)]
    policies.append(dualjax.recipe.with_posterior(policies[-1], table))
    for j, policy in enumerate(policies):
        policy.save(tmp_path / f"{j}")
        asked[str(tmp_path / f"{j}")] = visitor
    for name, each in json.loads((data / "v4" / "expected.json").read_text()).items():
        request = {column: values[0] for column, values in each["requests"].items()}
        asked[str(data / "v4" / f"{name}.policy")] = request
    asked[str(data / "v4" / "blend.policy")] = asked.pop(str(data / "v4" / "blend.policy"))
    for path, scores in json.loads(run(EVERY_POLICY, json.dumps(asked))).items():
        expected = dualjax.load_policy(path).scores(pd.DataFrame([asked[path]]))
        np.testing.assert_allclose(scores, expected, rtol=1e-3, atol=1e-4)
