"""What people ask after a verdict: pairs, lifts, segments, periods, and how much longer."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

from dualjax import InputError, Log, compare, evaluate, ope
from experiments.studies import flaws, power

pytestmark = pytest.mark.filterwarnings(
    "ignore::dualjax.DualjaxWarning", "error::RuntimeWarning:dualjax"
)
RATE = np.array([0.1, 0.2, 0.3])


def shop(n=6000, seed=0, rate=RATE):
    return flaws.shop(np.random.default_rng(seed), n, rate)


def test_pairs_are_sharper_than_separate_intervals():
    result = compare(shop(), {"old": [0.5, 0, 0.5], "new": [0.48, 0, 0.52], "flat": "uniform"})
    names = [pair.name for pair in result.pairs]
    assert names == ["new against old", "flat against old", "flat against new"]
    pair, old = result.pairs[0], result.evaluations["old"].estimates["dr"]
    assert pair.verdict == "better" and pair.difference.low < 0.004 < pair.difference.high
    assert pair.lift.low < 0.02 < pair.lift.high and np.ptp(pair.difference) < np.ptp(old) / 10
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["pairs"][0]["verdict"]
    assert "new against old: better" in repr(result) and "<table" in result._repr_html_()


def test_swapping_two_policies_mirrors_the_result():
    one, other = (compare(shop(), [[1, 0, 0], [0, 1, 0]][::step]).pairs[0] for step in (1, -1))
    assert (one.verdict, other.verdict) == ("better", "worse")
    assert one.difference[1:] == pytest.approx([-end for end in other.difference[:0:-1]])


def test_the_lifts_interval_is_scipys():
    log = shop()
    theirs = stats.bootstrap(
        (log.click * (log["item"] == 2) * 3, log.click),
        lambda ours, logged, axis: ours.mean(axis) / logged.mean(axis) - 1,
        paired=True,
        method="percentile",
        n_resamples=500,
        rng=0,
    ).confidence_interval
    lift = evaluate(log, [0, 0, 1], estimators=()).lift
    assert lift.low < 0.5 < lift.high and np.ptp(lift) == pytest.approx(np.ptp(theirs), rel=0.25)
    assert evaluate(log.assign(click=-log.click), [0, 0, 1]).lift.value < -0.4


def test_segments_and_periods():
    log = shop(12_000).assign(timestamp=pd.date_range("2024-01-01", periods=12_000, freq="6min"))
    log.loc[log.device == "web", "item"] = 2 - log["item"]
    result = evaluate(log[::-1], [0, 0, 1], by="Device", periods=2, estimators=())
    verdicts = {part.name: part.verdict for part in result.segments}
    assert verdicts == {"device = app": "better", "device = web": "worse"}
    assert result.periods[0].name == "1: 2024-01-01 to 2024-01-25 23:54"
    alone = evaluate(log[log.device == "app"], [0, 0, 1], level=0.975, estimators=())
    assert result.segments[0].difference == pytest.approx(alone.differences["dr"], abs=0.004)
    quarters = evaluate(log, "uniform", by="age", estimators=()).segments
    assert [part.events for part in quarters] == [3000] * 4


def test_the_events_needed_follow_the_power_formula():
    result = evaluate(shop(3000, rate=np.array([0.1, 0.1, 0.11])), [0, 0, 1], estimators=())
    gain, error = result.differences["dr"].value, np.sqrt(2 * 0.1 * 0.9)
    expected = (2.8 * error / gain) ** 2 - 3000
    assert result.events_needed == pytest.approx(expected, rel=0.3)
    assert evaluate(shop(), [0, 0, 1]).events_needed is None


def test_the_hidden_choice_is_where_the_worst_weights_undo_the_gain():
    log = shop(2000)[["item", "click"]]
    result, ours = evaluate(log, [0, 0, 1], estimate_propensity=True), log.click[log["item"] == 2]

    def gain(factor):
        weight = 1 + (2000 / len(ours) - 1) * np.where(ours, 1 / factor, factor)
        return np.average(ours, weights=weight) - log.click.mean()

    assert result.hidden_choice == pytest.approx(optimize.brentq(gain, 1, 10), rel=0.01)


def test_slope_stays_with_the_wide_estimate_of_revenue():
    random = np.random.default_rng(0)
    log = shop(20_000, rate=np.full(25, 0.02))
    log["click"] *= 30 * random.lognormal(0, 1, len(log))
    found = evaluate(log, np.eye(25)[0], estimators=["clipped_ips"]).estimates
    assert found["ips"].low <= found["clipped_ips"].value <= found["ips"].high
    assert ope.slope([ope.Estimate(0.7, 0.37, 1.31), ope.Estimate(0.03, 0.02, 0.04)]) == 0


def test_an_estimate_outside_the_rewards_range_gets_a_remark():
    log = Log.from_arrays(np.zeros((18, 0)), [0] + [1] * 17, [-1] + [0] * 17, [0.02] + [0.98] * 17)
    assert any("outside the rewards' range" in said for said in evaluate(log, [1, 0]).warnings)


@pytest.mark.slow
def test_few_clicks_are_found_about_as_often_as_by_fishers_test():
    ours, two_sided, _ = power.against_fisher(25).values()
    assert ours >= two_sided - 0.1 > 0.6


@pytest.mark.filterwarnings("ignore::DeprecationWarning:estimators")
@pytest.mark.slow
def test_a_sequence_is_seldom_ever_wrong_and_beats_vowpal_wabbits():
    pytest.importorskip("estimators.bandits.cs")
    wrong, width, theirs = power.watched(8, 3000, 0.05, 10).values()
    assert wrong <= 1 / 8 and width < theirs


def test_the_sequences_lower_end_is_where_the_wealth_reaches_its_goal():
    low = ope.confidence_sequence(ope.Feedback([1, 0], [0.5] * 2, [1, 1], count=[30, 170])).low
    stakes = 0.9 * 0.5 ** np.arange(20)
    wealth = (1 + stakes * (2 / low - 1)) ** 30 * (1 - stakes) ** 170
    assert wealth.mean() == pytest.approx(40, rel=1e-4)


def test_a_sequential_verdict_comes_later_and_narrows():
    once, watched = (evaluate(shop(), [0, 0, 1], sequential=s, estimators=()) for s in (0, 1))
    widths = [np.ptp(look.difference) for look in watched.sequence]
    assert watched.verdict == "better" and widths[0] > widths[-1] > np.ptp(once.differences["dr"])
    assert all(look.difference.low < 0.1 < look.difference.high for look in watched.sequence)
    assert evaluate(shop(), [1, 0, 0], sequential=True, estimators=()).verdict == "worse"


def test_groups_of_one_item_give_ips_and_dr():
    found = evaluate(shop(), [0.2, 0.1, 0.7], groups={0: "a", 2: "b"}).estimates
    assert (found["mips"], found["offcem"]) == (found["ips"], found["dr"])


def test_mips_equals_its_formula():
    random, group = np.random.default_rng(0), np.array([0, 0, 1, 1])
    logger, target = random.dirichlet(np.ones(4) * 5, (2, 300))
    item, click = np.array([random.choice(4, p=p) for p in logger]), random.random(300) < 0.3
    propensity = logger[np.arange(300), item]
    log = Log.from_arrays(np.zeros((300, 0)), item, click, propensity, logging=logger)
    same = group == group[item, None]
    expected = np.mean(click * (target * same).sum(1) / (logger * same).sum(1))
    assert evaluate(log, target, groups=group).estimates["mips"].value == pytest.approx(expected)


def test_groups_from_a_column_cut_the_error_of_ips():
    errors = []
    for seed in range(4):
        log = shop(3000, seed, np.tile(RATE, 100)).assign(brand=lambda f: f["item"] % 3)
        found = evaluate(log, np.eye(300)[2], groups="brand", estimators=()).estimates
        errors.append([(found[name].value - 0.3) ** 2 for name in ("ips", "mips", "offcem")])
    ips, mips, offcem = np.mean(errors, axis=0)
    assert mips < ips / 4 and offcem < ips / 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: evaluate(shop(50), "uniform", by="devise"), "did you mean 'device'"),
        (lambda: evaluate(shop(50), "uniform", periods=0), "periods must be"),
        (lambda: evaluate(shop().sort_values("item"), "uniform", periods=2), "time="),
        (lambda: evaluate(shop(50), "uniform", estimators=["mips"]), "needs groups="),
        (lambda: evaluate(shop(50), "uniform", groups="device"), "more than one"),
        (lambda: evaluate(shop(50), "uniform", groups=[1, 2]), "shape"),
        (lambda: evaluate(shop(50), "uniform", groups={"x": 1}), "none of the log's items"),
        (lambda: compare(shop(50), ["uniform"]), "2 to 10 policies"),
        (lambda: ope.confidence_sequence(ope.Feedback([1], [0.1], [1]), max_weight=2), "least 10"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(InputError, match=message):
        call()
