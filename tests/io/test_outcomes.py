"""Outcomes in tables of their own, late ones, and sums of them."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import dualjax
from dualjax import DualjaxWarning, InputError, read_log, sim
from dualjax.cli import main
from dualjax.io.outcomes.ripening import delay_shares
from experiments.studies.late_outcomes import joined_elsewhere

START, LATER, HOUR = 1_741_000_000, "2030-01-01", 3600
FEED = sim.Feed(per_day=2000)


def impressions(n=40, **more):
    rows = np.arange(n)
    columns = {"request_id": rows, "item": rows % 3, "time": START + 60 * rows, "propensity": 1 / 3}
    return pd.DataFrame(columns | more)


def after(shown, rows, seconds=10, **more):
    some = shown.loc[rows, ["request_id", "item", "time"]]
    return some.assign(time=some["time"] + seconds, **more)


def noted(log, text):
    return any(text in note for note in log.notes)


EVENTS = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2), st.integers(0, 30)), max_size=25)


@settings(max_examples=15)
@given(EVENTS.filter(len), EVENTS, st.integers(1, 30))
def test_an_order_goes_to_the_last_impression_before_it(shown, orders, window):
    shown = list(dict.fromkeys(shown))
    due = [0] * len(shown)
    for user, item, time in set(orders):
        before = [
            (t, j) for j, (u, i, t) in enumerate(shown) if (u, i) == (user, item) and t <= time
        ]
        if before and time - max(before)[0] <= window:
            due[max(before)[1]] += 5
    tables = (pd.DataFrame(rows, columns=["user", "item", "time"]) for rows in (shown, orders))
    left, right = (table.assign(time=table["time"].astype(int) + START) for table in tables)
    options = {"reward": "order.value", "window": f"{window}s", "until": LATER, "trust": "orphans"}
    log = read_log(left, outcomes={"order": right.assign(value=5)}, **options)
    assert log.reward.tolist() == due


def test_repeats_count_once_and_two_orders_add_up():
    shown = impressions()
    orders = after(shown, [1, 1, 1, 2, 2], np.array([5, 9, 70, 5, 5]), value=[3, 3, 3, 4, 4])
    for ids, worth in (({"order_id": list("aabcc")}, 6), ({}, 9)):
        twice = pd.concat([shown, shown[:5]])
        log = read_log(twice, outcomes={"order": orders.assign(**ids)}, until=LATER)
        assert len(log) == 40 and log.reward.tolist()[:4] == [0, 1, 1, 0]
        assert log.outcomes["order.value"].tolist()[:4] == [0, worth, 4, 0]
    assert noted(log, "4 count, 1 repeated") and noted(log, "5 repeated impressions")


def test_files_are_named_by_their_stems_and_ids_match_by_the_one_rule(tmp_path):
    shown = impressions().assign(request_id=lambda t: "R" + t["request_id"].astype(str))
    shown["item"] = "00" + shown["item"].astype(str)
    clicks = after(shown, [1, 2, 3]).assign(item=[1.0, 2.0, 0.0], request_id=["r1", " r2", "R3"])
    clicks["time"] = pd.to_datetime(clicks["time"], unit="s", utc=True).dt.tz_convert("Asia/Tokyo")
    (tmp_path / "orders").mkdir()
    files = [tmp_path / n for n in ("clicks-01.csv", "monday_clicks.parquet", "orders/part-0.json")]
    clicks[:2].to_csv(files[0], index=False)
    clicks[2:].assign(time=clicks["time"].astype(str)).to_parquet(files[1], index=False)
    after(shown, [3, 4]).assign(time=lambda t: 1000 * t["time"]).to_json(files[2], orient="records")
    log = read_log(shown, outcomes=files[::-1], until=LATER, window="orders=1h,clicks=11s")
    found = {name: np.flatnonzero(values).tolist() for name, values in log.outcomes.items()}
    assert found == {"clicks": [1, 2, 3], "orders": [3, 4]} and log.reward.sum() == 3


def test_one_table_of_events_one_of_flags_one_of_dates_and_an_empty_one():
    shown = impressions(user=np.arange(40))
    outcomes = {
        "events": after(shown, [1, 2, 2], event=["click", "click", "cart"]),
        "like": after(shown, [4, 5], liked=["no", "yes"]),
        "order": pd.DataFrame({"user": [6], "sku": [0], "date": ["2025-03-03"]}),
        "refund": after(shown, []),
    }
    log = read_log(shown, outcomes=outcomes, until=LATER)
    found = {name: np.flatnonzero(values).tolist() for name, values in log.outcomes.items()}
    assert found == {"click": [1, 2], "cart": [2], "like": [5], "order": [6], "refund": []}


def test_pages_items_and_candidates():
    shown, items, candidates = sim.Shop(n_items=100, n_slots=3).tables("uniform", 300)
    shown["time"] = START + 60 * shown["request_id"] + shown["position"]
    clicks = shown[shown.pop("click") > 0]
    whole = np.isin(shown.index, clicks.index)
    options = {"items": items, "candidates": candidates, "window": "1h"}
    for keys in (["request_id", "item_id"], ["request_id", "position"]):
        log = read_log(
            shown, outcomes={"click": clicks[keys]}, until=START + 2 * HOUR + 2, **options
        )
        assert log.reward.tolist() == whole[:180].tolist()  # the page on the line waits whole
    of_pages = {"click": clicks[["request_id", "time"]]}
    log = read_log(shown, outcomes=of_pages, page_reward="click", until=LATER, **options)
    assert np.allclose(3 * log.reward, np.isin(shown["request_id"], clicks["request_id"]))
    with pytest.raises(InputError, match=r"no column 'item_id'.*page_reward='click'"):
        read_log(shown, outcomes=of_pages)


def test_a_few_bad_times_are_set_aside():
    shown = impressions(100)
    shown, clicks = (
        table.assign(time=pd.to_datetime(table["time"], unit="s").astype(str))
        for table in (shown, after(shown, range(0, 100, 2)))
    )
    shown.loc[7, "time"], clicks.loc[4, "time"] = "never", "soon"
    log = read_log(shown, outcomes={"click": clicks}, until=LATER)
    assert log.set_aside.index.tolist() == [7] and log.reward.sum() == 50


SHOWN = impressions()
CLICKS = after(SHOWN, range(0, 40, 2))


@pytest.mark.parametrize(
    ("clicks", "options", "said"),
    [
        (CLICKS.assign(request_id="x1"), {}, "'request_id' holds ids like 'x1', and there"),
        (CLICKS.assign(item="hat"), {}, "'item' holds ids like 'hat'"),
        (CLICKS.assign(request_id=99, time=START + 10**6), {}, "its times start at 2025-03-15"),
        (CLICKS.assign(time=CLICKS["time"] - HOUR), {}, "row 0: 20 of 20 .* different zones"),
        (CLICKS[["item", "time"]], {}, "need a request id, or a user and a time"),
        (CLICKS.assign(value=np.nan), {"reward": "click.value"}, "row 0: 'value' is missing"),
        (CLICKS, {"reward": "click + 2*order"}, "reward= names 'order'"),
        (CLICKS, {"reward": {"click": "much"}}, "a number for each column"),
        (CLICKS, {"window": 7}, "such as '30min'"),
        (CLICKS, {"window": {"clik": "1h"}}, "did you mean 'click'"),
        (CLICKS, {"until": "03/04/2025"}, "until= needs a time"),
        (CLICKS, {"window": "1 day"}, "no event is old enough"),
        (after(SHOWN, range(20), np.arange(20) % 2 * 1300), {}, "too short to show how late"),
    ],
)
def test_refusals_name_the_cause(clicks, options, said):
    with pytest.raises(InputError, match=said):
        read_log(SHOWN, outcomes={"click": clicks}, **options)


def test_delays_are_estimated_through_the_cut():
    random = np.random.default_rng(0)
    age, delay = random.uniform(0, 24, 20_000), random.exponential(5, 20_000)
    seen, share = delay_shares(delay[delay < age], age[delay < age])
    truth = stats.expon(scale=5).cdf(seen) / stats.expon(scale=5).cdf(24)
    assert np.abs(share - truth).max() < 0.02 < 0.08 < np.max(np.linspace(0, 1, len(seen)) - truth)


@pytest.mark.parametrize(("stop", "lag"), [(1.3, 0), (1.3, 0.5), (2.8, 0.5)])
def test_events_that_are_kept_have_their_outcomes(stop, lag):
    shown, clicks = FEED.tables(0, stop)[0], FEED.tables(0, stop - lag)[1]
    wrong_clock = clicks[:1].assign(request_id="r0", time=pd.Timestamp("2099-01-01"))
    log = read_log(shown, outcomes={"click": clicks if lag else pd.concat([clicks, wrong_clock])})
    final = shown["request_id"].isin(FEED.tables(0, 6).clicks["request_id"])[: len(log)]
    assert log.reward.sum() >= 0.99 * final.sum() - 2 and len(log) > 0.25 * len(shown)


def test_events_before_the_first_file_of_clicks_are_no_failures():
    with pytest.warns(DualjaxWarning, match="is a file missing"):
        log = read_log(FEED.tables(0, 3)[0], outcomes={"click": FEED.tables(1, 3)[1]})
    assert log.time.min() >= np.datetime64("2025-03-04")


def test_a_sum_of_a_tables_own_columns():
    table = impressions(4, click=[1, 1, 0, 1], spend=[None, 2.5, None, 1], returns=[0, 0, 0, 1])
    for reward in ("click+2*spend - returns*.5e1", {"click": 1, "spend": 2, "Returns": -5}):
        log = read_log(table, reward=reward)
        assert log.reward.tolist() == [1, 6, 0, -2] and log.n_features == 0
        assert log.outcomes["-returns"].tolist() == [0, 0, 0, -1]
    assert list(read_log(table, outcomes=["spend"]).outcomes) == ["spend", "click"]


@pytest.mark.parametrize("n_days", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_the_audit_finds_an_unripe_tail_and_no_daily_cycle(n_days):
    def late(table, **options):
        found = dualjax.audit(read_log(table, **options)).findings
        return [finding for finding in found if finding.check == "late outcomes"]

    assert not any(late(joined_elsewhere(seed, 20_000, n_days, 0)) for seed in range(2))
    table = joined_elsewhere(0, 20_000, n_days, 3)
    assert late(table) and not late(table, trust="late outcomes") and not late(table, window="12h")


@pytest.mark.slow
def test_an_unripe_tail_counts_neither_in_a_fit_nor_in_a_verdict():
    table, ripe = (joined_elsewhere(1, 10_000, 3, hours) for hours in (6, 0))
    with pytest.warns(DualjaxWarning, match="too young"):
        result = dualjax.evaluate(table, np.full((len(table), 4), 0.25), estimators=())
    n_kept = int(result.diagnostics.events)
    assert n_kept > len(table) / 2
    assert result.logging.value == pytest.approx(ripe["click"][:n_kept].mean(), rel=0.03)
    with pytest.warns(DualjaxWarning, match="too young"):
        assert dualjax.fit(table, "best_item").training_hashes.n_events == n_kept


@pytest.mark.slow
def test_a_gain_in_clicks_that_costs_purchases_shows():
    random, item = np.random.default_rng(0), np.arange(8000) % 2
    click = random.random(8000) < np.array([0.2, 0.1])[item]
    bought = click & (random.random(8000) < np.array([0.05, 0.6])[item])
    table = pd.DataFrame({"item": item, "click": click, "purchase": bought, "propensity": 0.5})
    log = read_log(table, outcomes="purchase")
    result = dualjax.compare(log, {"old": [0, 1], "new": [1, 0]}, estimators=())
    new = result.evaluations["new"]
    for parts, scale in ((new.outcomes, 1), (result.outcomes, 2)):
        for part, truth, verdict in zip(parts, (-0.025, 0.05), ("worse", "better"), strict=True):
            assert part.difference.low < scale * truth < part.difference.high
            assert part.verdict == verdict
    assert new.verdict == "better" and re.search(r"Worse by outcome: purchase -\d", str(new))
    assert result.to_dict()["outcomes"][0]["name"] == "new against old: purchase"


@pytest.mark.slow
def test_commands_go_from_raw_files_to_a_verdict_and_on_to_the_next_log(
    tmp_path, capsys, monkeypatch
):
    def run(line):
        assert main(line.split()) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    files = "{0}/impressions.csv --outcomes {0}/clicks.csv {0}/purchases.csv --ignore city".format
    run("simulate --feed a --days 1,2 --n-users 1500")
    run("simulate --feed b --days 2,4 --n-users 1500")
    run(f"fit {files('a')} --method best_item --out p")
    assert "purchases.value" in run(f"evaluate {files('b')} --policy p --estimators dr")
    run(f"update p {files('b')} --out p")
    (tmp_path / "shown.csv").write_text(run("recommend p b/impressions.csv --method softmax --k 2"))
    shown = pd.read_csv("shown.csv")
    for keys in (["request_id", "item"], ["row", "rank"], ["user_id", "item", "time"]):
        log = read_log("shown.csv", outcomes={"click": shown[keys][::7]}, until=LATER)
        assert log.page is not None and np.array_equal(log.reward, shown.index % 7 == 0)
