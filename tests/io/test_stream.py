"""RecoGym's logs and other streams, against a replay in plain Python; and writing them back."""

import csv
import gzip
import json
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from dualjax.base.errors import DualjaxWarning, InputError
from dualjax.io import read_log, write, write_log

HEADER = "t,u,z,v,a,c,ps,ps-a\n"
COLUMNS = ["time", "user", "event", "item", "reward", "propensity"]
events = st.lists(
    st.tuples(
        st.integers(0, 5),
        st.sampled_from(["ann", "007", "7"]),
        st.sampled_from(["view", "recommendation"]),
        st.sampled_from(["007", "7", "NA", 'a, "b"']),
    ),
    max_size=25,
).map(lambda rows: [*rows, (2, "7", "view", "7"), (3, "ann", "recommendation", "NA")])


def stream_frame(rows):
    outcomes = {"view": (None, None), "recommendation": (1.0, 0.25)}
    return pd.DataFrame([(*row, *outcomes[row[2]]) for row in rows], columns=COLUMNS)


def histories(log):
    counts = log.contexts[log.context].toarray()
    return [{i: n for i, n in zip(log.items.tolist(), row, strict=True) if n} for row in counts]


def saved(tmp_path, text):
    (path := tmp_path / "log.csv").write_text(text)
    return path


def assert_same(log, other):
    assert log.schema == other.schema
    for name in ("context", "action", "reward", "propensity", "user", "weight", "items"):
        np.testing.assert_array_equal(getattr(log, name), getattr(other, name), name)
    for ours, theirs in zip(log.views, other.views, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    for name in ("contexts", "allowed", "logging"):
        ours, theirs = getattr(log, name), getattr(other, name)
        assert (ours is None and theirs is None) or (ours != theirs).nnz == 0


def test_counts_match_the_released_code(data):
    log = read_log(data / "recogym_popularity_10.csv.gz")
    expected = json.loads((data / "losses.json").read_text())
    assert (len(log), log.reward.sum()) == (expected["events"], expected["clicks"])
    assert log.contexts[log.context].sum(axis=0).tolist() == expected["context_column_sums"]
    assert (1 / log.propensity).sum() == pytest.approx(expected["sum_inverse_propensity"])
    assert log.logging is None
    assert read_log(log) is log


def test_ps_a_is_the_share_of_views_and_contexts_are_shared(data):
    log = read_log(path := data / "recogym_ps_all_10.csv.gz")
    counts = log.contexts.toarray()
    np.testing.assert_allclose(log.logging.toarray(), counts / counts.sum(1)[:, None], atol=1e-6)
    seen, moments = Counter(), set()
    with gzip.open(path, "rt") as file:
        for row in csv.DictReader(file):
            seen[row["u"]] += row["z"] == "organic"
            moments |= {(row["u"], seen[row["u"]])} if row["z"] == "bandit" else set()
    assert len(counts) == len(moments)
    assert_same(log, read_log(pd.read_csv(path, dtype={"ps": str})))


def recogym_frame(vectors, users=(0,)):
    """A view and then recommendations for each user, in RecoGym's own types."""
    rows = [(0, "organic", 1, None, None, None, None)]
    rows += [(t, "bandit", None, 0, 0, 0.5, vector) for t, vector in enumerate(vectors, 1)]
    names = ["u", "t", "z", "v", "a", "c", "ps", "ps-a"]
    frame = pd.DataFrame([(u, *row) for u in users for row in rows], columns=names)
    return frame.astype({"t": "float32", "u": "UInt16", "v": "UInt16", "a": "UInt16"})


@pytest.mark.parametrize("as_file", [False, True])
def test_a_context_is_split_only_where_ps_a_differs(tmp_path, as_file):
    first, second = np.random.default_rng(0).dirichlet(np.ones(40), 2)
    frame = recogym_frame([first, second, first.copy()])
    log = read_log(saved(tmp_path, frame.to_csv()) if as_file else frame)
    assert (log.n_items, log.context.tolist()) == (40, [0, 1, 0])
    np.testing.assert_allclose(log.logging.toarray(), [first, second], atol=1e-7)


@pytest.mark.parametrize(
    ("vectors", "note"),
    [([(), ()], "empty"), ([np.full(2000, 1 / 2000)], "shortened"), ([(), [1, 0]], "some rows")],
)
def test_unusable_ps_a_is_left_out_with_a_note(tmp_path, vectors, note):
    log = read_log(saved(tmp_path, recogym_frame(vectors).to_csv()), n_items=2000)
    assert (log.logging, log.n_items) == (None, 2000)
    assert any(note in line and "ps-a" in line for line in log.notes)


def test_errors_count_the_lines_that_ps_a_wraps_over(tmp_path):
    frame = recogym_frame(list(np.random.default_rng(0).dirichlet(np.ones(40), 3)))
    frame.loc[3, "ps"] = 1.75
    text = frame.to_csv()
    line = text[: text.index(",1.75,")].count("\n") + 1
    assert line > 10
    with pytest.raises(InputError, match=f"log.csv, line {line}: propensity 1.75"):
        read_log(saved(tmp_path, text))


@pytest.mark.parametrize("dropped", [[], ["t"]])
def test_user_ids_that_wrap_around_are_different_users(dropped):
    frame = recogym_frame([()], users=[0, 20000, 40000, 65535, 0, 20000])
    log = read_log(frame.drop(columns=dropped))
    assert log.user.tolist() == log.views.user.tolist() == list(range(6))
    assert histories(log) == [{1: 1}] * 6


def test_joined_recogym_logs_keep_their_users_apart():
    assert read_log(pd.concat([recogym_frame([()], users=[0, 1])] * 2)).n_users == 4


@given(events, st.booleans())
def test_a_stream_is_a_replay_of_each_users_views(rows, timed):
    seen, expected = defaultdict(Counter), {}
    for at in sorted(range(len(rows)), key=lambda at: rows[at][0] * timed):
        _, user, event, item = rows[at]
        if event == "view":
            seen[user][item] += 1
        else:
            expected[at] = dict(seen[user])
    log = read_log(stream_frame(rows), ignore=[] if timed else ["time"])
    assert histories(log) == [expected[at] for at in sorted(expected)]
    assert log.items[log.action].tolist() == [rows[at][3] for at in sorted(expected)]


def test_options_name_a_streams_columns(tmp_path):
    path = saved(tmp_path, "who,saw,shown,won\nb,x,,\na,y,,\nb,,y,1\n")
    log = read_log(path, user="who", view="saw", action="shown", reward="won")
    assert (histories(log), log.propensity) == ([{"x": 1}], None)


@pytest.mark.parametrize(
    "times",
    [
        ("2024-02-01T00:30:00+00:00", "2024-02-01T01:00:00+02:00"),
        ("01/02/2024 09:00", "31/01/2024 09:00"),
        ("1 Feb 2024", "31 Jan 2024"),
        ("10", "9"),
    ],
)
def test_times_order_the_events(times):
    rows = [(times[0], "u", "recommendation", "a"), (times[1], "u", "view", "a")]
    assert histories(read_log(stream_frame(rows))) == [{"a": 1}]


def test_dates_with_two_orders_are_refused():
    rows = [("01/02/2024", "u", "recommendation", "a"), ("02/01/2024", "u", "view", "a")]
    with pytest.raises(InputError, match="day or the month first"):
        read_log(stream_frame(rows))


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ("1,0,bandit,,1000000000,0,0.5,()", {}, "line 3: item id '1000000000'.*item_labels"),
        ("1,0,bandit,,7,0,0.5,()", {"n_items": 5}, "line 3: item id '7' is outside 0 to 4"),
        ("1,0,bandit,,,0,0.5,()", {}, "line 3: 'a' is empty"),
        ("1,0,sale,,1,0,0.5,()", {}, "line 3: 'sale' in 'z' is neither"),
        ("1,0,bandit,,1,0,0.5,[0.5 x]", {}, "line 3: 'ps-a' is not a list of numbers"),
        ("1,0,bandit,,1,0,0.5,[0.5 0.2]", {}, "line 3: the logging probabilities sum to"),
        ("1,0,organic,1,,,,", {}, "no recommendations"),
        ("1,0,bandit,,1,0,0.5,()", {"features": ["t"]}, "features= does not apply"),
    ],
)
def test_bad_streams(tmp_path, row, options, message):
    with pytest.raises(InputError, match=message):
        read_log(saved(tmp_path, f"{HEADER}0,0,organic,1,,,,\n{row}\n"), **options)


def test_barcodes_in_recogyms_layout_are_labels(tmp_path):
    rows = "0,0,organic,4006381333931,,,,\n1,0,bandit,,5901234123457,1,0.5,()\n"
    assert read_log(saved(tmp_path, HEADER + rows)).items.tolist() == [4006381333931, 5901234123457]


def test_a_large_catalogue_stays_sparse():
    log = read_log(recogym_frame([()] * 3), n_items=100_000)
    assert (log.contexts.shape, log.contexts.nnz) == ((1, 100_000), 1)


@pytest.mark.parametrize("name", ["log.csv", "log.csv.gz", "log.parquet"])
@pytest.mark.parametrize("bare", [False, True])
def test_a_written_log_comes_back(data, tmp_path, name, bare):
    log = read_log(data / "recogym_ps_all_10.csv.gz")
    if bare:
        frame = pd.read_csv(data / "recogym_ps_all_10.csv.gz").drop(columns=["ps", "ps-a"])
        log = read_log(frame, n_items=12)
    else:
        allowed = sparse.csr_array(log.logging, dtype=bool)
        log = replace(log, weight=np.arange(len(log)) / 3, allowed=allowed)
    write_log(log, tmp_path / name)
    assert_same(log, read_log(tmp_path / name))
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_written_log_is_what_recogym_wrote(data, tmp_path):
    original = data / "recogym_popularity_10.csv.gz"
    write_log(read_log(original), path := tmp_path / "log.csv")
    pd.testing.assert_frame_equal(pd.read_csv(path), pd.read_csv(original), check_dtype=False)


@given(rows=events)
def test_any_ids_survive_writing(tmp_path_factory, rows):
    log = read_log(stream_frame(sorted(rows, key=lambda row: (row[1], row[0]))))
    write_log(log, path := tmp_path_factory.getbasetemp() / "any.csv")
    assert_same(log, read_log(path))


def test_what_cannot_be_written_is_said(data, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="views"):
        write_log(read_log(pd.DataFrame({"action": [0], "reward": [1]})), tmp_path / "log.csv")
    monkeypatch.setattr(write, "MAX_LOGGING", 10)
    with pytest.warns(DualjaxWarning, match="ps-a is left out"):
        write_log(read_log(data / "recogym_ps_all_10.csv.gz"), tmp_path / "log.csv")
    assert read_log(tmp_path / "log.csv").logging is None


@pytest.mark.parametrize(
    "option", [{"text": "t"}, {"request": "t"}, {"propensity_kind": "list"}, {"features": "t"}]
)
def test_a_tables_options_are_refused(data, option):
    with pytest.raises(InputError, match=f"{next(iter(option))}= does not apply to a stream"):
        read_log(data / "recogym_ps_all_10.csv.gz", **option)
