"""Logs in several parts, in other frames, and too large to hold whole."""

import datetime
import os
import subprocess
import sys
import unicodedata
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dualjax
from dualjax import InputError, read_log
from dualjax.cli import main
from dualjax.io import condensing, read
from dualjax.io.containers import columnar
from experiments.studies import flaws

pytestmark = pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")


def shop(n=60, seed=0):
    return flaws.shop(np.random.default_rng(seed), n, np.array([0.05, 0.1, 0.2]))


def content(log):
    columns = log.items[log.action], log.reward, log.propensity, log.contexts
    return log.schema, *(np.float32(column).tolist() for column in columns)


def test_parts_are_one_log(tmp_path):
    frame = shop()
    frame[:20].to_parquet(tmp_path / "day1.parquet")
    frame[20:40][frame.columns[::-1]].rename(columns=str.upper).to_csv(tmp_path / "day2.csv")
    frame[:0].to_csv(tmp_path / "day3.csv")
    frame[40:].to_json(tmp_path / "day10.jsonl", orient="records", lines=True)
    for name in ("_SUCCESS", ".day1.crc"):
        (tmp_path / name).write_text("1")
    files = [next(tmp_path.glob(f"day{day}.*")) for day in (1, 2, 3, 10)]
    for source in (tmp_path, f"{tmp_path}/day*", files, [frame[:7], pl.from_pandas(frame[7:])]):
        assert content(read_log(source)) == content(read_log(frame))
    frame[20:40].assign(propensity=[0.5, 3] * 10).to_csv(files[1])
    with pytest.raises(InputError, match=r"day2.csv, line 3: propensity 3"):
        read_log(tmp_path)
    frame.drop(columns="age").to_csv(files[1])
    with pytest.raises(InputError, match=r"day2.csv: its columns differ .*day1.parquet in age"):
        read_log(tmp_path)


def test_a_partitioned_folder_keeps_its_column(tmp_path):
    frame = shop().sort_values("device", kind="stable")
    frame.to_parquet(tmp_path / "log", partition_cols=["device"], index=False)
    for source in (tmp_path / "log", f"{tmp_path}/log/*/*.parquet"):
        assert content(read_log(source)) == content(read_log(frame))


def test_standard_input_and_several_files(tmp_path, capsys):
    command = [sys.executable, "-m", "dualjax", "inspect", "-"]
    assert b"events              60" in subprocess.check_output(command, input=shop().to_parquet())
    for name in "ab":
        (tmp_path / name).write_text(f"1:1:0.5 | {name}\n")
    assert main(["inspect", str(tmp_path / "a"), str(tmp_path / "b")]) == 0
    assert "events              2" in capsys.readouterr().out


@pytest.mark.parametrize("form", [pl.from_pandas, pa.table, lambda frame: frame.to_dict("list")])
def test_other_frames_fit_serve_and_evaluate(form):
    frame = shop().assign(device=lambda f: f.device.astype("category"), city="x")
    frame["tags"] = [{"a": "b", "v": [1.0, i]} for i in range(len(frame))]
    assert content(read_log(form(frame))) == content(read_log(frame))
    policy = flaws.learn(form(frame))
    assert np.array_equal(policy.scores(form(frame)), policy.scores(frame))
    assert dualjax.evaluate(form(frame), policy, estimators=()).findings[0].check == "overlap"


def test_odd_columns_are_used_or_noted(tmp_path):
    n, table = 60, pa.table(shop())
    odd = {
        "key": pa.array([uuid.UUID(int=i).bytes for i in range(n)], pa.uuid()),
        "blob": pa.array([f'{{"a": {i}}}' for i in range(n)], pa.json_()),
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((n, 1, 2))),
        "month": pa.array(pd.Series(pd.period_range("2024-01", periods=2, freq="M").repeat(30))),
        "band": pa.array(pd.Series(pd.interval_range(0, 2).repeat(30))),
        "bin": pa.array(pd.cut(pd.Series(range(n)), 2)),
        "wait": pa.array([datetime.timedelta(i) for i in range(n)]),
        "span": pa.array([(1, 2, i) for i in range(n)], pa.month_day_nano_interval()),
        "pairs": pa.array([[("a", 1)]] * n, pa.map_(pa.string(), pa.int8())),
        "raw": pa.array([b"\xff"] * n),
        "nothing": pa.nulls(n),
    }
    for name, values in odd.items():
        log = read_log(both := table.append_column(name, values))
        assert name in " ".join(log.notes), name
        assert flaws.learn(log).recommend(both).shape == (n, 1)
    pq.write_table(table.append_column("key", odd["key"]), tmp_path / "log")
    assert read_log(tmp_path / "log", user="key").user_ids[1] == str(uuid.UUID(int=1))


@pytest.mark.parametrize("cell", [list, np.array, lambda v: {"a": v[0], "b": "x"}])
def test_vectors_and_objects_survive_to_csv(tmp_path, cell):
    frame = shop().assign(v=[cell([i / 4, 2.0]) if i else None for i in range(60)])
    frame.to_csv(path := tmp_path / "log.csv")
    (schema, *ours), (expected, *theirs) = content(read_log(path)), content(read_log(frame))
    assert schema == expected and schema.width > 4
    np.testing.assert_array_equal(ours[-1], theirs[-1])
    policy = flaws.learn(frame)
    assert np.array_equal(policy.scores(path), policy.scores(frame))


def test_composed_and_decomposed_letters_are_one():
    one, other = (unicodedata.normalize(form, "café") for form in ("NFD", "NFC"))
    frame = pd.DataFrame({"item": [one, other, "tea"], "click": [1, 1, 0], "at": [one, other, "x"]})
    policy = flaws.learn(frame.assign(user=[one, other, "u"]))
    assert policy.items.tolist() == [one, "tea"]  # as first written
    rest = frame[1:].assign(propensity=0.5)
    assert np.array_equal(policy.scores(read_log(rest)), policy.scores(frame)[1:])
    assert dualjax.evaluate(rest, policy, estimators=()).diagnostics.unsupported_mass == 0


def test_a_cost_is_minimised():
    frame = shop(3000).rename(columns={"click": "churn"})
    assert dualjax.fit(read_log(frame, cost="churn"), "best_item").recommend(frame[:1]) == [[0]]
    with pytest.raises(InputError, match="cost= if less is better"):
        read_log(frame)


def test_a_small_log_is_read_as_the_policy_has_its_features():
    frame = shop(200).assign(zip=lambda f: np.where(f.index < 199, 10 + f.index % 3, "N1"))
    policy = flaws.learn(read_log(frame, categorical=["zip"]))
    assert dualjax.evaluate(frame[:40], policy, estimators=()).diagnostics.events == 40


@pytest.mark.parametrize("lacking", [(), ("position",), ("n_actions", "n_rounds", "pi_b")])
def test_open_bandit_dicts_and_arrays_serve_and_evaluate(lacking):
    frame = shop(300)
    x = np.column_stack([frame.age, frame.index % 3])
    whole = {"context": x, "action": frame["item"], "reward": frame.click, "n_actions": 3}
    whole |= {"pscore": frame.propensity, "position": np.arange(300) % 2, "n_rounds": 300}
    policy = flaws.learn(read_log(whole, categorical=["x1"]))
    given = {name: value for name, value in whole.items() if name not in lacking}
    for contexts in (given, x, {"context": x}):
        np.testing.assert_allclose(policy.scores(contexts)[::2], policy.scores(whole)[::2])
    assert dualjax.evaluate(given, policy, estimators=()).diagnostics.events == 300
    assert read_log(given | {"context": None}, ignore=[]).n_items == 3


def test_a_frame_that_was_fitted_as_an_array_serves_as_a_frame():
    frame = shop()
    policy = flaws.learn(dualjax.Log.from_arrays(frame[["age"]], frame["item"], frame.click))
    assert np.array_equal(policy.scores(frame[["age"]]), policy.scores(frame[["age"]].to_numpy()))


@pytest.fixture
def small_memory(monkeypatch):
    monkeypatch.setattr(condensing, "WHOLE_CELLS", 200_000)
    monkeypatch.setattr(condensing, "HELD_CELLS", 150_000)
    monkeypatch.setattr(columnar, "BATCH_ROWS", 5000)


def test_a_large_log_is_sampled_without_bias(small_memory, tmp_path, capsys):
    frame = shop(60_000)
    frame.to_parquet(path := tmp_path / "log", row_group_size=5000)
    log = read_log(path, condense=True, progress=True)
    assert "60.0k/60.0k" in capsys.readouterr().err and len(read_log(path)) == 60_000
    assert len(log) <= 12_000 and log.count.sum() == pytest.approx(60_000)
    result, whole = (dualjax.evaluate(g, [0, 0, 1], estimators=()) for g in (path, frame))
    assert result.verdict == "better" and not result.findings
    assert result.estimates["dr"].low < whole.estimates["dr"].value < result.estimates["dr"].high
    policy = dualjax.fit(path, "best_item")
    assert "trained on" in dualjax.evaluate(path, policy, estimators=()).reason
    frame.loc[57_000, ["click", "propensity"]] = 100, 0  # so large a reward is surely kept
    frame.to_parquet(path, row_group_size=5000)
    assert read_log(path, condense=True).set_aside.place.tolist() == [f"{path}, row 57001"]


def test_equal_rows_of_a_large_log_are_merged_exactly(small_memory, tmp_path, monkeypatch):
    frame = shop(60_000).drop(columns="age")
    for day in range(6):
        frame[day::6].to_csv(tmp_path / f"{day}.csv")
    log = read_log(tmp_path, condense=True)
    assert np.bincount(log.action, log.count * log.reward).tolist() == [
        *frame.groupby("item").click.sum()
    ]
    assert len(log) == 12 and log.declared.weight_kind == "count"
    frame.to_parquet(path := tmp_path / "_big", row_group_size=5000)
    monkeypatch.setattr(read, "MAX_CONDENSED", 50_000)
    with pytest.raises(InputError, match="60,000 rows are more than the limit of 50,000"):
        dualjax.fit(path)


def test_a_users_compilation_cache_is_left_alone(tmp_path):
    (theirs := tmp_path / "jit_f-0-cache").write_bytes(b"their program")
    script = """
import jax
from experiments.runner.running import use_compilation_cache
use_compilation_cache(None)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: x + 1)(1)
"""
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, check=True)
    assert not done.stderr and theirs.exists() and list(tmp_path.glob("dualjax/*-cache"))


def test_ids_that_differ_only_in_case_are_two_with_a_note():
    log = read_log(
        {"item": ["Hat", "hat"], "click": [1, 0], "user": ["ann", "ANN"], "os": ["a b", "a\xa0b"]}
    )
    assert (log.n_items, log.n_users) == (2, 2)
    assert "items: these are spelt nearly alike, and stay apart: Hat, hat" in log.notes
    assert sum("spelt nearly alike" in note for note in log.notes) == 3
