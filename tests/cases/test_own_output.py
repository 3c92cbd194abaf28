"""What `dualjax recommend` writes, `read_log` reads back with no option."""

import csv
import io
from contextlib import redirect_stdout

import numpy as np
import pandas as pd
import pytest

import dualjax
from dualjax import read_log
from dualjax.cli import main
from dualjax.data.arrays import dense

ITEMS = ["-20% coupon", "=1+1", "hat", "+size"]
N = 60


def visitors(n=N):
    j = np.arange(n)
    return pd.DataFrame(
        {
            "@place": np.array(["@home", "work, late", "-"])[j % 3],
            "change": np.array(["-3%", "4%", "+1.5%"])[j % 4 % 3],
            "tags": [[["men's", '5"'], ["-sale", "a,b", "x\\y"], [], ["é"]][i % 4] for i in j],
            "seen": [ITEMS[: i % 3] for i in j],
            "query": [f"-cheap red hats, size {i % 5}" for i in j],
            "signup": pd.Timestamp("2020-01-01") + pd.to_timedelta(j, "D"),
            "vector": [np.array([i, -0.5]) for i in j],
            "ctx": [{"os": "-ios" if i % 2 else None, "new": bool(i % 3), "n": -i} for i in j],
        }
    )


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A policy, and the text of two days' lists."""
    folder, random = tmp_path_factory.mktemp("own"), np.random.default_rng(0)
    log = visitors(400).assign(item=random.choice(ITEMS, 400), click=random.integers(2, size=400))
    policy = dualjax.fit(log, "pessimistic_ridge", ridge=1.0, pessimism=0.0)
    policy.save(folder / "policy")
    visitors().to_parquet(folder / "visitors")
    days = []
    for seed in "12":
        with redirect_stdout(io.StringIO()) as out:
            flags = ["--k", "3", "--method", "softmax", "--seed", seed]
            assert (
                main(["recommend", str(folder / "policy"), str(folder / "visitors"), *flags]) == 0
            )
        days.append(out.getvalue())
    return policy, days


def with_clicks(text):
    frame = pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False)
    return frame.assign(click=np.arange(len(frame)) % 7 // 6)


def test_no_cell_is_a_formula(served):
    for cell in (cell for row in csv.reader(io.StringIO(served[1][0])) for cell in row):
        assert not cell.startswith(tuple("=+-@")) or np.isfinite(float(cell))


@pytest.mark.parametrize("as_file", [True, False])
def test_the_same_values_come_back(served, tmp_path, as_file):
    frame = with_clicks(served[1][0])
    frame.to_csv(tmp_path / "log.csv", index=False)
    log = read_log(tmp_path / "log.csv" if as_file else frame)
    given = read_log(visitors().assign(item=ITEMS * (N // 4), click=0))
    assert sorted(log.items) == sorted(ITEMS)
    assert log.schema.without(["position"]) == given.schema
    own = [name != "position" for name, _ in log.schema.columns]
    np.testing.assert_allclose(dense(log.contexts)[::3, own], dense(given.contexts))


ARRANGEMENTS = {
    "one file": lambda days: [pd.concat(days)],
    "two files": lambda days: days,
    "click first": lambda days: [pd.concat(days).set_index("click").reset_index()],
    "an index": lambda days: [day.reset_index(names="") for day in days],
    "sorted": lambda days: [pd.concat(days).sort_values(["row", "rank"], kind="stable")],
    "shuffled": lambda days: [day.sample(frac=1, random_state=0) for day in days],
    "short lists": lambda days: [pd.concat([days[0][days[0]["rank"] != "3"], days[1]])],
}


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
def test_two_days_are_one_log(served, tmp_path, arrange):
    days = [
        with_clicks(text).assign(list_id=lambda f, d=d: d + f.row)
        for d, text in zip("ab", served[1], strict=True)
    ]
    for number, frame in enumerate(files := arrange(days)):
        frame.drop(columns="list_id").to_csv(tmp_path / f"{number}.csv", index=False)
    log, rows = read_log(tmp_path), pd.concat(files)
    assert log.declared.propensity_kind == "conditional"
    assert log.page.tolist() == pd.factorize(rows.list_id)[0].tolist()
    assert log.position.tolist() == (rows["rank"].astype(int) - 1).tolist()
    assert not {"row", "rank", "score"} & set(log.schema.starts)
