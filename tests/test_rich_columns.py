"""Sets, text, dates, histories and items that change, from the raw table to a served request."""

import importlib.util
from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dualjax
from dualjax import DualjaxWarning, InputError, losses
from dualjax.data import times
from dualjax.data.catalogue import Changes, no_features
from dualjax.data.versions import Versions
from dualjax.io.bags import words
from experiments.studies import raw_columns as study

pytestmark = pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")
TAGS = [["Film noir", "War"], ["War"], [], ["Drama", "Film noir", "War"], ["Drama", "War"]] * 4


def item_log(**columns):
    items = pd.DataFrame(columns).rename_axis("item_id").reset_index()
    return dualjax.read_log({"item_id": items["item_id"], "click": items.index % 2}, items=items)


def members(table, name):
    values, schema = table
    levels = np.array(schema.categorical[name])
    own = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
    return [levels[row > 0].tolist() for row in own[:, schema.starts[name] :][:, : len(levels)]]


@pytest.mark.parametrize(
    "written",
    [
        list,
        tuple,
        np.array,
        str,
        "|".join,
        "; ".join,
        ",".join,
        lambda tags: str(tuple(tags)),
        lambda tags: str(np.array(tags)),
    ],
)
def test_a_set_is_the_same_however_it_is_written(written):
    assert members(item_log(genres=[*map(written, TAGS)]).catalogue.items, "genres") == TAGS


def test_what_only_looks_like_a_set_or_a_text_is_neither():
    towns = [f"New Town {j % 4}" for j in range(20)]
    log = item_log(price=["1,5", "2,25"] * 10, town=towns, Action=[0, 1] * 10, v=[[1, 2]] * 20)
    schema = log.catalogue.items.schema
    assert schema.numeric == ("price", "Action", "v[0]", "v[1]")
    assert not schema.forms and len(schema.categorical["town"]) == 4


def test_a_category_that_ends_in_a_number_is_no_history():
    events = {"item_id": [*range(8)] * 5, "click": [0, 1] * 20}
    events |= {"segment": [f"segment {j % 5}" for j in range(40)], "seen": ["1 2", "3 4 5"] * 20}
    log = dualjax.read_log(events, items={"item_id": [*range(8)], "price": [*range(8)]})
    assert log.schema.forms == {"seen": "history"}


def test_words_in_any_script():
    assert words("Ｗhy  STRASSE?") == ["why", "strasse", "?", "why strasse", "strasse ?"]  # noqa: RUF001
    assert words("straße") == ["strasse"]
    assert words("東京都") == ["東", "京", "都", "東 京", "京 都"]
    assert words("हिन्दी भाषा")[:2] == ["हिन्दी", "भाषा"]  # with their vowel signs


@pytest.mark.parametrize(
    "written",
    [
        lambda dates: dates,
        lambda dates: dates.strftime("%Y-%m-%d"),
        lambda dates: dates.strftime("%d.%m.%Y"),
        lambda dates: dates.strftime("%b %d, %Y"),
        lambda dates: dates.strftime("%Y-%m-%d %H:%M:%S.%f UTC"),
        lambda dates: dates.strftime("%Y%m%d").astype(int),
        lambda dates: dates.as_unit("s").asi8,
        lambda dates: dates.as_unit("ms").asi8,
    ],
)
def test_a_date_is_the_same_however_it_is_written(written):
    log = item_log(release_date=written(pd.date_range("2024-01-10", periods=20)))
    assert log.catalogue.items.schema.forms == {"release_date": "date"}
    assert log.catalogue.items.values[:, 0].tolist() == [*range(19732, 19752)]


def test_a_date_that_could_be_either_is_left_out_with_the_cause():
    log = item_log(released=["01/02/2024", "03/02/2024"] * 10)
    assert "the day or the month first" in "".join(log.notes)
    assert not log.catalogue.items.schema.width


def test_a_time_that_follows_the_request_is_no_feature():
    shown = pd.date_range("2025-01-01", periods=200, freq="h")
    table = pd.DataFrame({"timestamp": shown, "item": 0, "click": [0, 1] * 100})
    table["updated_at"] = shown + pd.to_timedelta(table["click"] * 20, "min")
    table["signup"] = shown - pd.Timedelta(days=9)
    assert dualjax.read_log(table).schema.forms == {"signup": "date"}


def test_a_history_that_holds_the_click_itself_is_not_used():
    random = np.random.default_rng(0)
    item, click = random.integers(40, size=600), random.random(600) < 0.2
    history = [
        [*random.integers(40, size=3), *[j] * int(c)] for j, c in zip(item, click, strict=True)
    ]
    found = dualjax.audit(pd.DataFrame({"item": item, "click": click, "history": history}))
    assert ("outcome", "history") in [(each.check, each.column) for each in found.findings]


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.sets(st.tuples(st.integers(0, 3), st.integers(0, 9)), min_size=1), st.integers(-1, 10))
def test_an_item_is_joined_as_of_the_request(rows, time):
    rows = [*rows, *((item, -np.inf) for item in {item for item, _ in rows})]
    item, since = np.array(rows).T
    changes = Changes(item.astype(int).astype(str), since, no_features(len(rows)))
    found = Versions.of(np.arange(5), no_features(5).values, changes).rows(np.arange(5), time)
    for own, row in enumerate(found):
        past = [each for each in rows if each[0] == own and each[1] <= time]
        assert rows[row - 5] == max(past) if past else row == own


def test_dated_rows_need_a_time_and_must_differ_in_it():
    items = pd.DataFrame({"item_id": [1, 1, 2], "price": [3, 4, 5]})
    events = pd.DataFrame({"item_id": [1, 2], "click": [0, 1]})
    with pytest.raises(InputError, match="duplicate id, and no column of dates"):
        dualjax.read_log(events, items=items)
    with pytest.raises(InputError, match="needs a time; name its column with time="):
        dualjax.read_log(
            events, items=items.assign(valid_from=["2025-01-01", "2025-02-01", "2025-01-01"])
        )


@cache
def small(name):
    world = getattr(study, name)(np.random.default_rng(0), study.N_TESTS + 8000)
    return world, study.logged(world), dualjax.fit(study.logged(world))


@pytest.mark.parametrize("name", ["genres", "dates", pytest.param("feed", marks=pytest.mark.slow)])
def test_one_request_is_scored_as_in_a_table_and_after_loading(name, tmp_path, monkeypatch):
    world, _, policy = small(name)
    given = study.tables(world, slice(-5, None), False)
    policy.save(tmp_path / "policy")
    loaded = dualjax.load_policy(tmp_path / "policy").with_items(given["items"])
    expected = policy.scores(given["source"], items=given["items"])
    given["source"].to_csv(tmp_path / "requests.csv")
    np.testing.assert_allclose(loaded.scores(tmp_path / "requests.csv"), expected, atol=1e-3)
    monkeypatch.delattr("dualjax.serving.requests.as_requests")  # no reader of tables can step in
    for record, row in zip(given["source"].to_dict("records"), expected, strict=True):
        np.testing.assert_allclose(loaded.scores(record)[0], row, atol=1e-3)


@pytest.mark.slow
def test_a_request_without_a_time_is_of_now(monkeypatch):
    _, _, policy = small("feed")
    moment, record = study.START + 300 * study.HOUR, {"history": [1000, 1001]}
    monkeypatch.setattr(times, "now", moment.timestamp)
    then = policy.scores(record | {"timestamp": moment})
    np.testing.assert_allclose(policy.scores(record), then, atol=1e-5)
    np.testing.assert_allclose(policy.scores(pd.DataFrame([record])), then, atol=1e-5)
    assert then[0, 1190:1200].mean() > then[0, 1110:1120].mean() + 0.3  # fresh, and a day old
    with pytest.warns(DualjaxWarning, match="no column history; it counts as empty"):
        assert np.isfinite(policy.scores({"timestamp": moment})).all()


def test_no_later_row_of_an_item_changes_a_score():
    world, log, policy = small("prices")
    given = study.tables(world, slice(200), False)  # of the first day
    items = given["items"]
    later = items.assign(price=items["price"].where(items["valid_from"] == study.START, 1e3))
    first = items[items["valid_from"] == study.START].drop(columns="valid_from")
    scores = [policy.scores(given["source"], items=each) for each in (items, later, first)]
    np.testing.assert_allclose(scores[0], scores[1], atol=1e-6)
    np.testing.assert_allclose(scores[0], scores[2], atol=1e-6)
    shown = policy.scores(log)[np.arange(200), log.action[:200]]
    np.testing.assert_allclose(shown, scores[0][np.arange(200), log.action[:200]], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["genres", "dates", "feed", "prices"])
def test_raw_columns_do_as_well_as_features_made_by_hand(name):
    make, measure = study.STUDIES[name]
    found = measure(make(np.random.default_rng(1)), 1)
    assert found["raw"] > 0.96 * found["by hand"] > 1.5 * found["random"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["feed", "prices"])
def test_they_work_in_updates_verdicts_and_any_loss(name):
    world, log, _ = small(name)
    early, late = log.select(slice(1500)), log.select(slice(1500, None))
    first, chance = dualjax.fit(early), world.rate[-study.N_TESTS :].mean()
    assert study.value(world, first.update(late)) > max(
        0.99 * study.value(world, first), 1.3 * chance
    )
    assert dualjax.evaluate(late, first, estimators=()).estimates["dr"].value > log.mean_reward
    by_loss = dualjax.fit(log, losses.log_cb, l2=0.1, max_iterations=15)
    assert study.value(world, by_loss) > 1.1 * chance


def test_a_stream_of_views_gains_new_items_by_their_features():
    random, genre = np.random.default_rng(0), np.arange(120) % 4
    items = pd.DataFrame({"item_id": np.arange(120), "genre": study.GENRES[genre]})
    user, shown = np.arange(2000), random.integers(80, size=2000)
    views = pd.DataFrame({"user": user, "view": 4 * random.integers(20, size=2000) + user % 4})
    click = random.random(2000) < np.where(genre[shown] == user % 4, 0.5, 0.05)
    stream = pd.concat([views, pd.DataFrame({"user": user, "item": shown, "click": 1.0 * click})])
    policy = dualjax.fit(dualjax.read_log(stream, items=items[:80]))
    new = pd.DataFrame({"user": range(4), "view": range(100, 104)})
    assert (policy.recommend(new, items=items[80:])[:, 0] % 4).tolist() == [0, 1, 2, 3]
    assert policy.with_items(items).recommend({"views": [102]})[0, 0] % 4 == 2


def test_a_plain_table_uses_the_hour_and_words_only_where_they_predict():
    random, n = np.random.default_rng(0), 400
    hour, item = random.uniform(0, 2400, n), random.integers(2, size=n)
    table = pd.DataFrame({"time": study.START + hour * study.HOUR, "item": item})
    table["query"] = [" ".join(row) for row in random.choice([*"abcdefghij"], (n, 3))]
    table["click"] = random.random(n) < np.where(item == (hour % 24 > 12), 0.8, 0.1)
    policy = dualjax.fit(table)
    assert "query" not in policy.schema.forms
    assert [policy.recommend({"time": f"2026-01-01 {h}:00"})[0, 0] for h in ("05", 18)] == [0, 1]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("onnxruntime"), reason="needs the text extra")
def test_a_sentence_model_knows_words_that_the_log_never_had():
    pets, cars = (
        ["dog", "cat", "rabbit", "hamster", "parrot"],
        ["car", "truck", "bus", "van", "tractor"],
    )
    titles = [
        f"a {size} {thing}"
        for thing in pets + cars
        for size in ["new", "old", "big", "small", "red", "fine"]
    ]
    random = np.random.default_rng(0)
    shown = random.integers(60, size=2000)
    events = {"item_id": shown, "click": random.random(2000) < np.where(shown < 30, 0.4, 0.1)}
    items = pd.DataFrame({"item_id": range(60), "title": titles})
    try:
        log = dualjax.read_log(events, items=items, text_model="Xenova/all-MiniLM-L6-v2")
    except InputError as error:
        pytest.skip(f"the model cannot be had: {error}")
    new = pd.DataFrame({"item_id": [60, 61], "title": ["motor lorry", "kitten"]})
    scores = dualjax.fit(log).scores(pd.DataFrame({"request_id": [0]}), items=new)[0]
    assert scores[61] > scores[60] + 0.3
