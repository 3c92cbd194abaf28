"""The audit, on logs with one planted flaw and on their innocent look-alikes."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import dualjax
from dualjax import DualjaxWarning, InputError, audit, evaluate, read_log
from dualjax.data import sketch
from experiments.studies import flaws, verdicts
from experiments.studies.flaws import learn

pytestmark = pytest.mark.filterwarnings(
    "ignore::dualjax.DualjaxWarning", "error::RuntimeWarning:dualjax"
)
RATE = np.array([0.05, 0.1, 0.1, 0.25])
BEST = [0, 0, 0, 1]


def shop(n=4000, seed=0, rate=RATE):
    return flaws.shop(np.random.default_rng(seed), n, rate)


def found(log, policy=None, **options):
    return [(f.check, f.column) for f in audit(read_log(log, **options), policy).findings]


@pytest.mark.parametrize("draw", flaws.NULLS, ids=lambda draw: draw.__name__)
@pytest.mark.slow
def test_a_policy_that_gains_nothing_is_not_better(draw):
    """At 2.5%, two of five would be a chance of 1 in 170. The experiment runs 200 of each."""
    assert verdicts.tally(draw, range(5))["better"] <= 1


def test_clean_logs_keep_their_gains_and_raise_no_alarm():
    row = verdicts.tally(flaws.clean, range(8))
    assert row["better"] >= 7 and row["alarms"] <= 1


@pytest.mark.parametrize(
    ("spoil", "evidence"),
    [
        (lambda p: p / 2, "mean weight is 2"),
        (lambda p: np.random.default_rng(0).uniform(0.02, 0.5, len(p)), "cannot be right"),
        (lambda p: 2 * p, "add up to 2"),
    ],
)
def test_wrong_propensities(spoil, evidence):
    log = shop().assign(propensity=lambda f: spoil(f.propensity))
    with pytest.warns(DualjaxWarning, match=evidence):
        assert evaluate(log, [0.1, 0.4, 0.4, 0.1], estimators=()).verdict == "cannot tell"


def test_estimated_propensities_or_trust_get_past_wrong_ones():
    log = shop().assign(propensity=0.125)
    assert evaluate(read_log(log, trust="propensities"), BEST).verdict == "better"
    result = evaluate(log, BEST, estimate_propensity=True)
    assert "looks better" in result.reason and result.verdict == "cannot tell"
    with pytest.raises(InputError, match="did you mean 'propensities'"):
        audit(read_log(log, trust="propensitees"))


def test_a_table_that_peeked_at_the_shown_item():
    log = shop()
    table = np.where(log.click.to_numpy()[:, None], np.eye(4)[log["item"]], 0.25)
    result = evaluate(log, table, estimators=())
    assert result.verdict == "cannot tell" and "mean weight is 1.3" in result.reason


def test_items_that_are_each_shown_once_or_twice_are_no_fault():
    assert found(shop(800, rate=np.full(1000, 0.1))) == []


def test_a_leak_is_not_used_and_not_needed_for_serving(tmp_path):
    frame = shop().assign(stay=lambda f: f.click * (1.0 + f["item"]), cost=lambda f: f["item"] * 3)
    log = read_log(frame)
    assert found(log) == [("outcome", "stay"), ("item feature", "cost")]
    with pytest.warns(DualjaxWarning, match="'stay' is an outcome"):
        learn(log).save(tmp_path / "policy")
    policy = dualjax.load_policy(tmp_path / "policy")
    expected = learn(shop()).scores(shop())
    for contexts in (shop(), frame, log):
        np.testing.assert_allclose(policy.scores(contexts), expected, atol=1e-5)
    with pytest.raises(dualjax.InputError, match="the policy reads 3, which are age, device"):
        policy.scores(log.contexts)
    assert evaluate(shop(seed=1).assign(stay=lambda f: f.click), policy).verdict == "better"
    assert dualjax.tune(frame, ["best_item"]).policy.schema.numeric == ("age",)


def test_a_leak_that_was_asked_for_is_used_and_bars_the_verdict():
    train, test = (shop(seed=s).assign(stay=lambda f: f.click * (1.0 + f["item"])) for s in (0, 1))
    policy = learn(read_log(train, features=["stay"]))
    assert "the policy reads 'stay'" in evaluate(test, policy, estimators=()).reason
    assert "table may have been made" in evaluate(test, np.tile(BEST, (4000, 1))).reason
    assert learn(read_log(train, trust="stay")).schema.numeric == ("age", "stay")


def test_a_separating_column_does_not_break_the_regression():
    random = np.random.default_rng(37)
    item, click = random.integers(4, size=10_000), random.random(10_000) < 0.3
    log = dualjax.Log.from_arrays((click * 10.0 * (1 + item) ** 2)[:, None], item, click)
    assert np.isfinite(dualjax.recipe.regression(log).scores(log)).all()


def test_a_pages_category_is_no_fact_about_the_item():
    log = shop().assign(page=lambda f: np.where(f["item"] < 2, "hats", "shoes"))
    assert found(log) == [("item feature", "page")]
    assert found(log.assign(propensity=0.5, allowed=np.where(log["item"] < 2, "0 1", "2 3"))) == []


def test_a_feature_that_promises_a_click_on_one_item_is_no_outcome():
    assert found(shop().assign(click=lambda f: 1 * ((f.device == "app") & (f["item"] == 0)))) == []


def test_hillstroms_three_outcomes(shared):
    frame = pd.read_csv(shared / "real/hillstrom/hillstrom.csv.gz").assign(propensity=1 / 3)
    for reward in (names := {"visit", "conversion", "spend"}):
        expected = {("outcome", name) for name in names - {reward}}
        assert set(found(frame, action="segment", reward=reward)) == expected


def test_unnamed_visitors_are_resampled_as_users_are():
    log, who = flaws.visits(np.random.default_rng(0), np.full(100, 100))
    named = evaluate(log.assign(user=who), BEST, estimators=()).estimates["ips"]
    for column in ({"customer_id": who}, {"acct": who * 7}):
        result = evaluate(log.assign(**column), BEST, estimators=())
        assert [f.column for f in result.findings] == list(column)
        assert result.estimates["ips"] == pytest.approx(named, abs=0.003)


@pytest.mark.parametrize(
    ("log", "options", "said", "units"),
    [
        (shop().drop(columns="age").value_counts().reset_index(name="weight"), {}, "", 4000),
        (shop().assign(weight=np.arange(4000) % 9 + 1), {}, "kilograms", 4000),
        (shop().assign(weight=3), {"weight_kind": "count"}, "", 12_000),
        (shop().assign(n=3), {"weight": "n"}, "", 12_000),
        (shop().assign(weight=lambda f: 100 - 99 * f.click), {}, "is a sampling weight", 4000),
        (shop().assign(weight=lambda f: 1.5 + f["item"]), {}, "is no weight", 4000),
    ],
)
def test_what_a_weight_is(log, options, said, units):
    result = evaluate(read_log(log, **options), BEST, estimators=())
    assert [said in finding.evidence for finding in result.findings] == [True] * bool(said)
    assert (result.diagnostics.users, result.verdict) == (units, "better")


def test_no_verdict_rests_on_a_guess_at_the_weight():
    """The last item is good only for the heavy rows."""
    log = shop(rate=np.full(4, 0.1)).assign(weight=lambda f: np.where(f.index % 5, 1.5, 30.5))
    chance = np.where(log["item"] < 3, 0.2, np.where(log.weight > 2, 0.6, 0.1))
    log["click"] = np.random.default_rng(1).random(4000) < chance
    assert "rests on a guess" in evaluate(log, BEST).reason
    assert evaluate(read_log(log, weight_kind="sampling"), BEST).verdict == "better"


def test_counted_rows_are_tuned_as_their_events():
    counted = shop(20_000).drop(columns="age").value_counts().reset_index(name="weight")
    result = dualjax.tune(counted, ["best_item"]).evaluation
    assert result.verdict == "better" and result.diagnostics.events == pytest.approx(6000, rel=0.05)


@pytest.mark.parametrize("dropped", [[], ["age"]])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_shared_rows_are_left_out(tmp_path, dropped, is_shuffled):
    old, new = (shop(n, n, np.full(20, 0.2)).drop(columns=dropped) for n in (4000, 2000))
    learn(old).save(tmp_path / "policy")
    policy, both = dualjax.load_policy(tmp_path / "policy"), pd.concat([old, new])
    both = both.sample(frac=1, random_state=0) if is_shuffled else both
    both[both.columns[::-1]].to_csv(tmp_path / "log.csv", index=False)
    result, alone = (evaluate(log, policy, estimators=()) for log in (tmp_path / "log.csv", new))
    assert "left out" in result.warnings[0] and not alone.findings
    assert result.diagnostics.events == pytest.approx(2000, abs=10)
    assert result.estimates["ips"].value == pytest.approx(alone.estimates["ips"].value, abs=0.01)


def test_balanced_logs_with_equal_totals_are_not_taken_for_each_other():
    def balanced(seed):
        clicks = np.random.default_rng(seed).permutation(np.arange(2000) < 200)
        return pd.DataFrame({"item": np.arange(2000) % 5, "click": clicks, "propensity": 0.2})

    assert read_log(balanced(0)).fingerprint == read_log(balanced(1)).fingerprint
    policy = dualjax.fit(balanced(0), "best_item")
    assert not any(found(balanced(seed), policy) for seed in range(1, 20))


def test_the_same_visitors_on_another_day_are_no_overlap():
    monday, tuesday = shop(), shop(seed=1)
    assert found(tuesday.assign(age=monday.age, device=monday.device), learn(monday)) == []


def test_a_training_log_too_long_to_remember_bars_the_verdict(monkeypatch):
    monkeypatch.setattr(sketch, "MAX_SKETCH", 320)
    policy = learn(shop())
    result = evaluate(pd.concat([shop(), shop(seed=1)]), policy)
    assert len(policy.training_hashes.hashes) == 320 and "not all of those" in result.reason


def test_a_version_1_policy_still_knows_its_log(data, recogym_log):
    policy = dualjax.load_policy(data / "v1" / "linear.policy")
    assert policy.training_hashes is None and found(recogym_log, policy) == [("overlap", None)]


@given(st.integers(0, 99))
def test_event_hashes_are_the_same_dense_and_sparse(seed):
    random = np.random.default_rng(seed)
    x = random.choice([0, -0.0, 1, np.nan, 0.1], (20, 4))
    logs = (dualjax.Log.from_arrays(m, [0] * 20, [1] * 20) for m in (x, sparse.csr_array(x)))
    dense, packed = (sketch.event_hashes(log, log.schema) for log in logs)
    assert (dense == packed).all() and len(set(dense)) == len({str(row + 0) for row in x})


def test_a_drifting_logger_gets_the_latest_figure():
    log, policy = flaws.improving_logger(np.random.default_rng(0))[:2]
    with pytest.warns(DualjaxWarning, match="the logger drifts"):
        result = evaluate(log, policy, estimators=())
    assert result.differences["dr"].low > 0 and result.verdict == "cannot tell"
    # The logger shows the best item 86% of the time there, and the policy 80%.
    assert result.latest.difference.low < -0.0075 < result.latest.difference.high


@pytest.mark.parametrize("column", ["item", "click", "device"])
def test_sorted_rows_are_not_drift(column):
    log = shop().sort_values(column)
    assert found(log) == [] and evaluate(log, BEST, estimators=()).verdict == "better"


def test_innocent_columns():
    log = shop().assign(weight=1, since=lambda f: pd.to_timedelta(f.age, "D"))
    log.loc[(log.age < 45) & (log.index % 40 > 0), "click"] = 0
    log = read_log(log.assign(member=log.age >= 45, store_id=log.index % 23))
    assert audit(log).notes == ()
    assert (found(log), log.time) == ([], None) and found(shop(1)) == []
    assert len(evaluate(log, BEST, periods=2, estimators=()).periods) == 2


def test_an_audit_prints_and_gives_json():
    result = audit(shop().assign(click=lambda f: f.click * np.exp(f.age / 5)))
    assert "Heavy tails" in repr(result) and "Heavy tails" in result._repr_html_()
    assert json.loads(json.dumps(result.to_dict()))["findings"][0]["column"] == "reward"
    assert list(result.to_frame().check) == ["heavy tails"]
