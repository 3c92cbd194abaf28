"""A few unusable rows are set aside; and what only looks like a fault is none."""

import json
import warnings
from itertools import permutations

import numpy as np
import pandas as pd
import pytest

import dualjax
from dualjax import DualjaxWarning, InputError, read_log
from dualjax.cli import main
from dualjax.data.arrays import dense
from dualjax.models import Linear

N = 1000


def shop(n=N, n_items=4):
    random = np.random.default_rng(0)
    item, age = random.integers(n_items, size=n), random.integers(18, 80, n)
    click = 1 * (random.random(n) < np.where(item == 0, 0.4, 0.1))
    return pd.DataFrame({"item": item, "click": click, "propensity": 1 / n_items, "age": age})


def spoilt(frame, column, value, rows):
    frame = frame.astype({column: object})
    frame.loc[rows, column] = value
    return frame


def ridge(log):
    return dualjax.fit(log, "pessimistic_ridge", ridge=1.0, pessimism=0.0)


@pytest.mark.parametrize(
    "column, value, cause",
    [
        ("propensity", None, "propensity is missing"),
        ("propensity", 0, "propensity must be above 0"),
        ("propensity", 1.5, "propensity must be above 0"),
        ("click", None, "reward is missing"),
        ("click", "oops", "'click' is not a number"),
        ("age", "#REF!", "'age' is not a number"),
        ("age", "inf", "'age' is infinite"),
        ("item", None, "'item' is empty"),
        ("allowed", "8 9", "the shown item is not among"),
        ("time", "never", "'time' is not a time"),
    ],
)
def test_a_few_rows_are_set_aside(tmp_path, column, value, cause):
    frame = shop().assign(allowed="0 1 2 3", time=pd.date_range("2024", periods=N).astype(str))
    spoilt(frame, column, value, [3, 500]).to_csv(path := tmp_path / "log.csv", index=False)
    log, rest = read_log(path), frame.drop([3, 500])
    assert log.items.tolist() == [0, 1, 2, 3] and log.time is not None
    assert (log.action.tolist(), log.reward.tolist()) == (
        rest["item"].tolist(),
        rest.click.tolist(),
    )
    assert log.notes[-1].startswith(f"set aside 2 rows: {cause}")
    assert log.set_aside.place.to_dict() == {3: f"{path}, line 5", 500: f"{path}, line 502"}


def test_the_command_writes_them_out(tmp_path, capsys):
    frame = spoilt(spoilt(shop(), "age", "=A1", [7]), "propensity", None, [9])
    frame.to_json(log := tmp_path / "log.json", orient="records", lines=True)
    out = tmp_path / "bad.csv"
    assert main(["inspect", str(log), "--set-aside", str(out)]) == 0
    assert capsys.readouterr().out.count("set aside 1 row:") == 2
    rows = pd.read_csv(out)
    assert rows.place.tolist() == [f"{log}, line 8", f"{log}, line 10"] and rows.age[0] == "'=A1"
    assert main(["inspect", str(log), "--set-aside", str(log)]) == 2


def test_many_rows_or_unlike_ones_are_refused():
    frame = shop()
    with pytest.raises(InputError, match=r"row 0: propensity is missing.*100 of 1,000 rows"):
        read_log(spoilt(frame, "propensity", None, frame.index[::10]))
    clicked = frame.index[frame.click > 0]
    with pytest.raises(InputError, match=r"propensity is missing.*their mean reward is 1,"):
        read_log(spoilt(frame, "propensity", None, clicked[:10]))
    with pytest.raises(InputError, match=r"'x' in 'click'.*rewards are unknown"):
        read_log(spoilt(frame, "click", "x", clicked[:45]))
    with pytest.raises(InputError, match="row 0: propensity is missing"):
        read_log(spoilt(frame.assign(weight=[500] + [1] * (N - 1)), "propensity", None, [0]))


def test_a_clear_gain_stands_and_the_audit_tells():
    table = np.tile(np.eye(4)[0], (N, 1))  # with rows for those too
    with pytest.warns(DualjaxWarning, match="set aside: 2 .propensity is missing"):
        result = dualjax.evaluate(spoilt(shop(), "propensity", None, [1, 2]), table, estimators=())
    assert result.verdict == "better"


@pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")
def test_a_gain_that_they_could_have_made_is_none():
    j = np.arange(6000)
    click = j // 10 % 20 < np.where(j % 10, 2, 3)  # the first item earns 0.15, and the rest 0.1
    frame = pd.DataFrame({"item": j % 10, "click": 1 * click, "propensity": 0.1})
    log = read_log(spoilt(frame, "propensity", None, j[::29]))
    result = dualjax.evaluate(log, np.eye(10)[0], estimators=(), periods=1)
    assert "207 rows that were set aside could change" in result.reason
    assert result.verdict == result.periods[0].verdict == "cannot tell"
    trusted = read_log(log, trust="set aside")
    assert dualjax.evaluate(trusted, np.eye(10)[0], estimators=()).verdict == "better"


def test_a_page_goes_with_its_row():
    j = np.arange(N)
    frame = shop().assign(request_id=j // 2, position=j % 2, item=j % 4)
    log = read_log(spoilt(frame, "propensity", None, [5]), propensity_kind="conditional")
    assert log.set_aside.index.tolist() == [4, 5] and set(np.bincount(log.page)) == {2}


def test_every_layout_sets_rows_aside(tmp_path):
    frame = shop().assign(propensity=np.where(np.arange(N) == 5, 1.5, 0.25))
    expected = frame.click.drop(5).tolist()
    lines = (f"{r.item + 1}:{-r.click}:{r.propensity} | age:{r.age}\n" for r in frame.itertuples())
    (tmp_path / "log.vw").write_text("".join(lines))
    feedback = {"context": frame[["age"]].to_numpy(), "pi_b": np.full((N, 4, 1), 0.25)}
    feedback |= {"action": frame["item"], "reward": frame.click, "pscore": frame.propensity}
    views = pd.DataFrame({"user": range(N), "event": "view", "item": 1})
    stream = pd.concat([frame.assign(user=range(N), event="recommendation"), views])
    for source in (tmp_path / "log.vw", feedback, stream):
        log = read_log(source)
        assert log.reward.tolist() == expected and log.set_aside.index.tolist() == [5]
        assert log.declared.set_aside.share == pytest.approx([1 / (N - 1)])


def test_items_without_a_row_have_no_features():
    frame, table = shop(n_items=40), pd.DataFrame({"item": range(2, 40), "price": range(2, 40)})
    log = read_log(frame, items=table)
    assert log.items[log.action].tolist() == frame["item"].tolist()
    np.testing.assert_equal(log.catalogue.items.values[:, 0], [np.nan, np.nan, *range(2, 40)])
    assert log.items[~log.listed].tolist() == [0, 1]
    with pytest.raises(InputError, match="has no row in items, which lacks 22 of 40"):
        read_log(frame, items=table[20:])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")
def test_items_without_a_row_are_not_served_and_keep_their_features():
    frame, table = shop(n_items=8), pd.DataFrame({"item": range(8), "price": range(1, 9)})
    asked, later = (
        frame[["age"]][:50],
        shop(N + 1, 8).sample(frac=1, random_state=0).assign(age=lambda f: f.age + 0.5),
    )
    whole = dualjax.fit(read_log(frame, items=table))
    assert 0 in whole.recommend(asked)
    updated = whole.update(later, items=table[1:])
    for policy in (dualjax.fit(log := read_log(frame, items=table[1:])), ridge(log), updated):
        assert 0 not in policy.recommend(asked, 7)
    assert 0 not in whole.recommend(log, 7)
    assert dense(updated.encoder.item_features)[:, 0].tolist() == table.price.tolist()


def test_a_pinned_row_and_a_request_without_candidates():
    frame = spoilt(shop().assign(request_id=range(N)), "item", 9, [4])
    candidates = pd.DataFrame(
        {"request_id": np.arange(4, 4 * N) // 4, "item": [0, 1, 2, 3] * (N - 1)}
    )
    log = read_log(frame, candidates=candidates)
    assert log.set_aside.index.tolist() == [0, 4] and log.n_items == 4


@pytest.mark.parametrize("value", [1, 12.5, True, "yes"])
def test_a_left_join_leaves_zeros_empty(tmp_path, value):
    frame = shop()
    joined = frame.assign(click=[value if click else None for click in frame.click])
    joined.to_csv(tmp_path / "1.csv", index=False)
    frame.to_parquet(tmp_path / "2.parquet")
    for source in (joined, tmp_path):
        log = read_log(source)
        assert (log.reward[:N] > 0).tolist() == (frame.click > 0).tolist() and log.set_aside.empty
    with pytest.raises(InputError, match="reward is missing"):
        read_log(frame.assign(click=None))


def test_an_id_with_few_values_is_a_category():
    j = np.arange(N)
    frame = shop().assign(appID=j % 4 + 100, customer_id=j % 4, device_id=j % 200)
    assert read_log(frame).schema.categorical == {"appID": ("100", "101", "102", "103")}


@pytest.mark.parametrize("label", ["Total", "Grand total:", ""])
def test_a_row_of_totals_is_no_event_and_no_visitor(tmp_path, label):
    frame = shop()
    totals = f"{label},{frame.click.sum()},,{frame.age.sum()}\n"
    (path := tmp_path / "log.csv").write_text(frame.to_csv(index=False) + totals)
    log = read_log(path)
    assert (len(log), log.n_items, len(log.set_aside)) == (N, 4, 0)
    with pytest.warns(DualjaxWarning, match="line 1002: left out, as a row of totals"):
        assert len(ridge(log).recommend(path)) == N


def test_a_key_that_no_row_has_is_a_gap(tmp_path):
    frame = shop()
    objects = [{"age": a, "kids": a % 3} if a % 2 else {"age": a} for a in frame.age.tolist()]
    policy = ridge(frame := frame.drop(columns="age").assign(ctx=objects))
    expected = policy.scores(pd.DataFrame({"ctx.age": [30], "ctx.kids": [np.nan]}))
    (path := tmp_path / "visitors.json").write_text(json.dumps({"id": 1, "ctx": {"age": 30}}))
    for visitor in (path, {"ctx": {"age": 30}}, pd.DataFrame({"ctx": [{"age": 30}]})):
        np.testing.assert_allclose(policy.scores(visitor), expected)
    childless = frame[[len(each) == 1 for each in objects]]
    np.testing.assert_allclose(policy.scores(read_log(childless)), policy.scores(childless))
    assert policy.scores(pd.DataFrame({"ctx": [None]})).shape == (1, 4)
    with pytest.raises(InputError, match=r"needs the column ctx\.age"):
        policy.scores(pd.DataFrame({"age": [30]}))


@pytest.mark.parametrize("rows", [(1, 5, 9), (0, 4, 8), (2, 3, 4), (1, 2, 3)])
def test_a_list_may_fill_some_rows_of_a_feed(rows):
    """Every list is logged once, and earns its expected reward. The best is worth 0.340 a slot."""
    rate = np.array([0.38, 0.34, 0.3, 0.2, 0.1])
    item = np.ravel([*permutations(range(5), 3)])
    pages = {"request_id": np.arange(len(item)) // 3, "position": np.resize(rows, len(item))}
    log = read_log(pages | {"item": item, "click": rate[item], "propensity": 0.2})
    assert log.position.tolist() == [0, 1, 2] * 60
    model = Linear(np.zeros((log.n_features, 5), np.float32), np.float32(rate))
    policy = dualjax.Policy.from_params(model, log, scale="raw")
    with warnings.catch_warnings(action="ignore"):  # that the policy has seen this log
        result = dualjax.evaluate(log, policy, estimators=())
    assert result.estimates["ips"].value == pytest.approx(0.340, abs=1e-6)


@pytest.mark.parametrize("written", ["{}\u00a0865,5", "${},865.50", "{}\u202f865,50 €"])
def test_long_amounts_are_no_text(written):
    frame = shop().assign(income=[written.format(j % 900 + 1) for j in range(N)])
    log = read_log(spoilt(frame, "income", "#REF!", [0]), features=["income"])
    assert log.contexts[:, 0].tolist() == [1000 * (j % 900) + 1865.5 for j in range(1, N)]


def test_times_that_end_in_utc():
    written = ["2024-01-31 10:00:00 UTC", "2024-01-31 10:00:00.25 UTC"]
    log = read_log(shop(2).assign(time=written), time="time")
    assert np.diff(log.time) == np.timedelta64(250, "ms")


def test_tuples_after_to_csv(tmp_path):
    frame = shop(4).assign(place=[(1.5, -2), (3, 4)] * 2, tags=[("a",), ("a", "b")] * 2)
    frame.to_csv(tmp_path / "log.csv", index=False)
    log = read_log(tmp_path / "log.csv", ignore="age")
    assert log.schema.columns == [
        ("place[0]", None),
        ("place[1]", None),
        ("tags", "a"),
        ("tags", "b"),
    ]
    assert log.contexts[:2].tolist() == [[1.5, -2, 1, 0], [3, 4, 1, 1]]
