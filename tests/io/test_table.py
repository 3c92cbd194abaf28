"""Tables with a row per recommendation, and Open Bandit Pipeline's data."""

import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from dualjax.base.errors import InputError
from dualjax.io import read_log

SAVE = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "indexed": lambda frame, path: frame.to_csv(path),
    "tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "gzip": lambda frame, path: frame.to_csv(path, index=False, compression="gzip"),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}


def table(**columns):
    n = len(next(iter(columns.values())))
    return pd.DataFrame({"action": [0] * n, "reward": [1] * n, **columns})


def shown(log):
    return log.items[log.action].tolist()


@pytest.mark.parametrize("save", SAVE.values(), ids=SAVE)
def test_a_small_table_of_ones_own_in_every_format(tmp_path, save):
    ids = ["007", "7", "NA", "7"] * 5
    frame = pd.DataFrame(
        {
            "propensity": [0.25, 0.5] * 10,
            "country": ["fr", "de"] * 10,
            "reward": [1, 0, -1, 0] * 5,
            "age": np.arange(20) + 0.5,
            "user": ["b", "a"] * 10,
            "action": ids,
            "member": [True] * 20,
            "weight": [2] * 20,
            "allowed": ["007 7 NA", "7"] * 10,
        }
    )
    save(frame, path := tmp_path / "misleading.xlsx")
    for log in (read_log(path), read_log(frame)):
        assert shown(log) == ids
        assert log.schema.numeric == ("age", "member")
        assert log.schema.categorical == {"country": ("de", "fr")}
        assert log.contexts.tolist() == [[i + 0.5, 1, i % 2, 1 - i % 2] for i in range(20)]
        assert log.allowed.toarray().tolist() == [[1, 1, 1], [0, 1, 0]] * 10
        assert (log.user.tolist(), log.weight.tolist()) == ([0, 1] * 10, [2] * 20)
        assert log.reward.tolist() == frame.reward.tolist()
        assert log.propensity.tolist() == frame.propensity.tolist()


@given(
    ids=st.lists(st.text('07-eNA é,;"\n', min_size=1, max_size=4).filter(lambda i: i == i.strip())),
    form=st.sampled_from(list(SAVE)),
)
def test_ids_come_back_as_written(tmp_path_factory, ids, form):
    SAVE[form](table(action=[*ids, "7"]), path := tmp_path_factory.getbasetemp() / "ids")
    assert [str(i) for i in shown(read_log(path, item_labels=True))] == [*ids, "7"]


@pytest.mark.parametrize(
    ("ids", "items"),
    [
        (["10", "9", "-1"], [-1, 9, 10]),
        ([2.0, 1.0], [1, 2]),
        ([5901234123457, 4006381333931], [4006381333931, 5901234123457]),
        ([7, "NA"], ["7", "NA"]),
        ([2**64 + 1, 2**64], [str(2**64), str(2**64 + 1)]),
        (["2024-01-02", "2024-01-01"], ["2024-01-01", "2024-01-02"]),
    ],
)
def test_the_catalogue(tmp_path, ids, items):
    lines = [f'{{"action": {i!r}, "reward": 1}}\n'.replace("'", '"') for i in ids]
    (path := tmp_path / "log").write_text("".join(lines))
    assert read_log(path).items.tolist() == read_log(table(action=ids)).items.tolist() == items


def test_a_lone_huge_id_needs_the_option():
    frame = table(action=[3, 10**9, 5])
    with pytest.raises(InputError, match=r"row 1: item id '1000000000'.*item_labels=True"):
        read_log(frame)
    assert shown(read_log(frame, item_labels=True)) == [3, 10**9, 5]
    assert read_log(table(action=[3]), n_items=5).items.tolist() == [0, 1, 2, 3, 4]


def test_a_missing_propensity_is_not_assumed():
    log = read_log(table(x=[1.0]))
    assert log.propensity is None
    assert any("no propensity" in note for note in log.notes)


def test_ids_timestamps_and_outcomes_are_no_features():
    left = {
        "session_id": range(20),
        "orderId": range(20),
        "token": [f"k{i}" for i in range(20)],
        "created_at": range(1_700_000_000, 1_700_000_020),
        "when": pd.date_range("2024-01-01", periods=20),
        "day": ["13 Jan 2024"] * 20,
        "click": [1] * 20,
        "blank": [None] * 20,
    }
    kept = {"dwell_time": range(20), "paid": [0] * 20, "type": ["organic", "ad"] * 10}
    log = read_log(table(**left, **kept))
    assert [*log.schema.numeric, *log.schema.categorical] == list(kept)
    notes = " ".join(note for note in log.notes if note.startswith("left out"))
    assert all(name in notes for name in left)


def test_options_rename_choose_and_ignore():
    frame = pd.DataFrame(
        {"Sku": [1, 2], "won": [1, 0], "P": [0.5, 1], "weight": [70, 80], "shop_id": [10, 9]}
    )
    names = {"action": "sku", "reward": "won", "propensity": "p"}
    log = read_log(frame, **names, features=["weight"], categorical=["shop_id"])
    assert (log.weight, log.schema.categorical) == (None, {"shop_id": ("9", "10")})
    assert log.contexts.tolist() == [[70, 0, 1], [80, 1, 0]]
    log = read_log(frame, **names, ignore="weight")
    assert (log.weight, log.n_features) == (None, 0)


@pytest.mark.parametrize(
    "lists", [[["a", "b"], ["c", "a"]], ["a|b", "c|a"], ["a, b", "c,a"], ["['a' 'b']", "['c' 'a']"]]
)
def test_allowed_items_join_the_catalogue(lists):
    log = read_log(table(action=["a", "a"], allowed=lists))
    assert log.allowed.toarray().tolist() == [[1, 1, 0], [1, 0, 1]]


def test_objects_and_vectors_are_spread_into_features():
    log = read_log(table(ctx=[{"age": 3, "e": [1.0, 2.0]}, {"age": 4, "e": [5.0, 6.0]}]))
    assert log.schema.numeric == ("ctx.age", "ctx.e[0]", "ctx.e[1]")
    assert log.contexts.tolist() == [[3, 1, 2], [4, 5, 6]]


def test_many_levels_are_sparse():
    frame = table(x=np.arange(600.0), city=[f"c{i % 200:03}" for i in range(600)])
    log = read_log(frame)
    assert sparse.issparse(log.contexts)
    expected = pd.get_dummies(frame[["x", "city"]]).to_numpy(float)
    np.testing.assert_array_equal(log.contexts.toarray(), expected)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"propensity": [0.5, 0]}, {}, "row 1: propensity 0 must be above 0"),
        ({"propensity": [0.5, 1.5]}, {}, "row 1: propensity 1.5"),
        ({"reward": [0, np.nan]}, {}, "row 1: reward is missing"),
        ({"action": [1, None]}, {}, "row 1: 'action' is empty"),
        ({"x": [1, np.inf]}, {}, "row 1: 'inf' in 'x' is infinite"),
        ({"x": [1, 1e39]}, {}, "row 1: .* too large"),
        ({"x": ["1", "2", "oops"]}, {}, "row 2: 'oops' in 'x' .*categorical="),
        ({"allowed": ["0 1", "1"]}, {}, "row 1: the shown item is not among"),
        ({"allowed": ["0 1", ""]}, {}, "row 1: 'allowed' lists no item"),
        ({"x": [1]}, {"propensity": "p"}, "propensity= names 'p', but the columns are"),
        ({"x": [1]}, {"features": ["reward"]}, "cannot be a feature"),
        ({"x": [1]}, {"features": ["x"], "ignore": ["x"]}, "both"),
        ({"x": [1]}, {"n_items": 10**9}, "n_items must be"),
        ({"x": []}, {}, "no rows"),
    ],
)
def test_bad_tables(columns, options, message):
    with pytest.raises(InputError, match=message):
        read_log(table(**columns), **options)


def feedback(**changes):
    pi_b = np.array([[[0.5, 0.1], [0.5, 0.2], [0.0, 0.7]]] * 2)
    arrays = {"context": np.eye(2), "action": [1, 0], "reward": [1, 0], "pscore": [0.5, 0.1]}
    return {"n_rounds": 2, "n_actions": 3, "position": [0, 1], "pi_b": pi_b, **arrays, **changes}


def test_the_feedback_dict():
    log = read_log(feedback(action_context=np.eye(3)))
    assert (shown(log), log.n_items, log.position.tolist()) == ([1, 0], 3, [0, 1])
    assert log.contexts.tolist() == [[1, 0, 1, 0], [0, 1, 0, 1]]
    np.testing.assert_allclose(log.logging.toarray(), [[0.5, 0.5, 0], [0.1, 0.2, 0.7]])
    log = read_log(feedback(position=None, pi_b=None, pscore=None))
    assert (log.position, log.logging, log.propensity, log.n_features) == (None, None, None, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action": [0, 10**9]}, "row 1: action 1000000000 is outside"),
        ({"reward": [1]}, "'reward' has shape"),
        ({"reward": None}, "has no reward"),
        ({"context": [["a"], ["b"]]}, "must be numbers"),
        ({"position": [0, 2]}, "row 1: 'pi_b' has no such position"),
        ({"n_actions": "many"}, "n_actions must be"),
    ],
)
def test_bad_feedback(changes, message):
    with pytest.raises(InputError, match=f"^feedback dict.*{message}"):
        read_log(feedback(**changes))


def test_the_open_bandit_dataset(shared):
    log = read_log(path := shared / "obd/bts/men/men.csv")
    weights = 1 / log.n_items / log.propensity
    assert (weights * log.reward).mean() == pytest.approx(0.00300863, abs=1e-8)
    with path.open() as file:
        assert log.position.tolist() == [int(row["position"]) - 1 for row in csv.DictReader(file)]
    assert log.schema.categorical["position"] == ("1", "2", "3")
    assert (log.contexts[:, -3:].argmax(axis=1) == log.position).all()
    assert all(name.startswith("user-item_affinity") for name in log.schema.numeric)
    assert read_log(pd.read_csv(path, nrows=3)).n_items == 34


def test_every_shared_log_loads(shared):
    for path in filter(lambda path: path.is_file(), shared.rglob("*")):
        if shared / "real" in path.parents:
            continue  # data sets, and not logs
        if path.name == "item_context.csv":
            with pytest.raises(InputError, match="this is no log"):
                read_log(path)
        else:
            assert len(read_log(path)) > 1
